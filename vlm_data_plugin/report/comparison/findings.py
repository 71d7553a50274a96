"""What a comparison found, and how it is printed."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

from vlm_data_plugin.hosts.differences import Difference
from vlm_data_plugin.types import Location

FORMAT = 1

Result = Literal["identical", "fitted", "different on purpose", "too long", "unexplained", "unusable in both"]

_RESULTS: tuple[Result, ...] = get_args(Result)
_ROWS_LISTED = 20


class Verdict(NamedTuple):
    """On one row. One that is fitted or too long is identical to stock's while it is whole."""

    result: Result
    difference: Difference | None = None
    key: str = ""  # of the batch
    detail: str = ""
    has_both_batches: bool = True


@dataclass
class SourceFindings:
    name: str
    split: str
    rows: int
    results: Counter[Result] = field(default_factory=Counter)
    on_purpose: Counter[str] = field(default_factory=Counter)  # by the label of the difference
    first_unusable: str = ""

    def to_json(self) -> dict[str, Any]:
        counts = {"rows": _counts(self.results), "on_purpose": dict(self.on_purpose)}
        return {"name": self.name, "split": self.split, "size": self.rows, **counts}

    def lines(self) -> Iterator[str]:
        yield f"{self.name} ({self.split}): {self.results.total():,} of {self.rows:,} rows"
        labels = ", ".join(f"{label}: {count:,}" for label, count in self.on_purpose.items())
        remarks = {"different on purpose": f" ({labels})", "unusable in both": f", such as {self.first_unusable}"}
        for result in filter(self.results.__getitem__, _RESULTS):
            yield f"  {self.results[result]:>7,}  {result}{remarks.get(result, '')}"
        if self.first_unusable and len(self.results) == 1:
            yield "  None of these rows can train. `vlm-stream check` lists the reasons."


@dataclass
class Findings:
    sources: list[SourceFindings] = field(default_factory=list)
    compared: int = 0  # rows of which both sides made a batch
    unexplained: list[tuple[Location, Verdict]] = field(default_factory=list)
    split_problems: list[str] = field(default_factory=list)
    rows_on_purpose: Counter[Difference] = field(default_factory=Counter)
    examples: dict[Difference, str] = field(default_factory=dict)  # every difference that was met is here

    def count(self, source: SourceFindings, where: Location, verdict: Verdict) -> None:
        source.results[verdict.result] += 1
        self.compared += verdict.has_both_batches
        if verdict.result == "unexplained":
            self.unexplained.append((where, verdict))
        elif verdict.result == "unusable in both":
            source.first_unusable = source.first_unusable or _located(where, verdict)
        elif verdict.difference:
            self.rows_on_purpose[verdict.difference] += 1
            source.on_purpose.update([verdict.difference.label] * (verdict.result == "different on purpose"))
            self.examples.setdefault(verdict.difference, _located(where, verdict))

    @property
    def agrees(self) -> bool:
        return not self.unexplained and not self.split_problems

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "rows": _counts(sum((source.results for source in self.sources), Counter())),
            "sources": [source.to_json() for source in self.sources],
            "on_purpose": {
                difference.label: {"rows": self.rows_on_purpose[difference], "example": example}
                for difference, example in self.examples.items()
            },
            "unexplained": [
                {"source": where.source, "row": where.row, "key": verdict.key, "detail": verdict.detail}
                for where, verdict in self.unexplained
            ],
            "splits": self.split_problems,
        }

    def lines(self) -> Iterator[str]:
        for source in self.sources:
            yield from source.lines()
        if self.examples:
            yield "\nDifferent on purpose (docs/differences.md):"
        for difference, example in self.examples.items():
            rows = self.rows_on_purpose[difference]
            count = f" ({_rows(rows)})" if rows else ""
            yield f"  {difference.label}{count}: {difference.ours} Stock: {difference.stock}"
            if example:
                yield f"    {example}"
        if not self.agrees:
            yield "\nUnexplained:"
        yield from (f"  {problem}" for problem in self.split_problems)
        yield from (f"  {_located(*row)}" for row in self.unexplained[:_ROWS_LISTED])
        if len(self.unexplained) > _ROWS_LISTED:
            yield f"  and {_rows(len(self.unexplained) - _ROWS_LISTED)} more, which --json lists"
        totals = sum((source.results for source in self.sources), Counter())
        counts = ", ".join(
            f"{totals[result]:,} {result}" for result in _RESULTS if totals[result] or result in _RESULTS[:3]
        )
        yield f"\n{_rows(totals.total())}: {counts}. The splits {'differ' if self.split_problems else 'agree'}."
        if not self.agrees:
            yield "Please report this. Until it is mended, train these datasets without vlm-stream."


def _located(where: Location, verdict: Verdict) -> str:
    return ": ".join(filter(None, (str(where), verdict.key, verdict.detail)))


def _counts(results: Counter[Result]) -> dict[str, int]:
    return {result.replace(" ", "_"): results[result] for result in _RESULTS}


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"
