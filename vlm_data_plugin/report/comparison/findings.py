"""What a comparison found, and how it is printed."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

from vlm_data_plugin.hosts.differences import Difference
from vlm_data_plugin.log import counted
from vlm_data_plugin.types import Location

FORMAT = 1  # of the JSON

Result = Literal[
    "identical", "fitted", "different on purpose", "too long", "unexplained", "unusable in both", "not compared"
]

_RESULTS: tuple[Result, ...] = get_args(Result)
_ALWAYS_LISTED: tuple[Result, ...] = ("identical", "fitted", "different on purpose")  # even with no rows
_ROWS_LISTED = 20


class Verdict(NamedTuple):
    """How one row compares. One that is fitted or too long is identical to stock's while it is whole."""

    result: Result
    difference: Difference | None = None
    key: str = ""  # of the batch, where the first difference is
    detail: str = ""
    has_both_batches: bool = True


@dataclass
class SourceFindings:
    """The verdicts on one source of one split, counted. `rows` is its size, of which only a sample is compared."""

    name: str
    split: str
    rows: int
    results: Counter[Result] = field(default_factory=Counter)
    on_purpose: Counter[str] = field(default_factory=Counter)  # by the label of the difference
    first_unusable: str = ""
    first_not_compared: str = ""  # with the error of stock

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "split": self.split,
            "size": self.rows,
            "rows": _counts_for_json(self.results),
            "on_purpose": dict(self.on_purpose),
            "first_not_compared": self.first_not_compared or None,
        }

    def lines(self) -> Iterator[str]:
        yield f"{self.name} ({self.split}): {self.results.total():,} of {self.rows:,} rows"
        labels = ", ".join(f"{label}: {count:,}" for label, count in self.on_purpose.items())
        remarks = {
            "different on purpose": f" ({labels})",
            "unusable in both": f", such as {self.first_unusable}",
            "not compared": f", such as {self.first_not_compared}",
        }
        for result in _RESULTS:
            if self.results[result]:
                yield f"  {self.results[result]:>7,}  {result}{remarks.get(result, '')}"
        if self.first_unusable and len(self.results) == 1:
            yield "  None of these rows can train. `vlm-stream check` lists the reasons."


@dataclass
class Findings:
    """All that a comparison found. `count` takes each row's verdict, and `lines` and `to_json` give the report."""

    sources: list[SourceFindings] = field(default_factory=list)
    compared: int = 0  # rows of which both sides made a batch
    unexplained: list[tuple[Location, Verdict]] = field(default_factory=list)
    split_problems: list[str] = field(default_factory=list)
    rows_on_purpose: Counter[Difference] = field(default_factory=Counter)
    examples: dict[Difference, str] = field(default_factory=dict)  # every difference that was met; some have no text

    def count(self, source: SourceFindings, where: Location, verdict: Verdict) -> None:
        """`source` is the one of `sources` that the row is from."""
        source.results[verdict.result] += 1
        if verdict.has_both_batches:
            self.compared += 1
        if verdict.result == "unexplained":
            self.unexplained.append((where, verdict))
        elif verdict.result == "unusable in both":
            source.first_unusable = source.first_unusable or _located(where, verdict)
        elif verdict.result == "not compared":
            source.first_not_compared = source.first_not_compared or _located(where, verdict)
        elif verdict.difference:
            self.rows_on_purpose[verdict.difference] += 1
            if verdict.result == "different on purpose":
                source.on_purpose[verdict.difference.label] += 1
            self.examples.setdefault(verdict.difference, _located(where, verdict))

    @property
    def agrees(self) -> bool:
        return not self.unexplained and not self.split_problems

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "rows": _counts_for_json(self._totals()),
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
            yield from self._lines_on_purpose()
        if not self.agrees:
            yield "\nUnexplained:"
            yield from self._lines_unexplained()
        totals = self._totals()
        listed = [result for result in _RESULTS if totals[result] or result in _ALWAYS_LISTED]
        counts = ", ".join(f"{totals[result]:,} {result}" for result in listed)
        splits = "differ" if self.split_problems else "agree"
        yield f"\n{counted(totals.total(), 'row')}: {counts}. The splits {splits}."
        if totals["not compared"]:
            yield "Stock fails on the rows that were not compared. Look at some of them with `vlm-stream preview`."
        if not self.agrees:
            yield "Please report this. Until it is fixed, train these datasets without vlm-stream."

    def _lines_on_purpose(self) -> Iterator[str]:
        for difference, example in self.examples.items():
            rows = self.rows_on_purpose[difference]
            count = f" ({counted(rows, 'row')})" if rows else ""
            yield f"  {difference.label}{count}: {difference.ours} Stock: {difference.stock}"
            if example:
                yield f"    {example}"

    def _lines_unexplained(self) -> Iterator[str]:
        for problem in self.split_problems:
            yield f"  {problem}"
        for where, verdict in self.unexplained[:_ROWS_LISTED]:
            yield f"  {_located(where, verdict)}"
        unlisted = len(self.unexplained) - _ROWS_LISTED
        if unlisted > 0:
            yield f"  and {counted(unlisted, 'row')} more, which --json lists"

    def _totals(self) -> Counter[Result]:
        return sum((source.results for source in self.sources), Counter())


def not_compared(stock_error: str) -> Verdict:
    """Returns the verdict on a row of which stock makes no batch. Nothing shows whether our batch is right."""
    return Verdict("not compared", detail=f"stock fails: {stock_error}", has_both_batches=False)


def _located(where: Location, verdict: Verdict) -> str:
    return ": ".join(text for text in (str(where), verdict.key, verdict.detail) if text)


def _counts_for_json(results: Counter[Result]) -> dict[str, int]:
    return {result.replace(" ", "_"): results[result] for result in _RESULTS}
