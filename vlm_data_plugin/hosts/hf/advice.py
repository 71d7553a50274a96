"""The warnings about what the length limit costs a run. Each is given at most once."""

import logging
from typing import NamedTuple

from vlm_data_plugin.log import announce
from vlm_data_plugin.pipeline.ledger import STRETCHED
from vlm_data_plugin.pipeline.tally import Tally

_FEWEST_EARLY = 8  # rows or images, before a share of them means anything
_LARGE_SHARE = 0.25
_LARGE_SKIPPED_SHARE = 0.05  # a smaller one is told when the run ends


class Counts(NamedTuple):
    """What decides on a warning. The ranks add these up at every step."""

    rows: int
    fitted: int
    too_long: int
    images: int
    blurred: int

    @classmethod
    def of(cls, tally: Tally) -> "Counts":
        fitted = tally.fitted.total() - tally.fitted[STRETCHED]  # which is not for length
        return cls(tally.rows, fitted, tally.too_long, tally.images, tally.blurred)


class Advice:
    """Every rank has one and shows it the same counts, so that all agree on when to gather a whole tally."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def due(self, counts: Counts, is_final: bool = False) -> list[str]:
        shares = {
            "fitted": (counts.fitted, counts.rows, _LARGE_SHARE),
            "skipped": (counts.too_long, counts.rows, 0 if is_final else _LARGE_SKIPPED_SHARE),
            "blurred": (counts.blurred, counts.images, _LARGE_SHARE),
        }
        return [
            kind
            for kind, (part, whole, large) in shares.items()
            if kind not in self._given and part and part >= whole * large and (is_final or whole >= _FEWEST_EARLY)
        ]

    def give(self, total: Tally, limit: int, is_final: bool = False) -> None:
        counts, of = Counts.of(total), "of" if is_final else "of the first"
        messages = {
            "fitted": f"{counts.fitted:,} {of} {total.rows:,} rows were over the length limit of {limit:,} and have "
            f"been fitted. A limit of {total.longest:,} would have kept them whole.",
            "skipped": f"{total.too_long:,} {of} {total.rows:,} rows ({total.too_long / max(total.rows, 1):.1%}) were "
            f"skipped for their length, and do not count as bad. A limit of {total.longest_skipped:,}, not {limit:,}, "
            "would keep them.",
            "blurred": f"{total.blurred:,} {of} {total.images:,} images and videos lost over half of each side to "
            "fitting, so small print in them may be unreadable. Raise the length limit, or set min_image_scale.",
        }
        for kind in self.due(counts, is_final):
            self._given.add(kind)
            announce(messages[kind], logging.WARNING)
