"""Tries the faster ways of decoding against the host's own, on real rows, before any of them is trusted."""

import contextlib
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.log import announce
from vlm_data_plugin.rows.batch_builder import BatchBuilder
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.matching import mismatches
from vlm_data_plugin.sampling.mixture import RowId
from vlm_data_plugin.types import Decoding, Kind
from vlm_data_plugin.workers.worker import Progress

_POSITIONS_SEARCHED = 64
_ROWS_OF_EACH_DATASET = 8


def choose_decoding(maker: BatchBuilder) -> None:
    """Every rank tries the same rows, and so comes to the same choice. A kind that is not met gets no shortcut."""
    encoder, wanted = maker.dataset.encoder, maker.dataset.config.decode
    if encoder.decoding:
        return
    # In a worker, where a row that crashes its decoder does no harm.
    with contextlib.closing(Prefetcher(maker.dataset, partial(_try, maker), workers=1, name="Trial")) as feed:
        feed.start([wanted])
        encoder.decoding, encoder.untried_kinds, complaint = feed.take()
    if complaint:
        instead = "exact decoding" if encoder.decoding == "exact" else "the host's own, slower path"
        announce(f"{complaint} Using {instead}.", logging.WARNING)


def _try(maker: BatchBuilder, wanted: Decoding, progress: Progress) -> tuple[Decoding, frozenset[Kind], str | None]:
    dataset, untried, complaint = maker.dataset, frozenset(maker.dataset.encoder.faster_kinds), None
    candidates: list[Decoding] = ["fast", "exact"] if wanted == "fast" else ["exact"]

    def batch(row: RowId, decoding: Decoding) -> Any:
        dataset.encoder.decoding = decoding
        with dataset.encoder.shortcuts():
            sample = dataset.load(row, 0, 0, progress.reserve)
            return maker.collate([sample.features])

    for number, row in enumerate(_rows_to_search(dataset)):
        try:
            progress.begin(number)
            if not (kinds := untried & {media.kind for media in dataset.components[row.source].row(row.row).media}):
                continue
            expected = batch(row, "host")
        except Exception:  # a bad row is dealt with when its turn comes
            continue
        while candidates and not _agrees(partial(batch, row, candidates[0]), expected, candidates[0] == "fast"):
            complaint = f"Decoding with `{candidates.pop(0)}` does not match the host on {dataset.locate(row)}."
        if not (untried := untried - kinds) or not candidates:
            break
    return (candidates[0] if candidates else "host"), untried, complaint


def _rows_to_search(dataset: LazyDataset) -> list[RowId]:
    """The first of the run, and then the first of each dataset, since a rare one may hold all the videos."""
    rows = [dataset.sampler.row_at(0, position) for position in range(min(len(dataset), _POSITIONS_SEARCHED))]
    for number, part in enumerate(dataset.components):
        rows += [RowId(number, part.subset[i]) for i in range(min(len(part.subset), _ROWS_OF_EACH_DATASET))]
    return list(dict.fromkeys(rows))


def _agrees(make: Callable[[], Any], expected: Any, roughly: bool) -> bool:
    try:
        return all(roughly and mismatch.is_slight for mismatch in mismatches(make(), expected))
    except Exception:
        return False
