"""Finds broken data early: while the run trains, one worker loads a few rows of the datasets that it reaches late.

Those are the datasets that training rarely draws from, and the evaluation datasets.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.loader.ranks import Ranks
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.rare_datasets import SampleJudge, find_rare_components
from vlm_data_plugin.workers.fork_server import SharedForkServer
from vlm_data_plugin.workers.task import Progress


class BackgroundSample:
    """Checks a few rows of each dataset that is assigned to this rank.

    No step waits for the result, and the worker ends after it has reported the result.
    """

    def __init__(self, training: LazyDataset, evaluations: Sequence[LazyDataset]) -> None:
        self._datasets = training, *(dataset for dataset in evaluations if not dataset.in_process)
        self.work = _InTurn(self._datasets)
        self._prefetcher: Prefetcher | None = None
        self._verdicts: list[str | None] = []  # the pool's thread appends an error message, or None

    def start(self, ranks: Ranks, fork_server: SharedForkServer | None, substitutes: bool) -> None:
        """Starts one worker on this rank's share of the datasets, if there are any and workers can be used.

        Args:
            ranks: The ranks that divide the datasets between them.
            fork_server: The process that forks the worker. With None, the rank itself is forked.
            substitutes: Whether training replaces unusable rows.
        """
        self.close()
        training, *evaluations = self._datasets
        wanted = [find_rare_components(training), *(range(len(dataset.components)) for dataset in evaluations)]
        task = [[components[index] for index in ranks.share_of(range(len(components)))] for components in wanted]
        if any(task) and not training.in_process:
            self._prefetcher = Prefetcher(training, self.work, workers=1, name="Sampling datasets")
            self._prefetcher.fork_server = fork_server
            self._prefetcher.start([(task, substitutes)], on_arrival=self._verdicts.append)

    def failure(self) -> StreamError | None:
        """Returns the error that must stop the run, or None if the sample is unfinished or found no problem."""
        if not self._verdicts:
            return None
        verdict = self._verdicts[0]
        self.close()
        return StreamError(verdict) if verdict else None

    def close(self) -> None:
        """Ends the worker, and discards any result."""
        if self._prefetcher:
            self._prefetcher.close()
        self._prefetcher = None
        self._verdicts.clear()


@dataclass(frozen=True)
class _InTurn:
    """The worker's job: loads a few rows of the chosen components, and returns the first error message, or None.

    A task holds the component indices to check in each split, and whether training replaces unusable rows.
    """

    datasets: Sequence[LazyDataset]  # the training dataset comes first

    def __call__(self, task: tuple[Sequence[Sequence[int]], bool], progress: Progress) -> str | None:
        (training, *evaluations), (wanted, substitutes) = self.datasets, task
        judges = [SampleJudge(training, "train", substitutes), *(SampleJudge(each, "eval") for each in evaluations)]
        indices = itertools.count()  # gives each row of the task its own attempt ids
        verdicts = (judge(components, progress, indices) for judge, components in zip(judges, wanted, strict=True))
        return next(filter(None, verdicts), None)
