"""Counts the results of a comparison, and formats them as text and as JSON."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

from vlm_data_plugin.hosts.differences import Difference
from vlm_data_plugin.log import counted
from vlm_data_plugin.types import Location

FORMAT = 1  # the version of the JSON format

Result = Literal[
    "identical", "fitted", "different on purpose", "too long", "unexplained", "unusable in both", "not compared"
]

_RESULTS: tuple[Result, ...] = get_args(Result)
_ALWAYS_LISTED: tuple[Result, ...] = ("identical", "fitted", "different on purpose")  # even if their count is 0
_ROWS_LISTED = 20


class Verdict(NamedTuple):
    """The result of comparing one row.

    Attributes:
        result: The category of the row. "fitted" and "too long" mean that the row is over the length limit, and is
            identical to stock's row when it is loaded without a limit.
        difference: The deliberate difference that explains the result, if there is one.
        key: The key of the batch that has the first difference.
        detail: A description of that difference, or of the error.
        has_both_batches: Whether both the plugin and stock produced a batch from the row.
    """

    result: Result
    difference: Difference | None = None
    key: str = ""
    detail: str = ""
    has_both_batches: bool = True


@dataclass
class SourceFindings:
    """The counts of the verdicts for one source of one split.

    Attributes:
        name: The name of the dataset.
        split: The split that the rows belong to.
        rows: The number of the source's rows in this split. Only a sample of them is compared.
        results: The number of rows with each result.
        on_purpose: The number of rows that are different on purpose, by the label of the difference.
        first_unusable: The location and the error of the first row that is unusable on both sides.
        first_not_compared: The location of the first row that was not compared, with stock's error.
    """

    name: str
    split: str
    rows: int
    results: Counter[Result] = field(default_factory=Counter)
    on_purpose: Counter[str] = field(default_factory=Counter)
    first_unusable: str = ""
    first_not_compared: str = ""

    def to_json(self) -> dict[str, Any]:
        """Returns this source's item of `sources` in the JSON report."""
        return {
            "name": self.name,
            "split": self.split,
            "size": self.rows,
            "rows": _counts_for_json(self.results),
            "on_purpose": dict(self.on_purpose),
            "first_not_compared": self.first_not_compared or None,
        }

    def lines(self) -> Iterator[str]:
        """Yields this source's lines of the terminal report."""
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
            yield "  None of these rows can be trained on. `vlm-stream check` lists the reasons."


@dataclass
class Findings:
    """All the results of a comparison. `count` adds a row's verdict, and `lines` and `to_json` format the report.

    Attributes:
        sources: The counts for each source of each split.
        compared: The number of rows from which both sides produced a batch.
        unexplained: The rows with a difference that no deliberate difference explains.
        split_problems: A sentence for each unexplained difference between the splits.
        rows_on_purpose: The number of rows that show each deliberate difference.
        examples: An example for each deliberate difference that occurred. The text is empty if there is no example.
    """

    sources: list[SourceFindings] = field(default_factory=list)
    compared: int = 0
    unexplained: list[tuple[Location, Verdict]] = field(default_factory=list)
    split_problems: list[str] = field(default_factory=list)
    rows_on_purpose: Counter[Difference] = field(default_factory=Counter)
    examples: dict[Difference, str] = field(default_factory=dict)

    def count(self, source: SourceFindings, where: Location, verdict: Verdict) -> None:
        """Adds the verdict on one row. `source` is the item of `sources` that the row belongs to."""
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
        """Whether the rows and the splits have no unexplained difference."""
        return not self.unexplained and not self.split_problems

    def to_json(self) -> dict[str, Any]:
        """Returns the report as `--json` prints it."""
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
        """Yields the lines of the terminal report."""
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
            yield (
                "Some rows were not compared, because stock (the trainer without the plugin) fails on them. "
                "Look at some of them with `vlm-stream preview`."
            )
        if not self.agrees:
            yield "Please report these differences. Until they are fixed, train on these datasets without vlm-stream."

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
    """Returns the verdict on a row for which stock produces no batch, so that the plugin's batch cannot be checked."""
    return Verdict("not compared", detail=f"stock fails: {stock_error}", has_both_batches=False)


def _located(where: Location, verdict: Verdict) -> str:
    return ": ".join(text for text in (str(where), verdict.key, verdict.detail) if text)


def _counts_for_json(results: Counter[Result]) -> dict[str, int]:
    return {result.replace(" ", "_"): results[result] for result in _RESULTS}
