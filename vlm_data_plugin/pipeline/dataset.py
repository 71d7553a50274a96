"""A dataset of known length whose rows are encoded only when they are needed."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import StreamError, UnusableRow
from vlm_data_plugin.order.permutation import derive_key
from vlm_data_plugin.order.randomness import keeping_random_state
from vlm_data_plugin.order.schedule import RowId, Schedule
from vlm_data_plugin.order.shares import Strategy
from vlm_data_plugin.pipeline.encoder import Encoder, Features
from vlm_data_plugin.pipeline.part import Part
from vlm_data_plugin.pipeline.sample import Reserve, Sample, SampleMaker
from vlm_data_plugin.sources.base import Location
from vlm_data_plugin.storage.retries import with_retries


class LazyDataset:
    def __init__(
        self,
        parts: Sequence[Part],
        encoder: Encoder,
        config: Config,
        *,
        seed: int,
        shuffle: bool = False,
        strategy: Strategy = "concat",
        weights: Sequence[float] | None = None,
    ) -> None:
        self.parts = parts
        self.encoder = encoder
        self.config = config
        self.configs = [config.overridden(part.options) for part in parts]
        selections = [part.selection for part in parts]
        self.schedule = Schedule(selections, seed=seed, shuffle=shuffle, strategy=strategy, weights=weights)
        self.tokens_trained = 0  # on all ranks, known when training ends
        makers = {each: SampleMaker(encoder, each) for each in self.configs}
        self._makers = [makers[each] for each in self.configs]
        if not len(self):
            sizes = ", ".join(f"{part.name} gives {len(part.selection):,}" for part in parts)
            raise StreamError(f"No rows are left ({sizes}). Check the files, the validation split and the mixing.")

    def __len__(self) -> int:
        return len(self.schedule)

    def __getitem__(self, position: int) -> Features:
        """For code that samples a few rows itself, such as LoRA-GA. A bad row gives way to its substitute."""
        rows = [self.schedule.row_at(0, position), *islice(self.schedule.substitutes(0, position), 20)]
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
        read, maker = partial(self.parts[row.source].row, row.row), self._makers[row.source]
        return with_retries(lambda: maker.make(read, self.seed_at(epoch, position), reserve, room))

    def measure(self, row: RowId, epoch: int, position: int, reserve: Reserve) -> Sample:
        read, maker = partial(self.parts[row.source].row, row.row), self._makers[row.source]
        return with_retries(lambda: maker.measure(read, self.seed_at(epoch, position), reserve))

    def each_row_once(self) -> "LazyDataset":
        """With no shuffling, mixing or repeats."""
        once = [replace(part, selection=part.selection.sample(part.selection.distinct)) for part in self.parts]
        return LazyDataset(once, self.encoder, self.config, seed=self.schedule.seed)

    def prefetch(self, epoch: int, positions: Sequence[int]) -> None:
        """Starts to download their media into the cache, where whichever worker gets them will find it."""
        for position in positions if any(maker.has_downloaded for maker in self._makers) else ():
            row = self.schedule.row_at(epoch, position % len(self))
            with contextlib.suppress(UnusableRow, OSError):
                self._makers[row.source].start_downloads(self.parts[row.source].row(row.row))

    def locate(self, row: RowId) -> Location:
        return with_retries(partial(self.parts[row.source].source.locate, row.row))

    def seed_at(self, epoch: int, position: int) -> int:
        return derive_key(self.schedule.seed, epoch, position)


def lazy_datasets(given: object) -> list[LazyDataset]:
    """Among what a trainer holds: a dataset, a dictionary of them, or None."""
    return [each for each in (given.values() if isinstance(given, dict) else [given]) if isinstance(each, LazyDataset)]
