"""Iterates over rows without making batches, to measure them, check them or count their tokens."""

from collections.abc import Generator, Sequence
from contextlib import closing

from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.loader.work import ROWS_PER_TASK, RowVisitor, Visit
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.types import Draw, Outcome

_TASKS_PER_WORKER = 4  # the minimum, so that a short pass keeps all the workers busy


def scan_rows(
    visitor: RowVisitor, positions: Sequence[int], workers: int, epoch: int = 0
) -> Generator[Visit, None, None]:
    """Runs `visitor` on rows in worker processes, which end when the generator finishes or is closed.

    Args:
        visitor: Holds the dataset, and the function that is applied to each row.
        positions: The positions in the epoch to visit.
        workers: The maximum number of workers.
        epoch: The epoch whose order maps positions to rows.

    Yields:
        A `Visit` for each position, in the order of `positions`.

    Raises:
        StreamError: If a row's error must stop the run, or if the storage stays unavailable.
    """
    size = min(max(len(positions) // (_TASKS_PER_WORKER * workers), 1), ROWS_PER_TASK)
    parts = (positions[start : start + size] for start in range(0, len(positions), size))
    with closing(Prefetcher(visitor.dataset, visitor, workers=workers, name="Reading rows")) as prefetcher:
        prefetcher.start([Draw(epoch, position) for position in part] for part in parts)
        for visits in iter(prefetcher.take, None):
            yield from visits


def measure_rows(dataset: LazyDataset, positions: Sequence[int], workers: int) -> Generator[Outcome, None, None]:
    """Yields the outcome, with the exact length, of each of `positions` in the first epoch. No image is decoded."""
    with closing(scan_rows(RowVisitor.measuring(dataset), positions, workers)) as visits:
        yield from (visit.outcome for visit in visits)
