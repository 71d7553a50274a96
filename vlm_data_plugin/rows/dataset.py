"""A dataset of known length whose rows are encoded only when they are needed."""

import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from vlm_data_plugin.config import Config, MediaLimits, TransformFunction
from vlm_data_plugin.errors import StreamError, UnusableRow
from vlm_data_plugin.log import logger
from vlm_data_plugin.protocols import Encoder, Source
from vlm_data_plugin.rows.attempts import RowAttempts
from vlm_data_plugin.rows.component import MixtureComponent, hold_out
from vlm_data_plugin.rows.policy import Policy, why_split_stops_the_run
from vlm_data_plugin.rows.row_loader import LoadOptions, RowLoader, Sample
from vlm_data_plugin.rows.seeding import keeping_random_state
from vlm_data_plugin.rows.stats import RowStats
from vlm_data_plugin.rows.transform import Transform, import_function
from vlm_data_plugin.sampling.mixture import MixtureSampler, RowId, Strategy
from vlm_data_plugin.sampling.permutation import derive_key
from vlm_data_plugin.storage.retries import with_retries
from vlm_data_plugin.types import Draw, Features, Location
from vlm_data_plugin.workers.task import Progress


class Holdout(NamedTuple):
    """The rows that were kept out of a training dataset."""

    dataset: "LazyDataset"
    counts: Callable[[Sequence[MixtureComponent]], Sequence[int]]  # how many of each component's


class LazyDataset:
    """One split of a run: a mixture of components, their order, and the encoder for their rows.

    Its length is the positions of one epoch. It keeps no place of its own, so any process can load any position, and
    gets the same row.
    """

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
        self.encoder = encoder
        self.config = config
        self.in_process = encoder.in_process or config.in_process
        self.holdout: Holdout | None = None  # set by whoever held rows out of these components
        self.trained_before: Sequence[Mapping[str, Any]] = ()  # what earlier runs trained the initial weights on
        self.tokens_trained = 0  # on all ranks, known when training ends
        self._seed, self._shuffle = seed, shuffle
        self._strategy, self._weights = strategy, weights
        self._set_components(parts)

    def _set_components(self, components: Sequence[MixtureComponent]) -> None:
        self.components = components
        self.configs = [self.config.overridden(component.options) for component in components]
        sizes: Counter[str] = Counter()  # a dataset that is listed twice is judged as one
        for component in components:
            sizes[component.name] += len(component.subset)
        self.policies = [
            Policy(component.name, sizes[component.name], config, self.encoder)
            for component, config in zip(components, self.configs, strict=True)
        ]
        self.sampler = MixtureSampler(
            [component.subset for component in components],
            seed=self._seed,
            shuffle=self._shuffle,
            strategy=self._strategy,
            weights=self._weights,
        )
        self._transforms = list(map(_transform_of, components, self.configs))
        # Components with the same options share what has been measured.
        options = list(zip(self.configs, (MediaLimits.among(each.options) for each in components), strict=True))
        loader_for = {each: RowLoader(self.encoder, *each) for each in options}
        self._loaders = [loader_for[each] for each in options]
        if not len(self):
            given = ", ".join(f"{component.name} gives {len(component.subset):,}" for component in components)
            raise StreamError(f"No rows are left ({given}). Check the files, the validation split and the mixing.")

    def __len__(self) -> int:
        return len(self.sampler)

    def __getitem__(self, position: int) -> Features:
        """What the first epoch trains on there, loaded in this process. Hosts use it to look at a few rows."""
        if not 0 <= position < len(self):
            raise IndexError(f"{position} is outside an epoch of {len(self)} rows")
        attempts = RowAttempts.at(self, Draw(0, position), substitutes=True)
        with keeping_random_state():
            attempts.fill(Progress())
        if not attempts.sample:
            attempts.give_up()
        outcome, stats = attempts.outcome(), RowStats()
        stats.count(outcome)
        problem = why_split_stops_the_run(self.policies, stats)
        if problem:
            raise StreamError(problem)
        if stats.skipped:
            logger.warning(f"Skipped {outcome.entry} Another row takes its place.")
        return attempts.sample.features

    def load(self, row: RowId, epoch: int, position: int, options: LoadOptions) -> Sample:
        """Raises UnusableRow. The place in the run seeds whatever the transform and the encoder draw at random."""
        component, function = self.components[row.component], self._transforms[row.component]
        seed, transform = self.seed_at(epoch, position), None
        if function is not None and component.sample_format and options.transform:
            home = component.source.home(row.row)
            transform = Transform(function, component.sample_format, seed, home, partial(self.locate, row))
        read = partial(component.row, row.row)
        return with_retries(partial(self._loaders[row.component].load, read, seed, options, transform))

    def locate(self, row: RowId) -> Location:
        return with_retries(partial(self.components[row.component].source.locate, row.row))

    def seed_at(self, epoch: int, position: int) -> int:
        return derive_key(self.sampler.seed, epoch, position)

    def start_downloads(self, draws: Sequence[Draw]) -> None:
        """Starts to download the media of these rows into the cache, where any worker will find it."""
        if not any(loader.has_downloaded for loader in self._loaders):
            return  # a dataset on disk must not have each row read twice
        for epoch, position in draws:
            row = self.sampler.row_at(epoch, position % len(self))
            with contextlib.suppress(UnusableRow, OSError):
                self._loaders[row.component].start_downloads(self.components[row.component].row(row.row))

    def each_row_once(self) -> "LazyDataset":
        """The same rows, with no shuffling, mixing or repeats."""
        once = [replace(each, subset=each.subset.sample(each.subset.distinct)) for each in self.components]
        return LazyDataset(once, self.encoder, self.config, seed=self.sampler.seed)

    def with_components(self, components: Sequence[MixtureComponent]) -> "LazyDataset":
        """The same seed, shuffling and mixing."""
        other = copy.copy(self)
        other._set_components(components)
        return other

    def with_sources(self, sources: Sequence[Source], keys: Sequence[int | None] | None = None) -> "LazyDataset":
        """Returns the dataset that would have been selected, held out and mixed if it had had these sources.

        Args:
            sources: A source for each component.
            keys: Choose the arrangement from which each component's rows are selected and held out.
        """
        now = [component.subset.key for component in self.components]
        if list(sources) == [component.source for component in self.components] and keys in (None, now):
            return self
        components = [component.on(source) for component, source in zip(self.components, sources, strict=True)]
        if keys:
            pairs = zip(components, keys, strict=True)
            components = [replace(each, subset=replace(each.subset, key=key)) for each, key in pairs]
        if not self.holdout:
            return self.with_components(components)
        components, held_out = hold_out(components, self.holdout.counts(components))
        other = self.with_components(components)
        other.holdout = self.holdout._replace(dataset=self.holdout.dataset.with_components(held_out))
        return other


def _transform_of(component: MixtureComponent, config: Config) -> TransformFunction | None:
    if config.transform is not None and not component.sample_format:
        raise StreamError(f"The rows of {component.name} cannot be given to a transform. Turn it off for that dataset.")
    return import_function(config.transform) if isinstance(config.transform, str) else config.transform


def lazy_datasets(given: object) -> list[LazyDataset]:
    """Among what a trainer holds: a dataset, a dictionary of them, or None."""
    datasets = given.values() if isinstance(given, dict) else [given]
    return [dataset for dataset in datasets if isinstance(dataset, LazyDataset)]
