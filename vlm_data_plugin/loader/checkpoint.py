"""Saves and restores the data state, which is what a checkpoint records about the data.

Resuming has three stages: migrate the state if it is old, parse it, and reconcile it with the current datasets. The
result is a dataset and a state. The dataset that the caller passed is never modified. docs/order.md describes the
format.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field, replace
from typing import Any, NamedTuple

import xxhash

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.loader import migrations
from vlm_data_plugin.loader.record_sample import hash_held_out
from vlm_data_plugin.loader.repairs import LostRows, mention_changes, sources_as_they_began
from vlm_data_plugin.plan.choice import Order, describe_change
from vlm_data_plugin.plan.planner import PlannerState
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.stats import RowStats
from vlm_data_plugin.sampling.subset import Subset

FORMAT = 3
READERS = 3  # increase this version whenever a release reads the same dataset differently

_FOLLOWS_THE_ROWS = ("selection", "mixing")  # the keys of the order that change with the number of rows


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
    """

    step: int = 0
    stats: RowStats = field(default_factory=RowStats)
    since_repair: RowStats = field(default_factory=RowStats)
    planner_state: PlannerState = field(default_factory=PlannerState)
    steps_per_epoch: int = 0
    readers: int = READERS


class Resumed(NamedTuple):
    """The dataset with the rows that a run began with, and the state from which that run continues."""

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
    order_of: Callable[[LazyDataset], Order],
    origin: str,
    evaluated: Sequence[MixtureComponent] = (),
) -> Resumed:
    """Returns the dataset and the state that a run needs to continue at the next unseen row.

    Args:
        content: The stored data state.
        dataset: The training dataset, as the config and the files give it now.
        order_of: Returns the order that this run would have with a given dataset.
        origin: Names the checkpoint in messages.
        evaluated: The components that the run evaluates on.

    Raises:
        StreamError: Unless this run has the stored order. Data that an old release misread may get a new order.
    """
    with _reading(content, origin):
        content = _migrated(content, dataset)
        state = _parse(content)
        restored, rereading = _reconcile(content, dataset)
        if content.get("trained_before"):
            restored = copy.copy(restored)
            restored.trained_before = content["trained_before"]
        order, stored = order_of(restored), content["order"]
        changed = [key for key in order if key != "data" and stored[key] != order[key]]
        may_change = _FOLLOWS_THE_ROWS if rereading and not rereading.old_sources else ()
        for key in changed:
            if key not in may_change:
                raise LostRows(describe_change(key, stored[key], order[key]))

    keeps_old_rows = bool(rereading and rereading.old_sources)
    if state.readers < READERS:
        named = dataset.components if keeps_old_rows else [*(rereading.changed if rereading else ()), *evaluated]
        migrations.announce_rereading(origin, named, state.readers, keeps_old_rows, keeps_order=not changed)
    if not rereading:
        mention_changes(dataset.components, [component.source for component in restored.components], stored["data"])
    if changed:
        return Resumed(restored, DataState(state.step, state.stats))
    since_repair = state.since_repair if stored["data"] == order["data"] else RowStats()
    return Resumed(
        restored, replace(state, since_repair=since_repair, readers=state.readers if keeps_old_rows else READERS)
    )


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
        restored, rereading = _reconcile(_migrated(content, dataset), dataset)
        now = [component.subset for component in restored.components]
        # The counts are ignored, because repeating the training rows does not affect the split.
        if [replace(subset, count=0) for subset in now] != [replace(subset, count=0) for subset in stored]:
            raise LostRows(describe_change("selection", content["order"]["selection"], list(map(astuple, now))))
    if rereading and rereading.old_sources:
        return Resumed(restored, DataState(readers=content.get("readers", 1)))
    sources = [component.source for component in restored.components]
    mention_changes(dataset.components, sources, before=[source.fingerprint for source in sources])
    return Resumed(restored, DataState())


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
    )


def _reconcile(content: Mapping[str, Any], dataset: LazyDataset) -> tuple[LazyDataset, migrations.Rereading | None]:
    """Returns the dataset as the stored run had it, and any change in how this release reads that dataset.

    Rows that were added later are left out. The stored validation split is kept, even if the seed has changed.
    """
    rereading = migrations.find_rereading(content, dataset) if content["readers"] < READERS else None
    sources = rereading.old_sources if rereading else sources_as_they_began(dataset, content)
    if sources is None:  # the run continues with the corrected data
        return dataset, rereading
    dataset = dataset.with_sources(sources, _stored_subsets(content))
    has_changed = content["order"]["data"] != [source.fingerprint for source in sources]
    if dataset.holdout and (has_changed or content.get("skips_held_out_copies")):
        # A repair may have put a copy of a held-out record among the training rows.
        dataset = dataset.with_components(
            [replace(each, held_out_by_hash=hash_held_out(each)) for each in dataset.components]
        )
    return dataset, rereading


def _stored_subsets(content: Mapping[str, Any]) -> list[Subset]:
    return [Subset(*fields) for fields in content["order"]["selection"]]


def _holds_out(subsets: Sequence[Subset]) -> bool:
    return any(len(subset.held_out) for subset in subsets)
