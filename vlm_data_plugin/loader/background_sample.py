"""Has one worker sample the rare datasets of a run, while the run trains."""

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.loader.ranks import Ranks
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.rare_datasets import SampleJudge, find_rare_components
from vlm_data_plugin.workers.fork_server import SharedForkServer


class BackgroundSample:
    """This rank's share of the sampling. No step waits for it, and its worker ends once it has a verdict."""

    def __init__(self, dataset: LazyDataset) -> None:
        self.work = SampleJudge(dataset)
        self._prefetcher: Prefetcher | None = None
        self._verdicts: list[str | None] = []  # the pool's thread appends to this

    def start(self, ranks: Ranks, fork_server: SharedForkServer | None) -> None:
        self.close()
        dataset = self.work.dataset
        rare = find_rare_components(dataset)
        components = [rare[index] for index in ranks.share_of(range(len(rare)))]
        if components and not dataset.in_process:
            self._prefetcher = Prefetcher(dataset, self.work, workers=1, name="Sampling rare datasets")
            self._prefetcher.fork_server = fork_server
            self._prefetcher.start([components], on_arrival=self._verdicts.append)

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
