"""The data state, which is what a checkpoint records about the data. docs/order.md has the format.

Resuming has three stages: parse the state, migrate it if it is old, and reconcile it with the datasets as they are now.
The result is a new dataset and a state. The dataset that was given is never changed.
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
from vlm_data_plugin.plan.planner import Position
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.stats import RowStats
from vlm_data_plugin.sampling.subset import Subset

FORMAT = 3
READERS = 3  # goes up when a dataset comes to be read otherwise

_FOLLOWS_THE_ROWS = ("selection", "mixing")


@dataclass(frozen=True)
class DataState:
    """Where a run stands. The defaults are those of a run that has not begun, or whose order is not known."""

    step: int = 0  # the steps that are done
    stats: RowStats = field(default_factory=RowStats)  # of training, on all ranks
    since_repair: RowStats = field(default_factory=RowStats)  # the counts that `max_bad_fraction` judges
    position: Position = field(default_factory=Position)
    steps_per_epoch: int = 0
    readers: int = READERS  # lower in a run that goes on with the rows that an older release read


class Resumed(NamedTuple):
    """The rows that a run began with, and where that run stands."""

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
        **state.position.to_json(),
    }


def digest_of(order: Order) -> str:
    """Returns a digest that is equal on all ranks. Fingerprints are left out, since copies of a file can differ."""
    return xxhash.xxh3_64_hexdigest(repr({**order, "data": None}).encode())


def resume(
    content: Mapping[str, Any],
    dataset: LazyDataset,
    order_of: Callable[[LazyDataset], Order],
    origin: str,
    evaluated: Sequence[MixtureComponent] = (),
) -> Resumed:
    """Returns what a run needs to go on at the next unseen row.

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
        for key in changed:
            if not (rereading and not rereading.old_sources and key in _FOLLOWS_THE_ROWS):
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
    """Returns a dataset that holds out the rows that a checkpoint's run held out, for a run with an order of its own.

    Args:
        content: The stored data state, or None if the checkpoint was made without the plugin.
        dataset: The training dataset, as the config and the files give it now.
        origin: Names the checkpoint in messages.

    Raises:
        StreamError: If those rows are not known, or cannot be found again.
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
        # How often the training rows are repeated has no bearing on the split.
        if [replace(subset, count=0) for subset in now] != [replace(subset, count=0) for subset in stored]:
            raise LostRows(describe_change("selection", content["order"]["selection"], list(map(astuple, now))))
    if rereading and rereading.old_sources:
        return Resumed(restored, DataState(readers=content.get("readers", 1)))
    sources = [component.source for component in restored.components]
    mention_changes(dataset.components, sources, before=[source.fingerprint for source in sources])
    return Resumed(restored, DataState())


def cannot_resume(origin: str, change: str, advice: str = "") -> StreamError:
    """Returns the error for a state whose run had other rows. `origin` names the checkpoint."""
    return StreamError(
        f"{origin} cannot be resumed at the next unseen row: {change}. Undo that change. {advice}".strip()
    )


def is_damaged(origin: str, error: Exception) -> StreamError:
    """Returns the error for a state that cannot be parsed."""
    return StreamError(f"{origin} cannot be resumed: its data state is damaged ({error!r}). Use an earlier checkpoint.")


def made_without_plugin(origin: str) -> StreamError:
    """Returns the error for a stock checkpoint where either run holds rows out."""
    return StreamError(
        f"{origin} was made without vlm-stream, which would hold out other rows for validation than that run did. "
        "Rows would be both trained on and scored. Finish that run without vlm-stream."
    )


@contextmanager
def _reading(content: Mapping[str, Any], origin: str) -> Iterator[None]:
    try:
        if content["format"] > FORMAT:
            raise StreamError(f"{origin} was saved by a newer vlm-data-plugin. Upgrade it.")
        yield
    except LostRows as change:
        raise cannot_resume(origin, *change.args) from None
    except (ValueError, LookupError, TypeError) as error:
        raise is_damaged(origin, error) from None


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
        position=Position.from_json(content),
        steps_per_epoch=content["steps_per_epoch"],
        readers=content["readers"],
    )


def _reconcile(content: Mapping[str, Any], dataset: LazyDataset) -> tuple[LazyDataset, migrations.Rereading | None]:
    """Returns the dataset without any added rows, and with the stored validation split whatever the seed is now."""
    rereading = migrations.find_rereading(content, dataset) if content["readers"] < READERS else None
    sources = rereading.old_sources if rereading else sources_as_they_began(dataset, content)
    if sources is None:  # the run goes on with the corrected data
        return dataset, rereading
    stored = _stored_subsets(content)
    dataset = dataset.with_sources(sources, [subset.key for subset in stored] if _holds_out(stored) else None)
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
