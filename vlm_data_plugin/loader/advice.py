"""Warns when the length limit or skipped rows cost a large share of a dataset."""

import logging
from collections.abc import Iterator

from vlm_data_plugin.errors import Reason
from vlm_data_plugin.log import announce
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.stats import RowStats, count_cut_answers
from vlm_data_plugin.types import Split

_FEWEST_EARLY = 8  # the rows or images that are needed before a share is meaningful
_FEWEST_REPLACED = 5
_LARGE_SHARE = 0.25
_LARGE_SKIPPED_SHARE = 0.05  # a smaller share is reported only when the run ends
_LARGE_REPLACED_SHARE = 0.1
_NOT_FOR_THE_LIMIT = (Reason.MEDIA_STRETCHED, Reason.AUDIO_CUT)


class Advice:
    """Logs each warning at most once per dataset, as soon as the counts of all ranks reach its threshold."""

    def __init__(self) -> None:
        self._given: set[tuple[Split, str, str]] = set()

    def give(self, split: Split, dataset: LazyDataset, total: RowStats, is_final: bool = False) -> None:
        """Logs the warnings that are due and have not been logged yet.

        Args:
            split: The split that the warnings name.
            dataset: The mixture whose components are checked.
            total: The counts of this split, summed over all ranks.
            is_final: Whether the counts are for the summary. A warning then needs no minimum number of rows, and any
                row that was skipped for its length is reported.
        """
        for name in (component.name for component in dataset.components):
            stats = total.datasets.get(name)
            if stats is None or not (stats.fitted or stats.skipped):
                continue
            for topic, warning in _due_warnings(stats, dataset.encoder.limit, is_final):
                if (split, name, topic) not in self._given:
                    self._given.add((split, name, topic))
                    announce(f"{name} ({split}): {warning}", logging.WARNING)


def _due_warnings(stats: RowStats, limit: int, is_final: bool) -> Iterator[tuple[str, str]]:
    """Yields the topic and the text of each warning whose threshold the counts of one dataset have reached."""

    def is_due(part: int, whole: int, large_share: float) -> bool:
        return (is_final or whole >= _FEWEST_EARLY) and part > 0 and part >= whole * large_share

    of = "of" if is_final else "of the first"
    fitted = stats.fitted.total() - sum(stats.fitted[reason] for reason in _NOT_FOR_THE_LIMIT)
    if is_due(fitted, stats.rows, _LARGE_SHARE):
        cut = count_cut_answers(stats.fitted)
        with_cut = f", {cut:,} of them with the answer cut" if cut else ""
        yield (
            "fitted",
            f"{fitted:,} {of} {stats.rows:,} rows were over the length limit of {limit:,} and have been "
            f"fitted{with_cut}. A limit of {stats.longest:,} would have kept them whole.",
        )
    if is_due(stats.too_long, stats.rows, 0 if is_final else _LARGE_SKIPPED_SHARE):
        remedy = f"A limit of {stats.longest_skipped:,}, not {limit:,}, would keep those rows."
        if stats.longest_skipped <= limit:
            remedy = "The model would hear only the start of their audio. Split the audio, or set cut_audio to true."
        yield (
            "skipped",
            f"{stats.too_long:,} {of} {stats.rows:,} rows ({stats.too_long / stats.rows:.1%}) were skipped for "
            f"their length. {remedy}",
        )
    lost = stats.long_draws + stats.bad_draws.total()
    is_replaced = stats.substitutes > 0 and (is_final or lost >= _FEWEST_REPLACED)
    if is_replaced and is_due(lost, stats.draws, _LARGE_REPLACED_SHARE):
        yield (
            "repeats",
            f"{lost / stats.draws:.0%} of the rows that were drawn have been skipped. Other rows of this dataset "
            f"replace them, so each remaining row trains about {stats.draws / max(stats.draws - lost, 1):.1f} times "
            "instead of once.",
        )
    if is_due(stats.blurred, stats.images, _LARGE_SHARE):
        yield (
            "blurred",
            f"{stats.blurred:,} {of} {stats.images:,} images and videos lost over half of each side when they were "
            "shrunk to fit the length limit. If the answers need fine detail, raise the length limit or set "
            "min_image_scale.",
        )
