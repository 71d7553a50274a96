"""Counts of what became of rows, and the judgement of when too many are bad."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vlm_data_plugin.errors import LENGTH_REASONS
from vlm_data_plugin.types import Outcome

_FEWEST_TO_STOP = 10


@dataclass
class RowStats:
    rows: int = 0
    tokens: int = 0
    longest: int = 0  # before fitting
    fitted: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    longest_skipped: int = 0
    images: int = 0  # and videos
    blurred: int = 0
    example: str = ""  # the latest bad row

    @property
    def too_long(self) -> int:
        """The sound rows that were skipped for their length."""
        return sum(self.skipped[reason] for reason in LENGTH_REASONS)

    @property
    def bad(self) -> int:
        return self.bad_reasons.total()

    @property
    def bad_reasons(self) -> Counter[str]:
        return Counter({reason: count for reason, count in self.skipped.items() if reason not in LENGTH_REASONS})

    def count(self, outcome: Outcome) -> None:
        self.rows += 1
        self.tokens += outcome.tokens + outcome.paired_tokens
        self.longest = max(self.longest, outcome.tokens)
        self.images += len(outcome.image_scales)
        self.blurred += outcome.blurred
        for note in outcome.entries:
            length = note.facts.get("tokens_before") or 0
            self.longest = max(self.longest, length)
            (self.fitted if note.action == "fitted" else self.skipped)[note.reason] += 1
            if note.reason in LENGTH_REASONS:
                self.longest_skipped = max(self.longest_skipped, length)
            elif note.action == "skipped":
                self.example = str(note)

    @classmethod
    def merge(cls, tallies: Iterable["RowStats"]) -> "RowStats":
        total = cls()
        for tally in tallies:
            total.rows += tally.rows
            total.tokens += tally.tokens
            total.longest = max(total.longest, tally.longest)
            total.fitted += tally.fitted
            total.skipped += tally.skipped
            total.longest_skipped = max(total.longest_skipped, tally.longest_skipped)
            total.images += tally.images
            total.blurred += tally.blurred
            total.example = total.example or tally.example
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
        fitted, skipped = (Counter[str](data["reasons"][action]) for action in ("fitted", "skipped"))
        longest = data["longest_row"]
        optional = (
            data.get("longest_skipped_row", longest),
            data.get("images", 0),
            data.get("images_under_half_scale", 0),
        )
        return cls(data["rows"], data["tokens"], longest, fitted, skipped, *optional)

    def __str__(self) -> str:
        actions = [("fitted", self.fitted), ("skipped", self.skipped)]
        counts = [
            f"{counts.total():,} {action}" + f" ({commonest(counts)})" * bool(counts) for action, counts in actions
        ]
        return ", ".join([f"{self.rows:,} rows", *counts])


def is_too_many(bad: int, rows: int, max_fraction: float) -> bool:
    """Three standard deviations over, so that a dataset within the limit is not stopped by an unlucky start."""
    if max_fraction == 0:
        return bad > 0
    expected = rows * max_fraction
    return bad >= _FEWEST_TO_STOP and bad > expected + 3 * math.sqrt(expected * (1 - max_fraction))


def commonest(reasons: Counter[str]) -> str:
    return "; ".join(f"{reason}: {count:,}" for reason, count in reasons.most_common(4))
