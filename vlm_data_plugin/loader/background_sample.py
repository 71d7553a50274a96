"""Has one worker sample the rare datasets and the evaluation datasets of a run, while the run trains."""

import itertools
from collections.abc import Sequence

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.loader.ranks import Ranks
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.rare_datasets import SampleJudge, find_rare_components
from vlm_data_plugin.workers.fork_server import SharedForkServer
from vlm_data_plugin.workers.task import Progress


class BackgroundSample:
    """This rank's share of the sampling. No step waits for it, and its worker ends once it has a verdict."""

    def __init__(self, training: LazyDataset, evaluations: Sequence[LazyDataset]) -> None:
        self._judges = [SampleJudge(training)]
        self._judges += [SampleJudge(dataset, "eval") for dataset in evaluations if not dataset.in_process]
        self.work = _InTurn(self._judges)
        self._prefetcher: Prefetcher | None = None
        self._verdicts: list[str | None] = []  # the pool's thread appends to this

    def start(self, ranks: Ranks, fork_server: SharedForkServer | None) -> None:
        self.close()
        training, *evaluations = (judge.dataset for judge in self._judges)
        wanted = [find_rare_components(training), *(range(len(dataset.components)) for dataset in evaluations)]
        task = [[components[index] for index in ranks.share_of(range(len(components)))] for components in wanted]
        if any(task) and not training.in_process:
            self._prefetcher = Prefetcher(training, self.work, workers=1, name="Sampling datasets")
            self._prefetcher.fork_server = fork_server
            self._prefetcher.start([task], on_arrival=self._verdicts.append)

    def failure(self) -> StreamError | None:
        """Returns the error that has to stop the run, if the sample has shown one by now."""
        if not self._verdicts:
            return None
        verdict = self._verdicts[0]
        self.close()
        return StreamError(verdict) if verdict else None

    def close(self) -> None:
        if self._prefetcher:
            self._prefetcher.close()
        self._prefetcher = None
        self._verdicts.clear()


class _InTurn:
    """The pool's work, from the numbers of the components for each judge to the first verdict against any."""

    def __init__(self, judges: Sequence[SampleJudge]) -> None:
        self._judges = judges

    def __call__(self, task: Sequence[Sequence[int]], progress: Progress) -> str | None:
        indices = itertools.count()  # the pool tells the rows of one task apart by these
        verdicts = (judge(components, progress, indices) for judge, components in zip(self._judges, task, strict=True))
        return next(filter(None, verdicts), None)
