"""Counts the rows that were loaded, fitted and skipped."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vlm_data_plugin.errors import LENGTH_REASONS, Reason
from vlm_data_plugin.types import LedgerEntry, Outcome

_REASONS_SHOWN = 4


@dataclass
class RowStats:
    """The row counts of one split or one dataset. The summary and the data state store the result of `to_json`.

    Attributes:
        rows: The number of positions that were loaded. Substitutes are not counted again.
        tokens: The tokens of the rows that were used, after fitting.
        labels: How many of those tokens are in the loss.
        longest: The length of the longest row, before fitting.
        fitted: The number of fitted rows, by reason.
        skipped: The number of positions whose original row was skipped, by reason.
        substitutes: The number of substitutes that were tried, whether or not they were usable.
        skipped_substitutes: The number of unusable substitutes, by reason.
        longest_skipped: The length of the longest row that was skipped for its length.
        images: The number of images and videos.
        blurred: The number of images and videos that were shrunk to less than half of each side.
        latest_bad_row: The location and the error of the latest bad row, for messages.
        latest_long_row: The location and the error of the latest row that was skipped for its length.
        datasets: The counts of each dataset of the split, by name.
    """

    rows: int = 0
    tokens: int = 0
    labels: int = 0
    longest: int = 0
    fitted: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    substitutes: int = 0
    skipped_substitutes: Counter[str] = field(default_factory=Counter)
    longest_skipped: int = 0
    images: int = 0
    blurred: int = 0
    latest_bad_row: str = ""
    latest_long_row: str = ""
    datasets: dict[str, "RowStats"] = field(default_factory=dict)

    @property
    def too_long(self) -> int:
        """The number of valid rows that were skipped for their length."""
        return sum(self.skipped[reason] for reason in LENGTH_REASONS)

    @property
    def bad(self) -> int:
        """The number of rows that were skipped because they are broken."""
        return self.skipped.total() - self.too_long

    @property
    def draws(self) -> int:
        """The number of rows that were tried, including substitutes."""
        return self.rows + self.substitutes

    @property
    def long_draws(self) -> int:
        """The number of rows that were skipped for their length, including substitutes."""
        return self.too_long + sum(self.skipped_substitutes[reason] for reason in LENGTH_REASONS)

    @property
    def bad_draws(self) -> Counter[str]:
        """The number of broken rows by reason, including substitutes. A copy of a held-out row is not broken."""
        lost = self.skipped + self.skipped_substitutes
        return Counter(
            {reason: count for reason, count in lost.items() if reason not in (*LENGTH_REASONS, Reason.HELD_OUT_COPY)}
        )

    def count(self, outcome: Outcome) -> None:
        """Adds the outcome to these counts, and to the counts of the outcome's dataset."""
        if outcome.dataset not in self.datasets:
            self.datasets[outcome.dataset] = RowStats()
        self._add(outcome)
        self.datasets[outcome.dataset]._add(outcome)

    @classmethod
    def merge(cls, shares: Iterable["RowStats"]) -> "RowStats":
        """Returns the sum of `shares`.

        Do not call `count` on the result, because it may share its per-dataset objects with `shares`.
        """
        total = cls()
        for share in shares:
            total.rows += share.rows
            total.tokens += share.tokens
            total.labels += share.labels
            total.longest = max(total.longest, share.longest)
            total.fitted += share.fitted
            total.skipped += share.skipped
            total.substitutes += share.substitutes
            total.skipped_substitutes += share.skipped_substitutes
            total.longest_skipped = max(total.longest_skipped, share.longest_skipped)
            total.images += share.images
            total.blurred += share.blurred
            total.latest_bad_row = share.latest_bad_row or total.latest_bad_row
            total.latest_long_row = share.latest_long_row or total.latest_long_row
            for name, stats in share.datasets.items():
                total.datasets[name] = cls.merge([total.datasets[name], stats]) if name in total.datasets else stats
        return total

    def to_json(self) -> dict[str, Any]:
        """Returns the counts in the form that the summary and the data state store."""
        datasets = {name: self.datasets[name].to_json() for name in sorted(self.datasets)}
        return {
            "rows": self.rows,
            "fitted": self.fitted.total(),
            "answers_cut": count_cut_answers(self.fitted),
            "skipped": self.skipped.total(),
            "tokens": self.tokens,
            "tokens_in_loss": self.labels,
            "longest_row": self.longest,
            "longest_skipped_row": self.longest_skipped,
            "images": self.images,
            "images_under_half_scale": self.blurred,
            "reasons": {"fitted": dict(self.fitted.most_common()), "skipped": dict(self.skipped.most_common())},
            "substitutes": {"tried": self.substitutes, "skipped": dict(self.skipped_substitutes.most_common())},
            **({"datasets": datasets} if datasets else {}),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "RowStats":
        """Parses the result of `to_json`. Keys that some files of this format lack get default values."""
        substitutes = data.get("substitutes", {"tried": 0, "skipped": {}})
        return cls(
            rows=data["rows"],
            tokens=data["tokens"],
            labels=data.get("tokens_in_loss", 0),
            longest=data["longest_row"],
            fitted=Counter(data["reasons"]["fitted"]),
            skipped=Counter(data["reasons"]["skipped"]),
            substitutes=substitutes["tried"],
            skipped_substitutes=Counter(substitutes["skipped"]),
            longest_skipped=data.get("longest_skipped_row", data["longest_row"]),
            images=data.get("images", 0),
            blurred=data.get("images_under_half_scale", 0),
            datasets={name: cls.from_json(stats) for name, stats in data.get("datasets", {}).items()},
        )

    def __str__(self) -> str:
        phrases = [f"{self.rows:,} rows"]
        for action, reasons in ("fitted", self.fitted), ("skipped", self.skipped):
            why = f" ({commonest(reasons)})" if reasons else ""
            phrases.append(f"{reasons.total():,} {action}{why}")
        return ", ".join(phrases)

    def _add(self, outcome: Outcome) -> None:
        self.rows += 1
        self.tokens += outcome.tokens + outcome.other_tokens
        self.labels += outcome.labels
        self.longest = max(self.longest, outcome.tokens)
        self.images += len(outcome.image_scales)
        self.blurred += outcome.blurred
        for entry in outcome.failed_substitutes:
            self.substitutes += 1
            self._add_skipped(entry, self.skipped_substitutes)
        for entry in outcome.entries:
            self.longest = max(self.longest, entry.tokens_before)
            if entry.action == "fitted":
                self.fitted[entry.reason] += 1
            else:
                self.substitutes += outcome.tokens > 0
                self._add_skipped(entry, self.skipped)

    def _add_skipped(self, entry: LedgerEntry, reasons: Counter[str]) -> None:
        reasons[entry.reason] += 1
        if entry.reason in LENGTH_REASONS:
            self.longest_skipped = max(self.longest_skipped, entry.tokens_before)
            self.latest_long_row = str(entry)
        else:
            self.latest_bad_row = str(entry)


def count_cut_answers(fitted: Mapping[str, int]) -> int:
    """Returns how many fitted rows end in the middle of an answer. `fitted` holds row counts by reason."""
    return sum(count for reasons, count in fitted.items() if Reason.ANSWER_CUT in reasons)


def commonest(reasons: Counter[str]) -> str:
    """Formats the most common reasons with their counts, as in "missing media: 12; too long: 3"."""
    return "; ".join(f"{reason}: {count:,}" for reason, count in reasons.most_common(_REASONS_SHOWN))
