"""Decides when unusable rows stop a run. Training follows these rules, and `check` uses them for its forecast.

An unusable row is replaced in training, and left out of an evaluation or a pack. In both cases the ledger gets a line.
Each dataset is judged separately, because a small dataset could be lost entirely and still be only a small share of the
mixture.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import LENGTH_REASONS, READ_REASONS, OverlongRow, Reason, UnusableRow
from vlm_data_plugin.protocols import Encoder
from vlm_data_plugin.rows.stats import RowStats, commonest
from vlm_data_plugin.types import Location

MOST_ATTEMPTS = 1000  # the most rows that are tried for one position

_MAX_LONG_FRACTION = 0.25
_FEWEST_FAILED_ATTEMPTS = 20
_FEWEST_LOST_ROWS = 10
_NO_ROWS = RowStats()
_FEWEST_RECENT_STEPS, _MOST_RECENT_STEPS = 10, 500
# The latest steps are judged again after every step, so a chance alarm must be very rare: about e to the power of -25.
_CONVINCING_SURPRISE = 25


class RecentRows:
    """Counts the rows that could not be read in each of the latest steps that drew from a dataset.

    Files can start to fail late in a run, as when a token expires. The counts of the whole run would show that late.
    """

    def __init__(self) -> None:
        self._steps: defaultdict[str, deque[tuple[int, int]]] = defaultdict(lambda: deque(maxlen=_MOST_RECENT_STEPS))

    def add(self, step: RowStats) -> None:
        """Adds the counts of one step, summed over all ranks."""
        for name, stats in step.datasets.items():
            self._steps[name].appendleft((sum(stats.skipped[reason] for reason in READ_REASONS), stats.rows))

    def find_surge(self, name: str, fraction: float) -> tuple[int, int] | None:
        """Returns the failed rows and all the rows of the latest steps, if far more than `fraction` have failed."""
        steps, failed, rows = self._steps[name], 0, 0
        if not steps or not steps[0][0]:
            return None
        for count, (failed_in_step, rows_in_step) in enumerate(steps, 1):
            failed, rows = failed + failed_in_step, rows + rows_in_step
            if count >= _FEWEST_RECENT_STEPS and _surprise(failed, rows, fraction) > _CONVINCING_SURPRISE:
                return failed, rows
        return None


@dataclass(frozen=True)
class Policy:
    """The rules for the unusable rows of one dataset.

    Each method whose name starts with `why` returns the complete message for the user, or None if the run continues.
    The `stats` argument of a method holds the counts of this dataset alone.

    Attributes:
        name: The name of the dataset.
        size: The number of rows that the dataset has in this split.
        config: The options of the dataset.
        encoder: Provides the length limit, and the name of its setting for messages.
    """

    name: str
    size: int
    config: Config
    encoder: Encoder

    @property
    def is_strict(self) -> bool:
        """Whether the first bad row stops the run."""
        return self.config.max_bad_fraction == 0

    @property
    def max_long_fraction(self) -> float:
        """The share of rows that may be skipped for their length. It is 1 if the user's options accept such losses."""
        is_accepted = self.config.overflow == "skip" or self.config.max_bad_fraction > _MAX_LONG_FRACTION
        return 1 if is_accepted else _MAX_LONG_FRACTION

    def stops_at(self, fault: UnusableRow) -> bool:
        """Returns whether this single error stops the run. If so, `describe_long_row` returns the message."""
        return isinstance(fault, OverlongRow) and self.config.overflow == "error"

    def describe_long_row(self, where: Location, fault: UnusableRow) -> str:
        """Returns the message for a row that is too long when the option `overflow` is `error`."""
        remedy = (
            "Raise the length limit, or set overflow to fit or skip."
            if fault.tokens
            else "To skip such rows instead, set overflow to skip."
        )
        return f"{where}: {fault}\n{remedy}"

    def why_losses_stop_the_run(self, stats: RowStats, ledger: object = None) -> str | None:
        """Returns a message if too many of the rows so far were bad or too long. `ledger` is a path to mention."""
        if not stats.skipped:
            return None
        bad, long = stats.bad_draws.total(), stats.long_draws
        if bad and self.is_strict:
            return (
                f"{stats.latest_bad_row}\nThe run stops at the first bad row, because strict mode is on or "
                "max_bad_fraction is 0. Repair the row, or change that setting to allow some bad rows."
            )

        def share(lost: int) -> str:
            return f"{lost:,} of the first {stats.draws:,} rows drawn from {self.name} ({lost / stats.draws:.0%})"

        if _is_too_many(bad, stats.draws, self.config.max_bad_fraction):
            repair = f"See {ledger}, then repair" if ledger else "Repair"
            return (
                f"{stats.latest_bad_row}\n{share(bad)} were unusable, over "
                f"max_bad_fraction={self.config.max_bad_fraction:g}. Reasons: {commonest(stats.bad_draws)}. "
                f"{repair} the rows, or raise max_bad_fraction above that share. To raise it for this "
                "dataset only, use per_dataset."
            )
        # No row is drawn twice until the dataset repeats, so `distinct` is a lower bound on the long rows. For a small
        # dataset, that bound can prove that too many rows are lost, without a statistical margin.
        distinct = stats.too_long - max(stats.rows - self.size, 0)
        is_certain = distinct >= _FEWEST_LOST_ROWS and distinct > self.max_long_fraction * self.size
        if is_certain or _is_too_many(long, stats.draws, self.max_long_fraction):
            return (
                f"{stats.latest_long_row}\n{share(long)} were skipped for their length, so over a quarter of the "
                f"dataset would be lost. {self._how_to_keep(stats.longest_skipped)} To continue no matter how many "
                f"rows are too long, set max_bad_fraction above {_MAX_LONG_FRACTION}. To set it for this dataset "
                "only, use per_dataset."
            )
        return None

    def why_recent_rows_stop_the_run(self, recent: RecentRows, stats: RowStats, ledger: object = None) -> str | None:
        """Returns a message if too many of the latest rows could not be read. `ledger` is a path to mention."""
        surge = recent.find_surge(self.name, self.config.max_bad_fraction)
        if surge is None:
            return None
        failed, rows = surge
        return (
            f"{stats.latest_bad_row}\n{failed:,} of the latest {rows:,} rows drawn from {self.name} were unusable, "
            f"over max_bad_fraction={self.config.max_bad_fraction:g}. {f'See {ledger}. ' if ledger else ''}"
            "Check whether files have been deleted or access to them has expired, and resume. If the dataset has a "
            "long series of bad rows that you accept, set max_bad_fraction to 1 for this dataset with per_dataset."
        )

    def why_scores_would_mislead(self, stats: RowStats) -> str | None:
        """Returns a message if a run that only evaluates or predicts has left out too many rows.

        `stats` covers a complete pass, so no statistical margin is applied.
        """
        left_out = stats.skipped.total()
        if left_out <= self.config.max_bad_fraction * stats.rows:
            return None
        remedies = ["Repair the bad rows."] if stats.bad else []
        remedies += [self._how_to_keep(stats.longest_skipped)] if stats.too_long else []
        return (
            f"{stats.latest_bad_row or stats.latest_long_row}\n{left_out:,} of the {stats.rows:,} rows of {self.name} "
            f"were left out, over max_bad_fraction={self.config.max_bad_fraction:g}, so no score is given. "
            f"Reasons: {commonest(stats.skipped)}. {' '.join(remedies)} To score only the other rows, set "
            f"max_bad_fraction to {math.ceil(100 * left_out / stats.rows) / 100:g}."
        )

    def is_suspect(self, stats: RowStats) -> bool:
        """Returns whether the run would eventually stop if the rest of the dataset were like the rows in `stats`."""
        has_many_bad = stats.bad_draws.total() > self.config.max_bad_fraction * stats.draws
        return has_many_bad or stats.long_draws > self.max_long_fraction * stats.draws or not stats.tokens

    def is_search_hopeless(self, faults: Sequence[UnusableRow]) -> bool:
        """Returns whether to stop trying substitutes, given the errors of the rows tried so far for one position."""
        long = sum(fault.reason in LENGTH_REASONS for fault in faults)
        kinds = (long, self.max_long_fraction), (len(faults) - long, self.config.max_bad_fraction)
        return len(faults) >= MOST_ATTEMPTS or any(
            count >= _FEWEST_FAILED_ATTEMPTS and _is_too_many(count, len(faults), fraction) for count, fraction in kinds
        )

    def describe_failed_search(self, where: Location, faults: Sequence[UnusableRow]) -> str:
        """Returns the message for a position that needs a row, when no usable row was found.

        `where` locates the original row. `faults` holds the error of that row, and then the errors of its substitutes.
        """
        lengths = [fault.tokens for fault in faults if fault.tokens]
        remedy = self._how_to_keep(max(lengths)) if lengths else "Repair the dataset, or take it out of the run."
        if all(fault.reason == Reason.REJECTED_BY_COLLATOR for fault in faults):
            remedy = "The collator fails on every row, so the problem is probably in the collator."
        return (
            f"{where}: {faults[0]}\nNo usable row was found to take its place, among {len(faults):,} that were tried "
            f"from {self.name}. Reasons: {commonest(Counter(fault.reason for fault in faults))}. {remedy}"
        )

    def _how_to_keep(self, longest: int) -> str:
        if longest <= self.encoder.limit:  # the tokens fit, so the rows were skipped for their audio
            return "To keep those rows, split their audio, or set cut_audio to true."
        return f"To keep the long rows whole, set {self.encoder.limit_setting(longest)}."


def why_split_stops_the_run(
    policies: Iterable[Policy], stats: RowStats, ledger: object = None, recent: RecentRows | None = None
) -> str | None:
    """Returns the messages of all datasets that have lost too many rows, or None if the run continues.

    Args:
        policies: The policy of each dataset.
        stats: The counts of the split so far.
        ledger: A path to mention.
        recent: The counts of the latest steps, if the split is the training split.
    """

    def why(policy: Policy) -> str | None:
        own = stats.datasets.get(policy.name, _NO_ROWS)
        problem = policy.why_losses_stop_the_run(own, ledger)
        return problem or (policy.why_recent_rows_stop_the_run(recent, own, ledger) if recent else None)

    return _joined(map(why, policies))


def why_scores_would_mislead(policies: Iterable[Policy], stats: RowStats) -> str | None:
    """Returns the messages of all datasets that lost too many rows in an evaluation-only pass, or None."""
    return _joined(each.why_scores_would_mislead(stats.datasets.get(each.name, _NO_ROWS)) for each in policies)


def _joined(messages: Iterable[str | None]) -> str | None:
    return "\n".join(dict.fromkeys(filter(None, messages))) or None


def _surprise(lost: int, rows: int, fraction: float) -> float:
    """Returns how unlikely it is to lose this many rows if each row is bad with the probability `fraction`.

    The probability is at most e to the power of minus the result, by the Chernoff bound.
    """
    if not 0 < fraction < lost / rows:
        return 0
    kept = rows - lost
    surprise = lost * math.log(lost / (rows * fraction))
    return surprise + kept * math.log(kept / (rows * (1 - fraction))) if kept else surprise


def _is_too_many(lost: int, rows: int, fraction: float) -> bool:
    """Returns whether `lost` exceeds the allowed `fraction` of `rows` by more than three standard deviations.

    The margin keeps an unlucky start from stopping a dataset that is within the limit. Fewer than `_FEWEST_LOST_ROWS`
    rows are never too many.
    """
    expected = rows * fraction
    return lost >= _FEWEST_LOST_ROWS and lost > expected + 3 * math.sqrt(expected * (1 - fraction))
