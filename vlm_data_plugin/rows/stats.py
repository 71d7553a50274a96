"""Counts of what became of rows."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vlm_data_plugin.errors import LENGTH_REASONS
from vlm_data_plugin.types import Outcome

_REASONS_SHOWN = 4


@dataclass
class RowStats:
    """The counts of one split, on one rank or merged from all. The summary and the data state store `to_json`."""

    rows: int = 0
    tokens: int = 0
    longest: int = 0  # before fitting
    fitted: Counter[str] = field(default_factory=Counter)  # these two by reason
    skipped: Counter[str] = field(default_factory=Counter)
    longest_skipped: int = 0
    images: int = 0  # and videos
    blurred: int = 0
    latest_bad_row: str = ""  # its place and its fault, for a message

    @property
    def too_long(self) -> int:
        """The sound rows that were skipped for their length."""
        return sum(self.skipped[reason] for reason in LENGTH_REASONS)

    @property
    def bad(self) -> int:
        return self.skipped.total() - self.too_long

    @property
    def bad_reasons(self) -> Counter[str]:
        return Counter({reason: count for reason, count in self.skipped.items() if reason not in LENGTH_REASONS})

    def count(self, outcome: Outcome) -> None:
        self.rows += 1
        self.tokens += outcome.tokens + outcome.paired_tokens
        self.longest = max(self.longest, outcome.tokens)
        self.images += len(outcome.image_scales)
        self.blurred += outcome.blurred
        for entry in outcome.entries:
            self.longest = max(self.longest, entry.tokens_before)
            if entry.action == "fitted":
                self.fitted[entry.reason] += 1
                continue
            self.skipped[entry.reason] += 1
            if entry.reason in LENGTH_REASONS:
                self.longest_skipped = max(self.longest_skipped, entry.tokens_before)
            else:
                self.latest_bad_row = str(entry)

    @classmethod
    def merge(cls, shares: Iterable["RowStats"]) -> "RowStats":
        total = cls()
        for share in shares:
            total.rows += share.rows
            total.tokens += share.tokens
            total.longest = max(total.longest, share.longest)
            total.fitted += share.fitted
            total.skipped += share.skipped
            total.longest_skipped = max(total.longest_skipped, share.longest_skipped)
            total.images += share.images
            total.blurred += share.blurred
            total.latest_bad_row = total.latest_bad_row or share.latest_bad_row
        return total

    def to_json(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "fitted": self.fitted.total(),
            "skipped": self.skipped.total(),
            "tokens": self.tokens,
            "longest_row": self.longest,
            "longest_skipped_row": self.longest_skipped,
            "images": self.images,
            "images_under_half_scale": self.blurred,
            "reasons": {"fitted": dict(self.fitted.most_common()), "skipped": dict(self.skipped.most_common())},
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "RowStats":
        """The keys with a default are not in every file of this format."""
        return cls(
            rows=data["rows"],
            tokens=data["tokens"],
            longest=data["longest_row"],
            fitted=Counter(data["reasons"]["fitted"]),
            skipped=Counter(data["reasons"]["skipped"]),
            longest_skipped=data.get("longest_skipped_row", data["longest_row"]),
            images=data.get("images", 0),
            blurred=data.get("images_under_half_scale", 0),
        )

    def __str__(self) -> str:
        phrases = [f"{self.rows:,} rows"]
        for action, reasons in ("fitted", self.fitted), ("skipped", self.skipped):
            why = f" ({commonest(reasons)})" if reasons else ""
            phrases.append(f"{reasons.total():,} {action}{why}")
        return ", ".join(phrases)


def commonest(reasons: Counter[str]) -> str:
    return "; ".join(f"{reason}: {count:,}" for reason, count in reasons.most_common(_REASONS_SHOWN))
