"""Turns the losses of single rows into a loss for each dataset, and into the record of what trained.

The losses stay on the device until the Trainer logs or saves, when the Trainer waits for the device anyway.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from transformers import PrinterCallback, ProgressCallback

from vlm_data_plugin.hosts.patches import TransformersPatches
from vlm_data_plugin.hosts.trainer.context import TrainerContext
from vlm_data_plugin.hosts.trainer.row_loss import RowLoss
from vlm_data_plugin.loader.ranks import Ranks
from vlm_data_plugin.log import announce
from vlm_data_plugin.rows.component import short_names
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.types import BatchRow

_MOST_UNREAD = 4096  # micro-batches, in a run that rarely logs


class LossByDataset:
    """Adds up the loss and the labels of each dataset."""

    def __init__(self, dataset: LazyDataset) -> None:
        names = short_names(component.name for component in dataset.components)
        self.names = [names[component.name] for component in dataset.components]
        self._losses: dict[str, float] = {}
        self._labels: Counter[str] = Counter()

    def add(self, rows: Sequence[BatchRow], sums: Sequence[float] | None) -> list[float | None]:
        """Adds rows with their summed losses, if those are known, and returns the mean loss of each row."""
        if sums is None:
            return [None] * len(rows)
        for row, loss in zip(rows, sums, strict=True):
            name = self.names[row.component]
            self._losses[name] = self._losses.get(name, 0) + loss
            self._labels[name] += row.labels
        return [loss / row.labels if row.labels else None for row, loss in zip(rows, sums, strict=True)]

    def take_means(self, ranks: Ranks) -> dict[str, float]:
        """Returns each dataset's mean loss per label on all ranks since the last call. Every rank must call this."""
        shares = ranks.gather_from_leaders((self._losses, self._labels))
        self._losses, self._labels = {}, Counter()
        labels: Counter[str] = sum((counts for _, counts in shares), Counter())
        return {
            name: sum(losses.get(name, 0) for losses, _ in shares) / labels[name] for name in self.names if labels[name]
        }


class TrainingLosses:
    """Watches the loss of each micro-batch of one training run.

    Attributes:
        is_on: Whether the loss of each row can be found in this run, as far as is known.
    """

    def __init__(self, context: TrainerContext, dataset: LazyDataset) -> None:
        self.is_on = not context.generation  # the loss of generated answers says little about a row
        self._context, self._dataset = context, dataset
        self._totals = LossByDataset(dataset)
        self._unread: list[tuple[int, RowLoss]] = []  # each micro-batch with its step
        self._means: dict[str, float] = {}
        self._has_checked_weights = False
        if context.trainer.args.torch_compile:
            self._turn_off("the model is compiled")

    @property
    def keys(self) -> set[str]:
        """The keys that `take_figures` may return."""
        return {f"loss_{name}" for name in self._totals.names}

    def add(self, batch: RowLoss) -> None:
        """Notes a micro-batch of the current step."""
        self._unread.append((self._context.trainer.state.global_step + 1, batch))

    def check_weights(self, batch: RowLoss) -> None:
        """Raises StreamError if the run's first weighted loss has other labels than its rows have."""
        if batch.has_weights and not self._has_checked_weights:
            self._has_checked_weights = True
            batch.sums()

    def after_step(self, logs: bool) -> None:
        """Computes the figures if the Trainer is about to log. All ranks must call this method with the same value."""
        if logs or len(self._unread) >= _MOST_UNREAD:
            self.write()
        if logs:
            self._means |= self._totals.take_means(self._context.ranks)

    def take_figures(self) -> dict[str, float]:
        """Returns the mean loss of each dataset that has trained since the previous log entry."""
        means, self._means = self._means, {}
        return {f"loss_{name}": mean for name, mean in means.items()}

    def write(self, reads_device: bool = True) -> None:
        """Adds the steps so far to the record. After a crash the device may be unusable, so it need not be read."""
        unread, self._unread = self._unread, []
        for step, group in itertools.groupby(unread, key=lambda pair: pair[0]):
            batches = [batch for _, batch in group]
            losses = [loss for batch in batches for loss in self._losses_of(batch)] if reads_device else []
            self._context.stats.record_step(
                step, self._dataset, [row for batch in batches for row in batch.rows], losses
            )

    def _losses_of(self, batch: RowLoss) -> list[float | None]:
        losses = self._totals.add(batch.rows, batch.sums())
        if self.is_on and batch.has_run and all(loss is None for loss in losses):
            self._turn_off("this run's loss is not one cross-entropy over the labels of whole rows")
        return losses

    def _turn_off(self, reason: str) -> None:
        self.is_on = False
        announce(f"No loss is logged for single datasets or recorded for single rows, because {reason}.")


class QuietEntry(dict[str, float]):
    """A log entry that leaves out the keys in `hidden` when it is printed as a whole, as ms-swift's printer does."""

    hidden: Container[str] = ()

    def __str__(self) -> str:
        return str({key: value for key, value in self.items() if key not in self.hidden})


@contextlib.contextmanager
def hidden_from_console(keys: set[str], callbacks: Sequence[object]) -> Iterator[None]:
    """Leaves `keys` out of the log entries that the Trainer prints. Every other logger still gets those keys."""

    def without_keys(stock: Callable[..., Any], *args: Any, logs: Any = None, **kwargs: Any) -> Any:
        if logs is None:  # a subclass passes the entry as the last positional argument
            *before, logs = args
            args = tuple(before)
        return stock(*args, logs={key: value for key, value in logs.items() if key not in keys}, **kwargs)

    with contextlib.ExitStack() as patches:
        patches.enter_context(TransformersPatches.PRINT_ABOVE_BAR.wrapped(without_keys, on=ProgressCallback))
        for callback in callbacks:
            if isinstance(callback, PrinterCallback) and type(callback).on_log is PrinterCallback.on_log:
                patches.enter_context(TransformersPatches.PRINT.wrapped(without_keys, on=callback))
        yield
