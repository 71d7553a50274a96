"""Reads the data states of earlier releases. A run that began with this release never calls this module.

Formats 1 and 2 lack some keys. The first release also read some datasets differently: it ignored `split`, left out
files such as `_part1.jsonl`, and directly read some datasets that the hosts now load. Both earlier releases read all
the splits of a repository.
"""

import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple
from typing import Any, NamedTuple

from vlm_data_plugin.log import announce
from vlm_data_plugin.protocols import Source
from vlm_data_plugin.rows.component import MixtureComponent, hold_out
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.sampling.cursor import Cursor
from vlm_data_plugin.sampling.mixture import Stage
from vlm_data_plugin.sampling.subset import Subset
from vlm_data_plugin.sources.files import Files, Slices
from vlm_data_plugin.sources.folders import data_files, listed, plain_data_files
from vlm_data_plugin.storage.cache import Cache

_NEW_ORDER = " The order is new, so in this epoch some rows may come twice and others not at all."


def upgrade(content: Mapping[str, Any], components: Sequence[MixtureComponent]) -> dict[str, Any]:
    """Returns a state of format 1 or 2 with the keys of format 3. Unknown facts about a dataset are None."""
    defaults = {"readers": 1, "tally_since_repair": content["tally"], "sorted_window": None}
    state: dict[str, Any] = defaults | {"has_lost_position": False, "groups_keep_media": False, **content}
    selection = [list(astuple(Subset(*fields))) for fields in content["order"]["selection"]]
    state["order"] = {"group_by_length": False, **content["order"], "selection": selection}
    if content["format"] == 1:
        state["pace"] = None
    state["order"]["stage"] = _first_stage(state["order"]).to_json()
    subsets, fingerprints = [Subset(*fields) for fields in selection], content["order"]["data"]
    matched = _match(components, fingerprints)
    state["names"] = [each.name if each else f"dataset {number + 1}" for number, each in enumerate(matched)]
    state["asked"] = [[len(subset) + len(subset.held_out), len(subset.held_out)] for subset in subsets]
    state |= {"spans": [None] * len(subsets), "removed": []}
    if "files" not in content:
        state["files"] = [_infer_files(each, subset.population) for each, subset in zip(matched, subsets, strict=True)]
    # The hashes of format 2 include nulls, so they may differ for an unchanged record.
    landmarks = content.get("landmarks") or [None] * len(subsets)
    state["record_hashes"] = [
        _sample_from(hashes, files) if each and each.source.fingerprint != fingerprint else None
        for each, fingerprint, hashes, files in zip(matched, fingerprints, landmarks, state["files"], strict=True)
    ]
    return state


def _first_stage(order: Mapping[str, Any]) -> Stage:
    seed = order["seed"] if order["shuffle"] else None
    cursors = [Cursor([Subset(*fields)], seed, label) for label, fields in enumerate(order["selection"])]
    return Stage.first(cursors, list(map(tuple, order["mixing"])))


def _match(components: Sequence[MixtureComponent], fingerprints: Sequence[str]) -> list[MixtureComponent | None]:
    """Returns the component of each stored dataset, or None if that dataset has been removed.

    These states have no names and too few hashes to recognize a dataset that has changed. So the components without a
    stored fingerprint are taken, in order, to be the stored datasets that have not been found.
    """
    left = list(components)

    def take(is_wanted: Callable[[MixtureComponent], bool]) -> MixtureComponent | None:
        index = next((index for index, component in enumerate(left) if is_wanted(component)), None)
        return None if index is None else left.pop(index)

    def take_unchanged(fingerprint: str) -> MixtureComponent | None:
        return take(lambda component: component.source.fingerprint == fingerprint)

    return [each or take(lambda component: True) for each in list(map(take_unchanged, fingerprints))]


def _infer_files(component: MixtureComponent | None, rows_then: int) -> list[list[str | int]] | None:
    """Returns the name and row count that each file had when the state was saved, or None if that is unknown."""
    if not component or not isinstance(component.source, Files):
        return None
    now: list[list[str | int]] = [list(file) for file in component.source.file_rows]
    if rows_then == component.subset.population:
        return now
    return [[now[0][0], rows_then]] if len(now) == 1 else None


def _sample_from(landmarks: Sequence[Any] | None, files: Sequence[Any]) -> dict[str, Any] | None:
    """Converts the sampled record hashes of format 2 into the fields of a `RecordSample`, or returns None.

    `landmarks` holds the hashes of a few records of each JSON file. The result is None if any file has no hashes.
    """
    if not landmarks or not all(landmarks):
        return None
    starts = itertools.accumulate((rows for _, rows in files), initial=0)
    return {
        "spread": [
            [start + row, each] for start, hashes in zip(starts, landmarks, strict=False) for row, each in hashes
        ]
    }


class Rereading(NamedTuple):
    """How a run from an earlier release continues when this release reads some of its datasets differently.

    Attributes:
        changed: The components that are now read differently.
        old_sources: The source of every component as the earlier release read it, if the run must keep those rows to
            keep its validation split. With None, the run continues on the corrected data.
    """

    changed: Sequence[MixtureComponent]
    old_sources: Sequence[Source] | None


def find_rereading(content: Mapping[str, Any], dataset: LazyDataset) -> Rereading | None:
    """Returns a `Rereading` if an earlier release's way of reading explains every fingerprint that has changed.

    Returns None if no fingerprint has changed, or if any fingerprint has changed for another reason.
    """
    components, fingerprints, readers = dataset.components, content["order"]["data"], content["readers"]
    if len(fingerprints) != len(components):
        return None
    cache = Cache(dataset.config.cache_dir, dataset.config.cache_bytes)
    changed, old_sources = [], []
    for component, fingerprint in zip(components, fingerprints, strict=True):
        source = component.source
        if source.fingerprint != fingerprint:
            source = Files(_old_files(component, readers), cache) if _describe_change(component, readers) else source
            if source.fingerprint != fingerprint:
                return None
            changed.append(component)
        old_sources.append(source)
    subsets = [Subset(*fields) for fields in content["order"]["selection"]]
    would_split_anew = any(len(each.held_out) for each in subsets) and subsets != [each.subset for each in components]
    return Rereading(changed, old_sources if would_split_anew else None) if changed else None


def as_read_before(
    content: Mapping[str, Any], dataset: LazyDataset, rereading: Rereading | None
) -> tuple[Mapping[str, Any], LazyDataset]:
    """Returns the state and the dataset with the `old_sources` of `rereading`, or unchanged if there are none."""
    if not rereading or not rereading.old_sources or not dataset.holdout:
        return content, dataset
    pairs = zip(dataset.components, rereading.old_sources, strict=True)
    components = [component.on(source).with_functions(dataset.config) for component, source in pairs]
    components, held_out = hold_out(components, dataset.holdout.counts(components))
    old = dataset.with_components(components)
    old.holdout = dataset.holdout._replace(dataset=dataset.holdout.dataset.with_components(held_out))
    old.asked, unknown = content["asked"], [None] * len(components)
    return {**content, "files": unknown, "record_hashes": unknown}, old


def announce_rereading(
    origin: str, components: Sequence[MixtureComponent], readers: int, keeps_rows: bool, keeps_order: bool
) -> None:
    """Logs a warning that names the datasets that an earlier release read differently, if there are any.

    Args:
        origin: Names the checkpoint.
        components: The datasets to check.
        readers: The version of the rules for reading datasets that the checkpoint's run used.
        keeps_rows: Whether the run keeps the rows that the earlier release read.
        keeps_order: Whether the run keeps its order.
    """
    changes = dict.fromkeys(
        f"{each.name}: {_describe_change(each, readers)}." for each in components if _describe_change(each, readers)
    )
    if not changes:
        return
    outcome = f"Training continues from the same step, on the corrected data.{'' if keeps_order else _NEW_ORDER}"
    if keeps_rows:
        outcome = (
            "This run keeps the rows that it began with, because the corrected data would have a different "
            "validation split."
        )
    announce(
        f"{origin} was saved by an older plugin that read the data differently. {' '.join(changes)} {outcome}",
        logging.WARNING,
    )


def _old_files(component: MixtureComponent, readers: int) -> list[str]:
    files = list(component.listed_files)
    return (plain_data_files if readers == 1 else data_files)(files) if component.is_folder else files


def _describe_change(component: MixtureComponent, readers: int) -> str:
    """Describes how the dataset differs from what an earlier release read. Returns "" if there is no difference."""
    before, source = _old_files(component, readers), component.source
    if not before or (readers > 1 and not isinstance(source, Files)):
        return ""
    files = source.whole if isinstance(source, Slices) else source
    if not isinstance(files, Files):
        return "the trainer now loads it, so its rows get the media and the columns that the trainer gives them"
    changes = [
        f"{listed(sorted(names))} {'is' if len(names) == 1 else 'are'} {when} read"
        for names, when in (
            (set(files.addresses) - set(before), "now"),
            (set(before) - set(files.addresses), "no longer"),
        )
        if names
    ]
    if isinstance(source, Slices):
        changes.append(f"the split {source.name} is now obeyed, which leaves {len(source):,} of {len(files):,} rows")
    return ", and ".join(changes)
