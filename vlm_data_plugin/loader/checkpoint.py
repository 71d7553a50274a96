"""Saves and restores the data state, which is what a checkpoint records about the data.

Resuming has three stages: migrate the state if it is old, parse it, and reconcile it with the current datasets. The
result is a dataset and a state. The dataset that the caller passed is never modified. docs/order.md describes the
format.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import xxhash

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.loader import migrations
from vlm_data_plugin.loader.changes import CarriedOver, announce_changes
from vlm_data_plugin.loader.repairs import LostRows
from vlm_data_plugin.plan.choice import Order, Survey, describe_change
from vlm_data_plugin.plan.planner import PlannerState
from vlm_data_plugin.plan.stages import Grid
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.stats import RowStats
from vlm_data_plugin.sampling.subset import Subset

FORMAT = 3
READERS = 3  # increase this version whenever a release reads the same dataset differently

_FOLLOWS_THE_ROWS = ("selection", "mixing")  # the keys of the order that change with the number of rows
_MAY_CHANGE = ("data", "stage", *_FOLLOWS_THE_ROWS)


@dataclass(frozen=True)
class DataState:
    """The progress of a run through its data. The defaults describe a new run, or a run whose order is unknown.

    Attributes:
        step: The number of finished steps.
        stats: The counts of the training rows, summed over all ranks.
        since_repair: The counts that are compared with `max_bad_fraction`. They restart from zero when the data has
            changed or loading has stopped the run.
        planner_state: The planner's state after those steps.
        steps_per_epoch: The number of steps in an epoch, or 0 if it is unknown.
        readers: The version of the rules for reading datasets. It is below `READERS` in a run that continues with the
            rows that an older release read.
        resampled: The number of extra batches of prompts that GRPO's dynamic sampling has taken.
    """

    step: int = 0
    stats: RowStats = field(default_factory=RowStats)
    since_repair: RowStats = field(default_factory=RowStats)
    planner_state: PlannerState = field(default_factory=PlannerState)
    steps_per_epoch: int = 0
    readers: int = READERS
    resampled: int = 0


class Resumed(NamedTuple):
    """The dataset of a resumed run, and the state from which that run continues."""

    dataset: LazyDataset
    state: DataState


def state_to_json(state: DataState, order: Order, files: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the state as a checkpoint stores it. `files` is the result of `describe_files`."""
    return {
        "format": FORMAT,
        "readers": state.readers,
        "order": order,
        **files,
        "step": state.step,
        "steps_per_epoch": state.steps_per_epoch,
        "resampled": state.resampled,
        "tally": state.stats.to_json(),
        "tally_since_repair": state.since_repair.to_json(),
        **state.planner_state.to_json(),
    }


def digest_of(order: Order) -> str:
    """Returns a digest of the order, which the ranks compare with each other.

    Fingerprints are left out, because two nodes can have different copies of a file.
    """
    return xxhash.xxh3_64_hexdigest(repr({**order, "data": None}).encode())


def resume(
    content: Mapping[str, Any],
    dataset: LazyDataset,
    order: Order,
    grid: Grid,
    survey_of: Callable[[LazyDataset], Survey],
    origin: str,
    evaluated: Sequence[MixtureComponent] = (),
) -> Resumed:
    """Returns the dataset and the state that a run needs to continue at the next unseen row.

    Args:
        content: The stored data state.
        dataset: The training dataset, as the config and the files give it now.
        order: The order that a new run would have with `dataset`.
        grid: How the trainer divides its epochs into steps.
        survey_of: Returns the means to estimate the packs of a dataset, in case a packed run has a new mixture.
        origin: Names the checkpoint in messages.
        evaluated: The components that the run evaluates on.

    Raises:
        StreamError: If rows have moved, or a setting other than the mixture has changed the order. Data that an old
            release misread may get a new order.
    """
    with _reading(content, origin):
        content = _migrated(content, dataset)
        state, stored = _parse(content), content["order"]
        for key in order:
            if key not in _MAY_CHANGE and stored[key] != order[key]:
                raise LostRows(describe_change(key, stored[key], order[key]))
        rereading = migrations.find_rereading(content, dataset) if state.readers < READERS else None
        if rereading and not rereading.old_sources:
            keeps_order = all(stored[key] == order[key] for key in _FOLLOWS_THE_ROWS)
            migrations.announce_rereading(origin, [*rereading.changed, *evaluated], state.readers, False, keeps_order)
            state = replace(state, since_repair=RowStats(), readers=READERS)
            return Resumed(dataset, state if keeps_order else DataState(state.step, state.stats))
        if state.readers < READERS:
            named = dataset.components if rereading else evaluated
            migrations.announce_rereading(origin, named, state.readers, bool(rereading), keeps_order=True)
        carried = CarriedOver(*migrations.as_read_before(content, dataset, rereading))
        state = replace(state, stats=carried.renamed(state.stats), since_repair=carried.renamed(state.since_repair))
        changes = carried.changes(state.step, grid)
        carried.mention_repairs()
        if changes:
            restored, state = _change_mixture(carried, state, grid, survey_of, changes)
        else:
            restored = carried.unchanged()
    if content.get("trained_before"):
        restored = copy.copy(restored)
        restored.trained_before = content["trained_before"]
    if stored["data"] != [component.source.fingerprint for component in restored.components]:
        state = replace(state, since_repair=RowStats())
    return Resumed(restored, state if rereading else replace(state, readers=READERS))


def _change_mixture(
    carried: CarriedOver, state: DataState, grid: Grid, survey_of: Callable[[LazyDataset], Survey], changes: list[str]
) -> Resumed:
    """Returns the dataset whose new stage begins at the state's step, and the state with which that stage begins."""
    stage, planned, what = carried.stage, state.planner_state, "; ".join(changes)
    if planned.windows and len(planned.windows) != grid.rank_slice.ranks:
        raise LostRows(f"{what}, and without a process group the state does not know the packs of the other ranks")
    standing = grid.standing(carried.sampler, grid.reach(stage, state.step, state.steps_per_epoch, planned))
    dataset = carried.continued(standing)
    if grid.epochs == math.inf and len(dataset) < stage.length:
        advice = "Or pass `epochs` to the DataLoader, so that its last epoch can end with the last unseen row."
        raise LostRows(f"{what}, which makes the epochs shorter", advice)
    if grid.known_epochs and grid.rows_left(dataset.sampler.stage) <= 0:
        raise LostRows(f"{what}, which leaves no rows to train on", "Or raise the number of epochs.")
    dataset, planner_state = grid.beginning_at(state.step, dataset, survey_of)
    packs = planner_state.packs_per_epoch * grid.rank_slice.ranks
    steps = grid.steps_of_run(dataset, grid.steps_in(packs or len(dataset))) if grid.known_epochs else 0
    announce_changes(changes, state.step * grid.span, steps * grid.span)
    planner_state = planner_state._replace(groups_keep_media=planned.groups_keep_media)
    return Resumed(dataset, replace(state, since_repair=RowStats(), planner_state=planner_state, steps_per_epoch=0))


def keep_validation_split(content: Mapping[str, Any] | None, dataset: LazyDataset, origin: str) -> Resumed:
    """Returns a dataset with the same validation split as a checkpoint's run, for a run that starts a new order.

    Args:
        content: The stored data state, or None if the checkpoint was made without the plugin.
        dataset: The training dataset, as the config and the files define it now.
        origin: Names the checkpoint in messages.

    Raises:
        StreamError: If the held-out rows of the checkpoint's run are unknown, or cannot be found again.
    """
    if content is None:
        if dataset.holdout:
            raise made_without_plugin(origin)
        return Resumed(dataset, DataState())
    with _reading(content, origin):
        stored = _stored_subsets(content)
        if not dataset.holdout and not _holds_out(stored):
            return Resumed(dataset, DataState())
        content = _migrated(content, dataset)
        rereading = migrations.find_rereading(content, dataset) if content["readers"] < READERS else None
        if rereading and not rereading.old_sources:
            if stored != [component.subset for component in dataset.components]:
                raise LostRows("the validation split has changed")
            return Resumed(dataset, DataState())
        carried = CarriedOver(*migrations.as_read_before(content, dataset, rereading))
    carried.mention_repairs()
    return Resumed(carried.restarted(), DataState(readers=content["readers"] if rereading else READERS))


def cannot_resume(origin: str, change: str, advice: str = "") -> StreamError:
    """Returns the error for a checkpoint whose run had different rows or a different order.

    Args:
        origin: Names the checkpoint.
        change: A clause that says what has changed.
        advice: Any further sentences for the end of the message.
    """
    return StreamError(
        f"{origin} cannot be resumed at the next unseen row: {change}. Undo that change. {advice}".strip()
    )


def damaged_state_error(origin: str, error: Exception) -> StreamError:
    """Returns the error for a state that cannot be parsed."""
    return StreamError(f"{origin} cannot be resumed: its data state is damaged ({error!r}). Use an earlier checkpoint.")


def made_without_plugin(origin: str) -> StreamError:
    """Returns the error for resuming a stock checkpoint when the old run or the new run holds out validation rows."""
    return StreamError(
        f"{origin} was made without vlm-stream, and vlm-stream would choose a different validation split. "
        "Some rows would be used for both training and validation. Finish that run without vlm-stream."
    )


@contextmanager
def _reading(content: Mapping[str, Any], origin: str) -> Iterator[None]:
    """Rejects a newer format, and converts errors from reading the state into StreamError."""
    try:
        if content["format"] > FORMAT:
            raise StreamError(f"{origin} was saved by a newer vlm-data-plugin. Upgrade the plugin.")
        yield
    except LostRows as change:
        raise cannot_resume(origin, *change.args) from None
    except (ValueError, LookupError, TypeError) as error:
        raise damaged_state_error(origin, error) from None


def _migrated(content: Mapping[str, Any], dataset: LazyDataset) -> Mapping[str, Any]:
    return content if content["format"] == FORMAT else migrations.upgrade(content, dataset.components)


def _parse(content: Mapping[str, Any]) -> DataState:
    step = content["step"]
    if not isinstance(step, int) or step < 0:
        raise ValueError(f"the step is {step!r}")
    return DataState(
        step=step,
        stats=RowStats.from_json(content["tally"]),
        since_repair=RowStats.from_json(content["tally_since_repair"]),
        planner_state=PlannerState.from_json(content),
        steps_per_epoch=content["steps_per_epoch"],
        readers=content["readers"],
        resampled=content.get("resampled", 0),
    )


def _stored_subsets(content: Mapping[str, Any]) -> list[Subset]:
    return [Subset(*fields) for fields in content["order"]["selection"]]


def _holds_out(subsets: Sequence[Subset]) -> bool:
    return any(len(subset.held_out) for subset in subsets)
