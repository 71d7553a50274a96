"""Measures how far the host's own pixel limit shrinks the images of a dataset, before any fitting.

The hosts and the processors have many limits. So a blank image of each size goes through all of them, and the pixels
that come out are counted.
"""

import math
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace

from vlm_data_plugin.config import MediaLimits
from vlm_data_plugin.errors import UnusableRow
from vlm_data_plugin.fitting.token_counter import row_about
from vlm_data_plugin.loader.scanner import scan_rows
from vlm_data_plugin.loader.work import RowVisitor, checked_batch
from vlm_data_plugin.report.source_stats import sampled_positions
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.row_loader import LoadOptions, Sample
from vlm_data_plugin.types import Collate, Media, Shape

_ROWS = 32  # of each dataset


def host_scales(rows: LazyDataset, collate: Collate, workers: int) -> list[list[float]]:
    """Returns for each component the share of each side that the host leaves of the first image of a few rows.

    `rows` has each row once. A list is empty if the component has no images, or the model's pixels cannot be counted.
    """
    positions, scales = sampled_positions(rows, _ROWS), []
    for number, component in enumerate(rows.components):
        own = [position for position in positions if rows.sampler.row_at(0, position).component == number]
        measure = _Measure(rows, collate, MediaLimits.among(component.options))
        visits = scan_rows(RowVisitor(rows, measure, LoadOptions(decode=False, is_rough=True)), own, workers)
        scales.append([scale for _, scale in visits if scale])
    return scales


@dataclass
class _Measure:
    """The visitor's function, which returns the scale of a row's first image, or None."""

    dataset: LazyDataset
    collate: Collate
    limits: MediaLimits
    known: dict[Shape, float | None] = field(default_factory=dict)

    def __call__(self, sample: Sample) -> float | None:
        image = next(iter(sample.row.of_kind("image")), None)
        if image is None or image.shape is None:
            return None
        if image.shape not in self.known:
            pixels = self._pixels_of(replace(image, blank=True, number=0, target=None))
            self.known[image.shape] = pixels and min(math.sqrt(pixels / (image.shape.width * image.shape.height)), 1)
        return self.known[image.shape]

    def _pixels_of(self, image: Media) -> int | None:
        encoder, batch = self.dataset.encoder, None
        with suppress(UnusableRow):
            with encoder.limited_to(self.limits) if self.limits.given() else nullcontext():
                features = encoder.encode(row_about([image])).load()
            batch = checked_batch(
                self.dataset, self.collate, [encoder.pack([features]) if encoder.pack_length else features]
            )
        values = batch.get("pixel_values") if isinstance(batch, Mapping) else None
        if values is None or not hasattr(values, "numel"):
            return None
        # Qwen-VL and its like give one line for each square patch, which holds two copies of the patch.
        side = math.sqrt(values.shape[-1] / 6)
        copies = 2 if values.dim() == 2 and side.is_integer() else 1
        return int(values.numel()) // (3 * copies * encoder.sequences_per_row)
