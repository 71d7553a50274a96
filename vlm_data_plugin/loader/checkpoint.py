"""The data state: what a checkpoint records about the data. docs/order.md has the format.

The position follows from the step, so the state mostly has to prove that the order is still the same. Only packing
has a position of its own.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.log import announce
from vlm_data_plugin.packing.packer import Window
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.stats import RowStats

FORMAT = 1
READERS = 2  # goes up when a dataset comes to be read otherwise; version 0.1.0 stored none

Order = dict[str, Any]  # all that the rows of each step depend on

_FOLLOWS_THE_ROWS = ("data", "selection", "mixing")
_NEW_ORDER = (
    " The order is new, so in this epoch some rows may come twice and others not at all, "
    "and rows that are now kept for validation may have trained."
)


@dataclass(frozen=True)
class DataState:
    """Where a run stands. The defaults are those of one that has not begun, or whose order is not known."""

    step: int = 0  # the steps that are done
    stats: RowStats = field(default_factory=RowStats)  # of training, on all ranks
    steps_per_epoch: int = 0
    packs_per_epoch: int = 0
    windows: Sequence[Window] = ()  # of each data-parallel rank


class Origin(NamedTuple):
    """Where a state comes from, for the messages about it."""

    name: str
    way_on: str  # a sentence on how to train on without it

    def cannot_resume(self, change: str) -> StreamError:
        return StreamError(
            f"{self.name} cannot be resumed at the next unseen row: {change}. Undo that change. {self.way_on}"
        )

    def is_damaged(self, error: Exception) -> StreamError:
        return StreamError(f"{self.name} cannot be resumed: its data state is damaged ({error!r}). {self.way_on}")


def describe_order(dataset: LazyDataset, global_batch: int, ranks: int) -> Order:
    sampler, pack_length = dataset.sampler, dataset.encoder.pack_length
    return {
        "seed": sampler.seed,
        "shuffle": sampler.shuffle,
        "global_batch": global_batch,
        "data": [component.source.fingerprint for component in dataset.components],
        "selection": [list(astuple(component.subset)) for component in dataset.components],
        "mixing": [list(phase) for phase in sampler.phases],
        "pack_length": pack_length,
        "packing_ranks": ranks if pack_length else None,
    }


def state_to_json(state: DataState, order: Order) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "readers": READERS,
        "order": order,
        "step": state.step,
        "steps_per_epoch": state.steps_per_epoch,
        "tally": state.stats.to_json(),
        "packs_per_epoch": state.packs_per_epoch,
        "windows": [[window.next, list(window.waiting)] for window in state.windows],
    }


def state_from_json(
    content: Mapping[str, Any],
    order: Order,
    dataset: LazyDataset,
    origin: Origin,
    evaluated: Sequence[MixtureComponent] = (),
) -> DataState:
    """Raises if this run's `order` is not the stored one, unless that is because its data was read wrongly then."""
    try:
        if content["format"] > FORMAT:
            raise StreamError(f"{origin.name} was saved by a newer vlm-data-plugin. Upgrade it. {origin.way_on}")
        stored = {key: content["order"][key] for key in order}
        has_older_readers = content.get("readers", 1) < READERS
        state = DataState(
            step=content["step"],
            stats=RowStats.from_json(content["tally"]),
            steps_per_epoch=content["steps_per_epoch"],
            packs_per_epoch=content["packs_per_epoch"],
            windows=[Window(first, tuple(waiting)) for first, waiting in content["windows"]],
        )
        if not isinstance(state.step, int) or state.step < 0:
            raise ValueError(f"the step is {state.step!r}")
    except (ValueError, KeyError, TypeError) as error:
        raise origin.is_damaged(error) from None

    corrected = _corrected_components(stored["data"], dataset.components) if has_older_readers else []
    changed = [key for key in order if stored[key] != order[key]]
    for key in changed:
        if not (corrected and key in _FOLLOWS_THE_ROWS):
            raise origin.cannot_resume(_explain(key, stored[key], order[key], dataset))
    keeps_order = changed in ([], ["data"])
    if has_older_readers:
        _warn_of_corrections(origin, [*corrected, *evaluated], keeps_order)
    return state if keeps_order else DataState(state.step, state.stats)


def _corrected_components(stored: Sequence[str], components: Sequence[MixtureComponent]) -> list[MixtureComponent]:
    """Those with another fingerprint than was stored. Empty unless their corrections account for every one."""
    if len(stored) != len(components):
        return []
    corrected = []
    for component, fingerprint in zip(components, stored, strict=True):
        if component.source.fingerprint == fingerprint:
            continue
        if not component.correction or component.correction.old_fingerprint() != fingerprint:
            return []
        corrected.append(component)
    return corrected


def _warn_of_corrections(origin: Origin, components: Sequence[MixtureComponent], keeps_order: bool) -> None:
    changes = dict.fromkeys(f"{each.name}: {each.correction.change}." for each in components if each.correction)
    if changes:
        consequence = "" if keeps_order else _NEW_ORDER
        announce(
            f"{origin.name} comes from a version that read its data otherwise. {' '.join(changes)} "
            f"Training goes on from the same step, on the corrected data.{consequence}",
            logging.WARNING,
        )


def _explain(key: str, before: Any, now: Any, dataset: LazyDataset) -> str:
    if key == "data":
        names = [component.name for component in dataset.components if component.source.fingerprint not in before]
        return f"the content of {', '.join(names)} has changed" if names else "the list of datasets has changed"
    if key == "selection":
        return "the sampling or the validation split has changed"
    if key == "mixing":
        return "the mixing of the datasets has changed"
    if key == "packing_ranks":
        return f"a packed run needs the same number of data-parallel ranks, which was {before} and is now {now}"
    name = "the global batch (batch size x accumulation x ranks)" if key == "global_batch" else key.replace("_", " ")
    return f"{name} was {before} and is now {now}"
