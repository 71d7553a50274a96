"""The warnings about what the length limit costs a run. Each is given at most once."""

import logging
from collections.abc import Iterator

from vlm_data_plugin.log import announce
from vlm_data_plugin.pipeline.tally import Tally

_FEWEST_EARLY = 8  # rows or images, before a share of them means anything
_LARGE_SHARE = 0.25
_LARGE_SKIPPED_SHARE = 0.05  # a smaller one is told when the run ends


class Advice:
    """Every rank has one and shows it the same totals, so that they agree on when to gather more."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def is_due(self, counts: Tally) -> bool:
        """`counts` need not have the lengths, which take more to gather."""
        return any(kind not in self._given for kind, _ in _warnings(counts, 0, is_final=False))

    def give(self, total: Tally, limit: int, is_final: bool = False) -> None:
        for kind, message in _warnings(total, limit, is_final):
            if kind not in self._given:
                self._given.add(kind)
                announce(message, logging.WARNING)


def _warnings(total: Tally, limit: int, is_final: bool) -> Iterator[tuple[str, str]]:
    def is_large(part: int, whole: int, share: float) -> bool:
        return part > 0 and part >= whole * share and (is_final or whole >= _FEWEST_EARLY)

    of = "of" if is_final else "of the first"
    if is_large(fitted := total.fitted.total(), total.rows, _LARGE_SHARE):
        message = (
            f"{fitted:,} {of} {total.rows:,} rows were over the length limit of {limit:,} and have been fitted. "
            f"A limit of {total.longest:,} would have kept them whole."
        )
        yield "fitted", message
    if is_large(total.too_long, total.rows, 0 if is_final else _LARGE_SKIPPED_SHARE):
        message = (
            f"{total.too_long:,} {of} {total.rows:,} rows ({total.too_long / total.rows:.1%}) were skipped for their "
            f"length, and do not count as bad. A limit of {total.longest_skipped:,}, not {limit:,}, would keep them."
        )
        yield "skipped", message
    if is_large(total.blurred, total.images, _LARGE_SHARE):
        message = (
            f"{total.blurred:,} {of} {total.images:,} images and videos lost over half of each side to fitting, so "
            "small print in them may be unreadable. Raise the length limit, or set min_image_scale or overflow."
        )
        yield "blurred", message
