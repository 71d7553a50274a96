"""The contract between a host's adapter and the core: the adapter describes a run, and the core builds that run.

Training, `check`, `preview` and `compare` all start from the same two descriptions. A `DataSpec` says which rows the
run has, and a `Schedule` says how the trainer takes those rows. protocols.py has the contracts of the sources, the
readers and the encoder that a `DataSpec` holds.

An adapter has three entry points. Its `workflow` patches the host for training. Its `describe.describe` returns the
`RunSpec` of a config. Its `stock.HostStock` is the host's own data path, which `compare` takes as its reference.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.generation import Generation
from vlm_data_plugin.plan.moves import Balancing
from vlm_data_plugin.plan.stages import Grid
from vlm_data_plugin.protocols import Encoder
from vlm_data_plugin.rows.component import MixtureComponent, hold_out, sharing_the_cache
from vlm_data_plugin.rows.dataset import Holdout, LazyDataset, lazy_datasets
from vlm_data_plugin.sampling.phases import Strategy
from vlm_data_plugin.types import Collate, Split


class Datasets(NamedTuple):
    """The datasets of a run, as a Trainer takes them."""

    training: LazyDataset | None
    evaluation: LazyDataset | dict[str, LazyDataset] | None


@dataclass(frozen=True, kw_only=True)
class DataSpec:
    """Which rows a run trains on and evaluates, and how those rows become model input.

    Attributes:
        training: The datasets to train on, before any rows are held out.
        evaluation: The datasets to evaluate on.
        count_held_out: Returns how many rows of each training dataset to evaluate on, in place of `evaluation`.
        encoder: Encodes the training rows.
        evaluation_encoder: Encodes the evaluation rows.
        config: The plugin's options.
        seed: Fixes the order of training.
        evaluation_seed: Seeds whatever the encoder draws at random in evaluation.
        shuffle: Whether the training rows are shuffled.
        strategy: How the training datasets are mixed.
        weights: The share of each training dataset, where the strategy takes shares.
        evaluates_apart: Whether each dataset of `evaluation` gets metrics of its own.
    """

    training: Sequence[MixtureComponent]
    evaluation: Sequence[MixtureComponent]
    count_held_out: Callable[[Sequence[MixtureComponent]], Sequence[int]] | None
    encoder: Encoder
    evaluation_encoder: Encoder
    config: Config
    seed: int
    evaluation_seed: int
    shuffle: bool
    strategy: Strategy
    weights: Sequence[float] | None
    evaluates_apart: bool = False

    def build(self) -> Datasets:
        """Returns lazy datasets. No row is read.

        Raises:
            StreamError: If a split has no rows, or an option cannot be obeyed.
        """
        training, evaluation = sharing_the_cache(self.training), sharing_the_cache(self.evaluation)
        if self.count_held_out:
            training, evaluation = hold_out(training, self.count_held_out(training))
        evaluation = [component.without("transform") for component in evaluation]

        def to_evaluate(components: Sequence[MixtureComponent]) -> LazyDataset:
            return LazyDataset(components, self.evaluation_encoder, self.config, seed=self.evaluation_seed)

        dataset = None
        if training:
            dataset = LazyDataset(
                training,
                self.encoder,
                self.config,
                seed=self.seed,
                shuffle=self.shuffle,
                strategy=self.strategy,
                weights=self.weights,
            )
        if not evaluation:
            return Datasets(dataset, None)
        if self.evaluates_apart:
            return Datasets(dataset, {component.name: to_evaluate([component]) for component in evaluation})
        evaluated = to_evaluate(evaluation)
        if dataset and self.count_held_out:
            dataset.holdout = Holdout(evaluated, self.count_held_out)
        return Datasets(dataset, evaluated)


class Schedule(NamedTuple):
    """How a trainer takes its rows, on any number of ranks."""

    batch_size: int
    eval_batch_size: int
    accumulation: int  # gradient accumulation steps, or 0 if the host derives them from the number of ranks
    drop_last: bool
    balancing: Balancing
    epochs: float
    max_steps: int  # overrides `epochs` if above 0
    max_epochs: int | None = None  # ends the run early, regardless of `epochs` and `max_steps`
    global_batch: int = 0  # the rows or packs of every step, if the trainer cannot take a short step
    generation: Generation | None = None  # if the trainer takes prompts, and generates its own answers

    @property
    def planned_epochs(self) -> float | None:
        """The epochs of the run, or None if the run is counted in steps."""
        return None if self.max_steps > 0 else self.epochs

    def steps_in_all(self, grid: Grid, dataset: LazyDataset, steps_per_epoch: int) -> int:
        """Returns the number of steps in the whole run, without any extra steps for rows that packing leaves over."""
        steps = (
            math.ceil(self.max_steps / grid.span) if self.max_steps > 0 else grid.steps_of_run(dataset, steps_per_epoch)
        )
        return min(steps, self.max_epochs * steps_per_epoch) if self.max_epochs else steps


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    """A run as its host would set it up, without the model and the hardware. The commands work on a `RunSpec`."""

    data: DataSpec
    schedule: Schedule
    collate: Collate
    tokenizer: Any
    peers: int  # the number of ranks that split one batch
    output_dir: str | None = None  # where the config says that training writes
    trains: bool = True  # False if the host opens the training datasets only to hold out validation rows
    evaluates: bool  # whether the evaluation datasets are ever used

    @cached_property
    def _built(self) -> Datasets:
        return self.data.build()

    @property
    def training(self) -> LazyDataset | None:
        """The training dataset, or None if the run has no training rows."""
        return self._built.training

    @property
    def evaluation(self) -> list[LazyDataset]:
        """The evaluation datasets, as a list that may be empty."""
        return lazy_datasets(self._built.evaluation)

    def datasets(self) -> list[tuple[Split, LazyDataset]]:
        """Returns each dataset with the name of its split. Raises StreamError if there is none."""
        datasets: list[tuple[Split, LazyDataset]] = [("eval", dataset) for dataset in self.evaluation]
        if self.training:
            datasets.insert(0, ("train", self.training))
        if not datasets:
            raise StreamError("The config names no dataset.")
        return datasets
