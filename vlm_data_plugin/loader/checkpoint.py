"""The data state: what a checkpoint records about the data. docs/order.md has the format.

The position follows from the step, so the state mostly has to prove that the order is still the same. Only packing
and `group_by_length` have a position of their own.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any, NamedTuple

import xxhash

from vlm_data_plugin.balancing.planner import SortedWindow
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.loader.repairs import LostRows, mention_changes, sources_as_they_began
from vlm_data_plugin.log import announce, counted
from vlm_data_plugin.packing.packer import Window
from vlm_data_plugin.packing.schedule import Pace
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.stats import RowStats

FORMAT = 1
PACKED_FORMAT = 2  # adds the pace, without which an older version would make other packs
READERS = 2  # goes up when a dataset comes to be read otherwise; version 0.1.0 stored none

Order = dict[str, Any]  # all that the rows of each step depend on

_BEFORE_THEY_WERE_STORED = {"group_by_length": False}
_FOLLOWS_THE_ROWS = ("selection", "mixing")
_NEW_ORDER = (
    " The order is new, so in this epoch some rows may come twice and others not at all, "
    "and rows that are now kept for validation may have trained."
)


@dataclass(frozen=True)
class DataState:
    """Where a run stands. The defaults are those of one that has not begun, or whose order is not known."""

    step: int = 0  # the steps that are done
    stats: RowStats = field(default_factory=RowStats)  # of training, on all ranks
    since_repair: RowStats = field(default_factory=RowStats)  # those that count towards `max_bad_fraction`
    steps_per_epoch: int = 0
    packs_per_epoch: int = 0
    pace: Pace | None = None  # None keeps every pack full, as format 1 did
    windows: Sequence[Window] = ()  # of each data-parallel rank
    sorted_window: SortedWindow | None = None  # a repair changes lengths, and so would sort its rows otherwise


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


def describe_order(dataset: LazyDataset, global_batch: int, ranks: int, groups_by_length: bool) -> Order:
    sampler, pack_length = dataset.sampler, dataset.encoder.pack_length
    return {
        "seed": int(sampler.seed),
        "shuffle": sampler.shuffle,
        "global_batch": global_batch,
        "data": [component.source.fingerprint for component in dataset.components],
        "selection": [list(astuple(component.subset)) for component in dataset.components],
        "mixing": [list(phase) for phase in sampler.phases],
        "pack_length": pack_length,
        "packing_ranks": ranks if pack_length else None,
        "group_by_length": groups_by_length,
    }


def digest_of(order: Order) -> str:
    """Equal on all ranks of a run. It leaves fingerprints out, since some hold paths that differ between nodes."""
    return xxhash.xxh3_64_hexdigest(repr({**order, "data": None}).encode())


def state_to_json(state: DataState, order: Order, files: Mapping[str, Any]) -> dict[str, Any]:
    """`files` is what `describe_files` gave."""
    return {
        "format": PACKED_FORMAT if state.packs_per_epoch else FORMAT,
        "readers": READERS,
        "order": order,
        **files,
        "step": state.step,
        "steps_per_epoch": state.steps_per_epoch,
        "tally": state.stats.to_json(),
        "tally_since_repair": state.since_repair.to_json(),
        "packs_per_epoch": state.packs_per_epoch,
        **({"pace": list(state.pace) if state.pace else None} if state.packs_per_epoch else {}),
        "windows": [[window.next, list(window.waiting)] for window in state.windows],
        "sorted_window": state.sorted_window and state.sorted_window._asdict(),
    }


def state_from_json(
    content: Mapping[str, Any],
    describe: Callable[[], Order],
    dataset: LazyDataset,
    origin: Origin,
    evaluated: Sequence[MixtureComponent] = (),
) -> DataState:
    """Raises unless this run has the stored order, which `describe` gives for the dataset as it stands.

    Rows that have been added are taken out of `dataset` again. Data that was read wrongly then gets a new order.
    """
    order, components = describe(), dataset.components
    try:
        if content["format"] > PACKED_FORMAT:
            raise StreamError(f"{origin.name} was saved by a newer vlm-data-plugin. Upgrade it. {origin.way_on}")
        stored = {key: (_BEFORE_THEY_WERE_STORED | content["order"])[key] for key in order}
        state = _parse(content)
        has_older_readers = content.get("readers", 1) < READERS
        corrected = _corrected_components(stored["data"], components) if has_older_readers else []
        sources = [] if corrected else sources_as_they_began(components, content)
    except LostRows as change:
        raise origin.cannot_resume(str(change)) from None
    except (ValueError, LookupError, TypeError) as error:
        raise origin.is_damaged(error) from None

    has_grown = any(len(source) < len(each.source) for source, each in zip(sources, components, strict=False))
    if has_grown:
        dataset.use_sources(sources)
        order = describe()
    changed = [key for key in order if key != "data" and stored[key] != order[key]]
    for key in changed:
        if not (corrected and key in _FOLLOWS_THE_ROWS):
            if has_grown:
                dataset.use_sources([component.source for component in components])
            raise origin.cannot_resume(_explain(key, stored[key], order[key]))

    if has_older_readers:
        _warn_of_corrections(origin, [*corrected, *evaluated], keeps_order=not changed)
    if not corrected:
        mention_changes(components, sources, stored["data"])
    if stored["data"] != order["data"]:
        state = replace(state, since_repair=RowStats())
    if state.packs_per_epoch and state.stats.bad > state.since_repair.bad and not changed:
        announce(
            f"An epoch stays {counted(state.steps_per_epoch, 'step')}, as estimated when bad rows took no room in the "
            "packs. If many are repaired, the run ends before it has reached every row. More epochs make up for that.",
            logging.WARNING,
        )
    return DataState(state.step, state.stats) if changed else state


def _parse(content: Mapping[str, Any]) -> DataState:
    step = content["step"]
    if not isinstance(step, int) or step < 0:
        raise ValueError(f"the step is {step!r}")
    pace = content["pace"] if content["format"] >= PACKED_FORMAT else None
    return DataState(
        step=step,
        stats=RowStats.from_json(content["tally"]),
        since_repair=RowStats.from_json(content.get("tally_since_repair", content["tally"])),
        steps_per_epoch=content["steps_per_epoch"],
        packs_per_epoch=content["packs_per_epoch"],
        pace=None if pace is None else Pace(*map(float, pace)),
        windows=[Window(first, tuple(waiting)) for first, waiting in content["windows"]],
        sorted_window=SortedWindow(**content["sorted_window"]) if content.get("sorted_window") else None,
    )


def _corrected_components(stored: Sequence[str], components: Sequence[MixtureComponent]) -> list[MixtureComponent]:
    """Those with another fingerprint than was stored. Empty unless their corrections account for every one."""
    if len(stored) != len(components):
        return []
    corrected = []
    for component, fingerprint in zip(components, stored, strict=True):
        if component.source.fingerprint == fingerprint:
            continue
        if not component.correction or component.correction.old_source().fingerprint != fingerprint:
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


def _explain(key: str, before: Any, now: Any) -> str:
    if key == "selection":
        return "the sampling or the validation split has changed"
    if key == "mixing":
        return "the mixing of the datasets has changed"
    if key == "group_by_length":
        return f"group_by_length has been turned {'on' if now else 'off'}"
    if key == "packing_ranks":
        return f"a packed run needs the same number of data-parallel ranks, which was {before} and is now {now}"
    name = "the global batch (batch size x accumulation x ranks)" if key == "global_batch" else key.replace("_", " ")
    return f"{name} was {before} and is now {now}"
