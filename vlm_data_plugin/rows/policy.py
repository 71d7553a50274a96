"""What unusable rows lead to. Training obeys these rules, and `check` predicts with them.

An unusable row is replaced in training, and left out of an evaluation or a pack. Either way the ledger gets a line.
Each dataset is judged by itself, since a small dataset that is lost whole is only a small share of a mixture.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import LENGTH_REASONS, OverlongRow, Reason, UnusableRow
from vlm_data_plugin.protocols import Encoder
from vlm_data_plugin.rows.stats import RowStats, commonest
from vlm_data_plugin.types import Location

MOST_ATTEMPTS = 1000  # in one search for a substitute

_MAX_LONG_FRACTION = 0.25
_FEWEST_FAILED_ATTEMPTS = 20
_FEWEST_LOST_ROWS = 10
_NO_ROWS = RowStats()


@dataclass(frozen=True)
class Policy:
    """The rules for the dataset `name`, which has `size` rows in this split and the options `config`.

    Each method that starts with `why` returns the whole message for the user, or None if the run goes on. Its `stats`
    are those of this dataset alone.
    """

    name: str
    size: int
    config: Config
    encoder: Encoder

    @property
    def is_strict(self) -> bool:
        """Whether one bad row is too many, so that there is no need to wait for more rows."""
        return self.config.max_bad_fraction == 0

    @property
    def max_long_fraction(self) -> float:
        """The share of the rows that may be skipped for their length. A user who has accepted such a loss has none."""
        is_accepted = self.config.overflow == "skip" or self.config.max_bad_fraction > _MAX_LONG_FRACTION
        return 1 if is_accepted else _MAX_LONG_FRACTION

    def stops_at(self, fault: UnusableRow) -> bool:
        """Returns whether this one row stops the run. `describe_long_row` then has the message."""
        return isinstance(fault, OverlongRow) and self.config.overflow == "error"

    def describe_long_row(self, where: Location, fault: UnusableRow) -> str:
        remedy = (
            "Raise the length limit, or set overflow to fit or skip." if fault.tokens else "Or set overflow to skip."
        )
        return f"{where}: {fault}\n{remedy}"

    def why_losses_stop_the_run(self, stats: RowStats, ledger: object = None) -> str | None:
        if not stats.skipped:
            return None
        bad, long = stats.bad_draws.total(), stats.long_draws
        if bad and self.is_strict:
            return (
                f"{stats.latest_bad_row}\nThe run stops at the first bad row, as strict mode or max_bad_fraction=0 "
                "asks. Repair the row, or allow some."
            )

        def share(lost: int) -> str:
            return f"{lost:,} of the first {stats.draws:,} rows drawn from {self.name} ({lost / stats.draws:.0%})"

        if _is_too_many(bad, stats.draws, self.config.max_bad_fraction):
            repair = f"See {ledger}, then repair" if ledger else "Repair"
            return (
                f"{stats.latest_bad_row}\n{share(bad)} were unusable, over "
                f"max_bad_fraction={self.config.max_bad_fraction:g}. Reasons: {commonest(stats.bad_draws)}. "
                f"{repair} the rows, or raise max_bad_fraction above that share. per_dataset can set it for this "
                "dataset alone."
            )
        # Until a dataset repeats, its rows all differ. So a small dataset needs no statistics to be found out.
        distinct = stats.too_long - max(stats.rows - self.size, 0)
        is_certain = distinct >= _FEWEST_LOST_ROWS and distinct > self.max_long_fraction * self.size
        if is_certain or _is_too_many(long, stats.draws, self.max_long_fraction):
            return (
                f"{stats.latest_long_row}\n{share(long)} were skipped for their length, so over a quarter of the "
                f"dataset would be lost. {self._how_to_keep(stats.longest_skipped)} To go on however many rows are "
                f"too long, set max_bad_fraction above {_MAX_LONG_FRACTION}. per_dataset can set it for this dataset "
                "alone."
            )
        return None

    def why_scores_would_mislead(self, stats: RowStats) -> str | None:
        """Judges a whole pass of a run that only evaluates or predicts. Every row is known, so no margin applies."""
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
        """Returns whether more rows like these would stop the run."""
        has_many_bad = stats.bad_draws.total() > self.config.max_bad_fraction * stats.draws
        return has_many_bad or stats.long_draws > self.max_long_fraction * stats.draws or not stats.tokens

    def is_search_hopeless(self, faults: Sequence[UnusableRow]) -> bool:
        """Returns whether to try no more substitutes for a position whose rows have had these faults."""
        long = sum(fault.reason in LENGTH_REASONS for fault in faults)
        kinds = (long, self.max_long_fraction), (len(faults) - long, self.config.max_bad_fraction)
        return len(faults) >= MOST_ATTEMPTS or any(
            count >= _FEWEST_FAILED_ATTEMPTS and _is_too_many(count, len(faults), fraction) for count, fraction in kinds
        )

    def describe_failed_search(self, where: Location, faults: Sequence[UnusableRow]) -> str:
        """Returns the message for a position that must not stay empty. The fault of its own row comes first."""
        lengths = [fault.tokens for fault in faults if fault.tokens]
        remedy = self._how_to_keep(max(lengths)) if lengths else "Repair the dataset, or take it out of the run."
        if all(fault.reason == Reason.REJECTED_BY_COLLATOR for fault in faults):
            remedy = "The collator fails on every row, so look for the fault there."
        return (
            f"{where}: {faults[0]}\nNo usable row was found to take its place, among {len(faults):,} that were tried "
            f"from {self.name}. Reasons: {commonest(Counter(fault.reason for fault in faults))}. {remedy}"
        )

    def _how_to_keep(self, longest: int) -> str:
        if longest <= self.encoder.limit:  # so it is their audio that is too long
            return "To keep those rows, split their audio, or set cut_audio to true."
        return f"To keep the long rows whole, set {self.encoder.limit_setting(longest)}."


def why_split_stops_the_run(policies: Iterable[Policy], stats: RowStats, ledger: object = None) -> str | None:
    """Returns the messages of the datasets that have lost too many rows so far, or None if the run goes on."""
    return _joined(each.why_losses_stop_the_run(stats.datasets.get(each.name, _NO_ROWS), ledger) for each in policies)


def why_scores_would_mislead(policies: Iterable[Policy], stats: RowStats) -> str | None:
    """Returns the same for a whole pass of a run that only evaluates or predicts."""
    return _joined(each.why_scores_would_mislead(stats.datasets.get(each.name, _NO_ROWS)) for each in policies)


def _joined(messages: Iterable[str | None]) -> str | None:
    return "\n".join(dict.fromkeys(filter(None, messages))) or None


def _is_too_many(lost: int, rows: int, fraction: float) -> bool:
    """Three standard deviations over, so that a dataset within the limit is not stopped by an unlucky start."""
    expected = rows * fraction
    return lost >= _FEWEST_LOST_ROWS and lost > expected + 3 * math.sqrt(expected * (1 - fraction))
