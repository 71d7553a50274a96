"""Judges the datasets that a run draws from rarely or late, by a sample of their rows.

The rules of `policy` need some tens of rows to stop a run. A dataset with a small share of the mixture, or one that
comes last in an unshuffled run, would show that many only after hours. So would a dataset for evaluation.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vlm_data_plugin.errors import Outage, StreamError
from vlm_data_plugin.rows.attempts import RowAttempts
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.stats import RowStats
from vlm_data_plugin.sampling.mixture import RowId
from vlm_data_plugin.sampling.permutation import derive_key
from vlm_data_plugin.types import Split
from vlm_data_plugin.workers.task import Progress

_FIRST_POSITIONS = 256  # that any run loads in its first minutes
_SMALLEST_SAMPLE = 32
_LARGEST_SAMPLE = 512  # for a dataset whose first rows leave a doubt


def find_rare_components(dataset: LazyDataset) -> list[int]:
    """Returns the numbers of the components that give the start of the run too few rows to be judged by."""
    sampler = dataset.sampler
    early = Counter(sampler.row_at(0, position).component for position in range(min(_FIRST_POSITIONS, len(sampler))))
    return [number for number, rows in enumerate(sampler.rows_per_epoch) if early[number] < min(rows, _SMALLEST_SAMPLE)]


@dataclass(frozen=True)
class SampleJudge:
    """Samples some components of a dataset, and returns the message that stops the run, or else None.

    The sampled rows get no line in the ledger and are not counted in the summary, since they do not train.
    """

    dataset: LazyDataset
    split: Split = "train"
    substitutes: bool = True  # whether the run replaces unusable rows

    def __call__(self, components: Sequence[int], progress: Progress, indices: Iterator[int]) -> str | None:
        """`indices` gives each sampled row its number among the rows of the task."""
        try:
            for component in components:
                # The run waits for storage that is away when it needs that storage, and not before.
                with contextlib.suppress(Outage), self.dataset.encoder.shortcuts():
                    self._judge(component, indices, progress)
        except StreamError as error:
            when = "only later" if self.split == "train" else "only when it evaluates"
            return f"{error}\nThese rows are a sample that was loaded ahead, since the run reaches them {when}."
        return None

    def _judge(self, component: int, indices: Iterator[int], progress: Progress) -> None:
        """Raises StreamError if the run has to stop."""
        dataset, stats = self.dataset, RowStats()
        policy, subset = dataset.policies[component], dataset.components[component].subset
        key, size = derive_key(dataset.sampler.seed, "rare", component), min(len(subset), _LARGEST_SAMPLE)
        for number in range(size):
            row = RowId(component, subset.shuffled(number, key))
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
        if needs_substitutes and 0 < stats.rows == len(subset) and not stats.tokens:
            attempts.give_up()  # as the run would, since no row of this dataset can be a substitute
