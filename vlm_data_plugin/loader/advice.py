"""Warnings about what the length limit costs a run."""

import logging

from vlm_data_plugin.errors import Reason
from vlm_data_plugin.log import announce
from vlm_data_plugin.rows.stats import RowStats

_FEWEST_EARLY = 8  # rows or images, before a share of them means anything
_LARGE_SHARE = 0.25
_LARGE_SKIPPED_SHARE = 0.05  # a smaller one is told when the run ends


class Advice:
    """Gives each warning at most once, as soon as the counts of all ranks call for it."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def give(self, total: RowStats, limit: int, is_final: bool = False) -> None:
        def is_due(topic: str, part: int, whole: int, large_share: float) -> bool:
            means_something = is_final or whole >= _FEWEST_EARLY
            return topic not in self._given and means_something and part > 0 and part >= whole * large_share

        of = "of" if is_final else "of the first"
        fitted = total.fitted.total() - total.fitted[Reason.MEDIA_STRETCHED]  # which is not for length
        if is_due("fitted", fitted, total.rows, _LARGE_SHARE):
            self._warn(
                "fitted",
                f"{fitted:,} {of} {total.rows:,} rows were over the length limit of {limit:,} and have been fitted. "
                f"A limit of {total.longest:,} would have kept them whole.",
            )
        if is_due("skipped", total.too_long, total.rows, 0 if is_final else _LARGE_SKIPPED_SHARE):
            self._warn(
                "skipped",
                f"{total.too_long:,} {of} {total.rows:,} rows ({total.too_long / total.rows:.1%}) were skipped for "
                f"their length, and do not count as bad. A limit of {total.longest_skipped:,}, not {limit:,}, "
                "would keep them.",
            )
        if is_due("blurred", total.blurred, total.images, _LARGE_SHARE):
            self._warn(
                "blurred",
                f"{total.blurred:,} {of} {total.images:,} images and videos lost over half of each side to fitting, "
                "so small print in them may be unreadable. Raise the length limit, or set min_image_scale.",
            )

    def _warn(self, topic: str, message: str) -> None:
        self._given.add(topic)
        announce(message, logging.WARNING)
