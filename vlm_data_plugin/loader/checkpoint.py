"""The data state: what a checkpoint records about the data. docs/order.md has the format.

The position follows from the step, so the state mostly has to prove that the order is still the same. Only packing
and `group_by_length` have a position of their own.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field, replace
from typing import Any

import xxhash

from vlm_data_plugin.balancing.planner import SortedWindow
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.loader.record_sample import hash_held_out
from vlm_data_plugin.loader.repairs import LostRows, mention_changes, sources_as_they_began
from vlm_data_plugin.log import announce
from vlm_data_plugin.packing.packer import Window
from vlm_data_plugin.packing.schedule import Pace
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.stats import RowStats
from vlm_data_plugin.sampling.subset import Subset

FORMAT = 3
READERS = 2  # goes up when a dataset comes to be read otherwise; version 0.1.0 stored none

Order = dict[str, Any]  # all that the rows of each step depend on

_BEFORE_THEY_WERE_STORED = {"group_by_length": False}
_FOLLOWS_THE_ROWS = ("selection", "mixing")
_NEW_ORDER = " The order is new, so in this epoch some rows may come twice and others not at all."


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
    readers: int = READERS  # lower in a run that goes on with the rows that an older version read
    has_lost_position: bool = False  # whether the run once resumed inside an epoch whose packs were not known
    groups_keep_media: bool | None = None  # whether `group_by_length` moves a row only among rows with like media


def cannot_resume(origin: str, change: str, advice: str = "") -> StreamError:
    """Returns the error for a state whose run had other rows. `origin` names the checkpoint."""
    return StreamError(
        f"{origin} cannot be resumed at the next unseen row: {change}. Undo that change. {advice}".strip()
    )


def is_damaged(origin: str, error: Exception) -> StreamError:
    return StreamError(f"{origin} cannot be resumed: its data state is damaged ({error!r}). Use an earlier checkpoint.")


def made_without_plugin(origin: str) -> StreamError:
    """Returns the error for a stock checkpoint where either run holds rows out."""
    return StreamError(
        f"{origin} was made without vlm-stream, which would hold out other rows for validation than that run did. "
        "Rows would be both trained on and scored. Finish that run without vlm-stream."
    )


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
    """Equal on all ranks of a run. It leaves fingerprints out, since copies of the same records can differ in those."""
    return xxhash.xxh3_64_hexdigest(repr({**order, "data": None}).encode())


def state_to_json(state: DataState, order: Order, files: Mapping[str, Any]) -> dict[str, Any]:
    """`files` is what `describe_files` gave."""
    return {
        "format": FORMAT,
        "readers": state.readers,
        "order": order,
        **files,
        "step": state.step,
        "steps_per_epoch": state.steps_per_epoch,
        "tally": state.stats.to_json(),
        "tally_since_repair": state.since_repair.to_json(),
        "packs_per_epoch": state.packs_per_epoch,
        "pace": state.pace and list(state.pace),
        "windows": [[window.next, list(window.waiting)] for window in state.windows],
        "sorted_window": state.sorted_window and state.sorted_window._asdict(),
        "has_lost_position": state.has_lost_position,
        "groups_keep_media": state.groups_keep_media,
    }


def state_from_json(
    content: Mapping[str, Any],
    describe: Callable[[], Order],
    dataset: LazyDataset,
    origin: str,
    evaluated: Sequence[MixtureComponent] = (),
) -> DataState:
    """Returns the position that `content` stores, and gives `dataset` the rows that the run began with.

    Args:
        describe: Gives the order of `dataset` as it stands.
        origin: Names the checkpoint in messages.
        evaluated: The components that the run evaluates on.

    Raises:
        StreamError: Unless this run has the stored order. Data that was read wrongly may get a new order.
    """
    with _reading(content, origin), dataset.restored_on_error():
        state, components = _parse(content), dataset.components
        corrected, readers = _restore_rows(content, dataset)
        order = describe()
        stored = {key: (_BEFORE_THEY_WERE_STORED | content["order"])[key] for key in order}
        changed = [key for key in order if key != "data" and stored[key] != order[key]]
        for key in changed:
            if not (corrected and key in _FOLLOWS_THE_ROWS):
                raise LostRows(_explain(key, stored[key], order[key]))

    state = replace(state, readers=readers)
    if readers < READERS:
        announce(
            f"{origin} comes from a version that read its data otherwise. {_list_corrections(components)} This run "
            "keeps the rows that it began with, because the corrected data would have another validation split.",
            logging.WARNING,
        )
    elif content.get("readers", 1) < READERS:
        _warn_of_corrections(origin, [*corrected, *evaluated], keeps_order=not changed)
    if not corrected and readers == READERS:
        mention_changes(components, [component.source for component in dataset.components], stored["data"])
    if stored["data"] != order["data"]:
        state = replace(state, since_repair=RowStats())
    return DataState(state.step, state.stats) if changed else state


def keep_validation_split(content: Mapping[str, Any] | None, dataset: LazyDataset, origin: str) -> DataState:
    """Has `dataset` hold out the rows that a checkpoint's run held out, for a run that does not go on in its order.

    Args:
        content: The data state, or None if the checkpoint was made without the plugin.

    Raises:
        StreamError: If those rows are not known, or cannot be found again.
    """
    if content is None:
        if dataset.holdout:
            raise made_without_plugin(origin)
        return DataState()
    with _reading(content, origin), dataset.restored_on_error():
        stored = _stored_subsets(content)
        if not dataset.holdout and not _holds_out(stored):
            return DataState()
        components = dataset.components
        _, readers = _restore_rows(content, dataset)
        now = [astuple(component.subset) for component in dataset.components]
        # How often the training rows are repeated has no bearing on the split.
        if [replace(each.subset, count=0) for each in dataset.components] != [replace(s, count=0) for s in stored]:
            raise LostRows(_explain("selection", content["order"]["selection"], now))
    if readers == READERS:
        sources = [component.source for component in dataset.components]
        mention_changes(components, sources, before=[source.fingerprint for source in sources])
    return DataState(readers=readers)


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


def _restore_rows(content: Mapping[str, Any], dataset: LazyDataset) -> tuple[list[MixtureComponent], int]:
    """Takes added rows out of `dataset`, and gives it the stored validation split, whatever the seed is now.

    Returns:
        The components that go on with corrected data, and the version of the readers that the run goes on with.
    """
    stored, components, readers = _stored_subsets(content), dataset.components, READERS
    corrected = (
        _corrected_components(content["order"]["data"], components) if content.get("readers", 1) < READERS else []
    )
    if not corrected:
        sources = sources_as_they_began(dataset, content)
    elif _holds_out(stored) and stored != [component.subset for component in components]:
        # The corrected data would be split anew, so the run keeps the rows that the older version read.
        sources = [each.correction.old_source() if each.correction else each.source for each in components]
        corrected, readers = [], 1
    else:
        return corrected, readers
    dataset.use_sources(sources, [subset.key for subset in stored] if _holds_out(stored) else None)
    has_changed = content["order"]["data"] != [source.fingerprint for source in sources]
    if dataset.holdout and (has_changed or content.get("skips_held_out_copies")):
        dataset.skip_copies(list(map(hash_held_out, dataset.components)))
    return corrected, readers


def _stored_subsets(content: Mapping[str, Any]) -> list[Subset]:
    return [Subset(*fields) for fields in content["order"]["selection"]]


def _holds_out(subsets: Sequence[Subset]) -> bool:
    return any(len(subset.held_out) for subset in subsets)


def _parse(content: Mapping[str, Any]) -> DataState:
    step = content["step"]
    if not isinstance(step, int) or step < 0:
        raise ValueError(f"the step is {step!r}")
    pace = content["pace"] if content["format"] > 1 else None
    return DataState(
        step=step,
        stats=RowStats.from_json(content["tally"]),
        since_repair=RowStats.from_json(content.get("tally_since_repair", content["tally"])),
        steps_per_epoch=content["steps_per_epoch"],
        packs_per_epoch=content["packs_per_epoch"],
        pace=None if pace is None else Pace(*map(float, pace)),
        windows=[Window(first, tuple(waiting)) for first, waiting in content["windows"]],
        sorted_window=SortedWindow(**content["sorted_window"]) if content.get("sorted_window") else None,
        has_lost_position=content.get("has_lost_position", False),
        groups_keep_media=content.get("groups_keep_media", False),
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


def _warn_of_corrections(origin: str, components: Sequence[MixtureComponent], keeps_order: bool) -> None:
    changes = _list_corrections(components)
    if changes:
        consequence = "" if keeps_order else _NEW_ORDER
        announce(
            f"{origin} comes from a version that read its data otherwise. {changes} "
            f"Training goes on from the same step, on the corrected data.{consequence}",
            logging.WARNING,
        )


def _list_corrections(components: Sequence[MixtureComponent]) -> str:
    return " ".join(dict.fromkeys(f"{each.name}: {each.correction.change}." for each in components if each.correction))


def _describe(selection: Sequence[Sequence[Any]]) -> str:
    subsets = [Subset(*fields) for fields in selection]
    held_out = sum(len(subset.held_out) for subset in subsets)
    return f"{sum(map(len, subsets)):,} training and {held_out:,} held-out rows"


def _explain(key: str, before: Any, now: Any) -> str:
    if key == "selection":
        return f"the sampling or the validation split has changed, from {_describe(before)} to {_describe(now)}"
    if key == "mixing":
        return "the mixing of the datasets has changed"
    if key == "group_by_length":
        return f"group_by_length has been turned {'on' if now else 'off'}"
    if key == "packing_ranks":
        return f"a packed run needs the same number of data-parallel ranks, which was {before} and is now {now}"
    name = "the global batch (batch size x accumulation x ranks)" if key == "global_batch" else key.replace("_", " ")
    return f"{name} was {before} and is now {now}"
