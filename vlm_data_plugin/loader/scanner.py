"""A pass over rows that makes no batches: to measure them, check them or count their tokens."""

from collections.abc import Generator, Sequence
from contextlib import closing

from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.packing.estimate import affordable, sample_positions
from vlm_data_plugin.rows.batch_builder import BatchTask
from vlm_data_plugin.rows.row_visitor import ROWS_PER_TASK, RowVisitor, Visit
from vlm_data_plugin.types import Outcome

_TASKS_PER_WORKER = 4  # at least, so that a short pass keeps all of them busy


def scan_rows(
    visitor: RowVisitor, positions: Sequence[int], workers: int, epoch: int = 0
) -> Generator[Visit, None, None]:
    """In the order of `positions`, from workers of its own, which end when the generator does."""
    size = min(max(len(positions) // (_TASKS_PER_WORKER * workers), 1), ROWS_PER_TASK)
    with closing(Prefetcher(visitor.dataset, visitor, workers=workers, name="Reading rows")) as prefetcher:
        prefetcher.start(BatchTask(epoch, positions[start : start + size]) for start in range(0, len(positions), size))
        for visits in iter(prefetcher.take, None):
            yield from visits


def measure_sample(visitor: RowVisitor, positions: range, workers: int) -> list[Outcome]:
    """Those of one rank's `positions` from which its packs are estimated."""
    with closing(scan_rows(visitor, sample_positions(visitor.dataset.sampler, positions), workers)) as visits:
        return affordable(visit.outcome for visit in visits)
