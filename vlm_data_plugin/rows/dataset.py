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
from vlm_data_plugin.protocols import Encoder
from vlm_data_plugin.rows.attempts import RowAttempts
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.rows.policy import Policy, why_split_stops_the_run
from vlm_data_plugin.rows.row_loader import LoadOptions, RowLoader, Sample
from vlm_data_plugin.rows.seeding import keeping_random_state
from vlm_data_plugin.rows.stats import RowStats
from vlm_data_plugin.rows.transform import Transform
from vlm_data_plugin.rows.user_functions import function_of
from vlm_data_plugin.sampling.cursor import Cursor
from vlm_data_plugin.sampling.mixture import Mixing, MixtureSampler, RowId, Stage
from vlm_data_plugin.sampling.permutation import derive_key
from vlm_data_plugin.sampling.phases import Strategy
from vlm_data_plugin.storage.outages import with_retries
from vlm_data_plugin.types import Draw, Features, Location
from vlm_data_plugin.workers.task import Progress

_MOST_LENDERS = 64


class Holdout(NamedTuple):
    """The validation rows that were held out of a training dataset, and the function that chose their number."""

    dataset: "LazyDataset"
    counts: Callable[[Sequence[MixtureComponent]], Sequence[int]]  # returns how many rows each component holds out


class LazyDataset:
    """One split of a run: a mixture of datasets, the order of their rows, and the encoder for those rows.

    Create a `LazyDataset` with `open_dataset`. Its length is the number of positions in one epoch. It has no iteration
    state, so any process can load any position and gets the same row.

    Args:
        parts: The datasets to mix.
        encoder: Turns a row into model input.
        config: The options of the run, which a component's own options override.
        seed: Determines the order, and seeds the random choices of the transform and the encoder.
        shuffle: Whether the rows are shuffled in each epoch.
        strategy: How the datasets are mixed. `plan_phases` in sampling/phases.py describes each strategy.
        weights: The share of each dataset, for the strategies that use shares.

    Attributes:
        components: The datasets of the mixture.
        configs: The options of each component.
        policies: The rules for the unusable rows of each component.
        mixing: The arguments `shuffle`, `strategy` and `weights`.
        sampler: Maps an epoch and a position to a row.
        in_process: Whether rows must be loaded in the trainer's own process, without workers.
        holdout: The validation rows that were held out of these components, if any. The code that holds them out sets
            this attribute.
        trained_before: Identifies the data on which earlier runs trained the initial weights.
        asked: The rows that the config selects from each dataset, and how many of those it holds out. A resumed run
            keeps its earlier split instead.
        removed: The stored descriptions of the datasets that were taken out of this run at a checkpoint.
        tokens_trained: The number of tokens that all ranks trained on. It is set when training ends.

    Raises:
        StreamError: If no rows are left, or if a dataset's transform or media limits cannot be applied.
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
        self.holdout: Holdout | None = None
        self.trained_before: Sequence[Mapping[str, Any]] = ()
        self.tokens_trained = 0
        self.removed: Sequence[Mapping[str, Any]] = ()
        self.asked = [[len(each.subset) + len(each.subset.held_out), len(each.subset.held_out)] for each in parts]
        self.mixing = Mixing(shuffle, strategy, weights)
        self._seed = int(seed)
        self._set_components(parts, None)

    def _set_components(self, components: Sequence[MixtureComponent], stage: Stage | None) -> None:
        if stage is None:
            cursors = [self.new_cursor(component, label) for label, component in enumerate(components)]
            stage = Stage.first(cursors, self.mixing.phases_for(tuple(cursor.rows for cursor in cursors)))
        self.sampler = MixtureSampler(stage, self._seed, self.mixing.shuffle)
        self.components = components
        self.configs = [self.config.overridden(component.options) for component in components]
        sizes: Counter[str] = Counter()  # a dataset that is listed twice is judged as one
        for component, cursor in zip(components, stage.cursors, strict=True):
            sizes[component.name] += cursor.rows
        self.policies = [
            Policy(component.name, sizes[component.name], config, self.encoder)
            for component, config in zip(components, self.configs, strict=True)
        ]
        self._transforms = list(map(_transform_of, components, self.configs))
        # Components with the same options share a RowLoader, and with it the cached token counts of media.
        options = list(zip(self.configs, (MediaLimits.among(each.options) for each in components), strict=True))
        loader_for = {each: RowLoader(self.encoder, *each) for each in options}
        self._loaders = [loader_for[each] for each in options]
        if not len(self):
            raise self.no_rows_error(sizes)

    def new_cursor(self, component: MixtureComponent, label: int) -> Cursor:
        """Returns the cursor of a component that has given no row yet. `label` selects its shuffles."""
        return Cursor([component.subset], self._seed if self.mixing.shuffle else None, label, component.dropped)

    def no_rows_error(self, sizes: Mapping[str, int]) -> StreamError:
        """Returns the error for a mixture that has no rows. `sizes` has the rows of each dataset, by name."""
        given = ", ".join(f"{name} gives {rows:,}" for name, rows in sizes.items())
        filters = "the filter, " * any(component.dropped is not None for component in self.components)
        return StreamError(
            f"No rows are left ({given}). Check the files, {filters}the validation split and the mixing."
        )

    def in_stage(self, stage: Stage) -> "LazyDataset":
        """Returns a copy whose order is given by `stage`."""
        return self.with_components(self.components, stage)

    def __len__(self) -> int:
        return len(self.sampler)

    def __getitem__(self, position: int) -> Features:
        """Loads, in this process, the row that the first epoch has at `position`.

        Hosts use this method to inspect a few rows. An unusable row is logged and replaced by a substitute.

        Args:
            position: A position in the epoch, from 0 to `len(self) - 1`.

        Returns:
            The encoded row, in the form that the collator takes.

        Raises:
            IndexError: If `position` is out of range. Negative positions are not supported.
            StreamError: If no usable row is found, or if the options do not allow the row to be skipped.
        """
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
            logger.warning(f"Skipped {outcome.entry} Another row replaces it.")
        return attempts.sample.features

    def load(self, row: RowId, epoch: int, position: int, options: LoadOptions) -> Sample:
        """Reads, transforms, encodes and fits one row. No substitute is tried.

        Args:
            row: The component and the row number to load.
            epoch: The epoch, which together with `position` seeds the transform and the encoder.
            position: The position in the epoch at which the row is used.
            options: Which parts of loading the caller needs.

        Returns:
            The row and its features, within the length limit.

        Raises:
            UnusableRow: If the row is broken, or is too long and cannot be fitted.
            Outage: If the storage is unavailable.
            StreamError: If the run cannot continue, for example because the transform has failed.
        """
        component, function = self.components[row.component], self._transforms[row.component]
        seed, transform = self.seed_at(epoch, position), None
        if function is not None and component.sample_format and options.transform:
            home = component.source.home(row.row)
            transform = Transform(function, component.sample_format, seed, home, partial(self.locate, row))
        read = partial(component.row, row.row)
        borrowed = (
            self._answer_before(row, epoch, position) if self.encoder.borrows_answers and options.decode else None
        )
        return with_retries(partial(self._loaders[row.component].load, read, seed, options, transform, borrowed))

    def _answer_before(self, row: RowId, epoch: int, position: int) -> str | None:
        """Returns the answer of the nearest earlier position that can lend one. The search wraps around the epoch."""
        for distance in range(1, min(len(self), _MOST_LENDERS)):
            lender = self.sampler.row_at(epoch, (position - distance) % len(self))
            if lender != row:
                with contextlib.suppress(UnusableRow):
                    read = partial(self.components[lender.component].row, lender.row)
                    if answer := self.encoder.answer_to_lend(with_retries(read)):
                        return answer
        return None

    def locate(self, row: RowId) -> Location:
        """Returns the file and the row number at which a user can find the record of `row`."""
        return with_retries(partial(self.components[row.component].source.locate, row.row))

    def seed_at(self, epoch: int, position: int) -> int:
        """Returns the seed for loading the row at a position of an epoch."""
        return derive_key(self.sampler.seed, epoch, position)

    def start_downloads(self, draws: Sequence[Draw]) -> None:
        """Starts to download the media of these rows into the cache, which all workers share."""
        if not any(loader.has_downloaded for loader in self._loaders):
            return  # no media has been remote so far, so avoid reading each record twice
        for epoch, position in draws:
            row = self.sampler.row_at(epoch, position % len(self))
            with contextlib.suppress(UnusableRow, OSError):
                self._loaders[row.component].start_downloads(self.components[row.component].row(row.row))

    def each_row_once(self) -> "LazyDataset":
        """Returns a dataset that has each of these rows once, with no shuffling, mixing or repeats."""
        once = [replace(each, subset=each.subset.sample(each.subset.distinct)) for each in self.components]
        return LazyDataset(once, self.encoder, self.config, seed=self.sampler.seed)

    def with_components(self, components: Sequence[MixtureComponent], stage: Stage | None = None) -> "LazyDataset":
        """Returns a copy that has different components, but the same seed, shuffling and mixing.

        `stage` gives the order. With None, the copy has the order of a new run.
        """
        other = copy.copy(self)
        other._set_components(components, stage)
        return other


def _transform_of(component: MixtureComponent, config: Config) -> TransformFunction | None:
    if config.transform is not None and not component.sample_format:
        raise StreamError(f"The rows of {component.name} cannot be given to a transform. Turn it off for that dataset.")
    return function_of("transform", config.transform)


def lazy_datasets(given: object) -> list[LazyDataset]:
    """Returns the lazy datasets in `given`, which is a trainer's dataset, a dictionary of datasets, or None."""
    datasets = given.values() if isinstance(given, dict) else [given]
    return [dataset for dataset in datasets if isinstance(dataset, LazyDataset)]
