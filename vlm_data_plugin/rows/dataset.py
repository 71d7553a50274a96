"""A dataset of known length whose rows are encoded only when they are needed."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import StreamError, UnusableRow
from vlm_data_plugin.protocols import Encoder
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.rows.row_loader import Reserve, RowLoader, Sample
from vlm_data_plugin.rows.seeding import keeping_random_state
from vlm_data_plugin.sampling.mixture import MixtureSampler, RowId, Strategy
from vlm_data_plugin.sampling.permutation import derive_key
from vlm_data_plugin.storage.retries import with_retries
from vlm_data_plugin.types import Features, Location


class LazyDataset:
    def __init__(
        self,
        parts: Sequence[MixtureComponent],
        encoder: Encoder,
        config: Config,
        *,
        seed: int,
        shuffle: bool = False,
        strategy: Strategy = "concat",
        weights: Sequence[float] | None = None,
    ) -> None:
        self.components = parts
        self.encoder = encoder
        self.config = config
        self.configs = [config.overridden(part.options) for part in parts]
        subsets = [part.subset for part in parts]
        self.sampler = MixtureSampler(subsets, seed=seed, shuffle=shuffle, strategy=strategy, weights=weights)
        self.tokens_trained = 0  # on all ranks, known when training ends
        makers = {each: RowLoader(encoder, each) for each in self.configs}
        self._makers = [makers[each] for each in self.configs]
        if not len(self):
            sizes = ", ".join(f"{part.name} gives {len(part.subset):,}" for part in parts)
            raise StreamError(f"No rows are left ({sizes}). Check the files, the validation split and the mixing.")

    def __len__(self) -> int:
        return len(self.sampler)

    def __getitem__(self, position: int) -> Features:
        """For code that samples a few rows itself, such as LoRA-GA. A bad row gives way to its substitute."""
        rows = [self.sampler.row_at(0, position), *islice(self.sampler.substitutes(0, position), 20)]
        for row in rows:
            try:
                with keeping_random_state():
                    return self.load(row, 0, position).features
            except UnusableRow as error:
                fault = f"{self.locate(row)}: {error}"
        raise StreamError(f"{fault}\nNone of {len(rows)} rows that were tried is usable.")

    def load(
        self, row: RowId, epoch: int, position: int, reserve: Reserve = lambda size: None, room: int | None = None
    ) -> Sample:
        read, maker = partial(self.components[row.source].row, row.row), self._makers[row.source]
        return with_retries(lambda: maker.make(read, self.seed_at(epoch, position), reserve, room))

    def measure(self, row: RowId, epoch: int, position: int, reserve: Reserve) -> Sample:
        read, maker = partial(self.components[row.source].row, row.row), self._makers[row.source]
        return with_retries(lambda: maker.measure(read, self.seed_at(epoch, position), reserve))

    def each_row_once(self) -> "LazyDataset":
        """With no shuffling, mixing or repeats."""
        once = [replace(part, subset=part.subset.sample(part.subset.distinct)) for part in self.components]
        return LazyDataset(once, self.encoder, self.config, seed=self.sampler.seed)

    def prefetch(self, epoch: int, positions: Sequence[int]) -> None:
        """Starts to download their media into the cache, where whichever worker gets them will find it."""
        for position in positions if any(maker.has_downloaded for maker in self._makers) else ():
            row = self.sampler.row_at(epoch, position % len(self))
            with contextlib.suppress(UnusableRow, OSError):
                self._makers[row.source].start_downloads(self.components[row.source].row(row.row))

    def locate(self, row: RowId) -> Location:
        return with_retries(partial(self.components[row.source].source.locate, row.row))

    def seed_at(self, epoch: int, position: int) -> int:
        return derive_key(self.sampler.seed, epoch, position)


def lazy_datasets(given: object) -> list[LazyDataset]:
    """Among what a trainer holds: a dataset, a dictionary of them, or None."""
    return [each for each in (given.values() if isinstance(given, dict) else [given]) if isinstance(each, LazyDataset)]
