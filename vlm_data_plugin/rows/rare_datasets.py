"""Checks a sample of rows from each dataset that a run draws from rarely or late.

The rules in policy.py need a few dozen rows before they can stop a run. A run may take hours to load that many rows
from a dataset with a small share of the mixture, from the last dataset of an unshuffled run, or from an evaluation
dataset.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vlm_data_plugin.errors import Outage, StreamError
from vlm_data_plugin.rows.attempts import RowAttempts
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.stats import RowStats
from vlm_data_plugin.sampling.cursor import Cursor
from vlm_data_plugin.sampling.mixture import RowId
from vlm_data_plugin.sampling.permutation import derive_key
from vlm_data_plugin.types import Split
from vlm_data_plugin.workers.task import Progress

_FIRST_POSITIONS = 256  # any run loads this many positions in its first minutes
_SMALLEST_SAMPLE = 32
_LARGEST_SAMPLE = 512  # for a dataset whose first sampled rows are inconclusive


def find_rare_components(dataset: LazyDataset) -> list[int]:
    """Returns the indices of the components that have too few rows at the start of the run to be judged there."""
    sampler = dataset.sampler
    early = Counter(sampler.row_at(0, position).component for position in range(min(_FIRST_POSITIONS, len(sampler))))
    scheduled = {number for turn in sampler.stage.turns for number, share in enumerate(turn.shares) if share}
    return [
        number
        for number, rows in enumerate(sampler.rows_per_epoch)
        if early[number] < min(sampler.stage.sizes[number] if number in scheduled else rows, _SMALLEST_SAMPLE)
    ]


@dataclass(frozen=True)
class SampleJudge:
    """Loads a sample of rows from some components of a dataset, and applies each component's `Policy`.

    The sampled rows are not written to the ledger or counted in the summary, because they are not trained on.
    """

    dataset: LazyDataset
    split: Split = "train"
    substitutes: bool = True  # whether the run replaces unusable rows

    def __call__(self, components: Sequence[int], progress: Progress, indices: Iterator[int]) -> str | None:
        """Returns the message that must stop the run, or None if the samples show no problem.

        Args:
            components: The indices of the components to sample.
            progress: Reports each attempt to the pool.
            indices: Yields a number for each sampled row that is unique within the task.
        """
        try:
            for component in components:
                # Ignore an outage here. The run waits for unavailable storage only when it needs that storage.
                with contextlib.suppress(Outage), self.dataset.encoder.shortcuts():
                    self._judge(component, indices, progress)
        except StreamError as error:
            when = "only later" if self.split == "train" else "only when it evaluates"
            return f"{error}\nThese rows were sampled in advance, because the run would reach them {when}."
        return None

    def _judge(self, component: int, indices: Iterator[int], progress: Progress) -> None:
        """Samples one component, and raises StreamError if the run has to stop."""
        dataset, stats = self.dataset, RowStats()
        policy, cursor = dataset.policies[component], dataset.sampler.stage.cursors[component]
        if not cursor.parts[0].blocks_at_once:  # otherwise use the blocks that the run will unpack first anyway
            cursor = Cursor(cursor.parts, derive_key(dataset.sampler.seed, "rare"), component, cursor.dropped)
        size = min(cursor.rows, _LARGEST_SAMPLE)
        for number in range(size):
            row = RowId(component, cursor.row(number))
            attempts = RowAttempts(dataset, 0, number, row=row, index=next(indices))
            attempts.fill(progress)
            stats.count(attempts.outcome())
            # An evaluation is judged only at the end of its pass, and its sample must not be judged more strictly.
            problem = policy.why_losses_stop_the_run(stats) if self.split == "train" or stats.rows == size else None
            if problem:
                raise StreamError(problem)
            if stats.rows >= _SMALLEST_SAMPLE and not policy.is_suspect(stats):
                return
        needs_substitutes = self.split == "train" and self.substitutes
        if needs_substitutes and 0 < stats.rows == cursor.rows and not stats.tokens:
            attempts.give_up()  # the run would also stop, since this dataset has no usable substitute
