"""Lets a run resume on datasets that have been repaired or extended since its checkpoint.

The order depends on the number of rows in each dataset, and not on their content. So an edited row keeps its position,
and added rows are left out: the run continues with the rows that it began with.
"""

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from vlm_data_plugin.loader.record_sample import RecordSample
from vlm_data_plugin.log import announce, counted
from vlm_data_plugin.protocols import Source
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.sampling.subset import Subset
from vlm_data_plugin.sources.files import Files

FileRows = Sequence[Sequence[str | int]]  # the name and the row count of each file of a source

_KEEP_POSITIONS = "A row can be repaired, and new rows appended, but every row must keep its position."
_HOW_TO_VOUCH = "If {}, set the option trust_row_order to true."


class LostRows(Exception):
    """The rows that the run began with cannot be found again.

    The first argument is a clause that says what has changed. An optional second argument is advice for the user.
    """


def describe_files(components: Sequence[MixtureComponent]) -> dict[str, Any]:
    """Returns the keys of a data state that let a later run find the same rows. It reads a sample of the records."""
    return {
        "files": [_file_rows_of(component.source) for component in components],
        "record_hashes": [RecordSample.of(component)._asdict() for component in components],
        "skips_held_out_copies": any(component.held_out_by_hash for component in components),
    }


def sources_as_they_began(dataset: LazyDataset, state: Mapping[str, Any]) -> list[Source]:
    """Returns the source of each component, without the rows that were added after the data state was saved.

    Raises:
        LostRows: If the original rows are not known to be at their old positions.
    """
    before, now = state["order"]["data"], [component.source.fingerprint for component in dataset.components]
    if len(before) != len(now):
        raise LostRows(f"the list of datasets has changed, from {len(before)} datasets to {len(now)}")
    if any(new != old and new in before for new, old in zip(now, before, strict=True)):
        raise LostRows("the list of datasets has changed its order")
    sources = []
    for number, (component, config) in enumerate(zip(dataset.components, dataset.configs, strict=True)):
        source, has_changed = component.source, now[number] != before[number]
        kept = _kept_rows(component, state["files"][number], has_changed)
        hashes = state["record_hashes"][number]
        sample = hashes and RecordSample(**hashes)
        if not config.trust_row_order:
            if sample is None and has_changed:
                raise LostRows(
                    f"{component.name} has changed, and the version that saved the checkpoint kept no hashes of its "
                    "records",
                    _HOW_TO_VOUCH.format("every row has kept its position"),
                )
            # Compare the records even if the fingerprint is unchanged, because the fingerprint of a parquet or tar file
            # covers only its metadata.
            change = sample and sample.find_change(source, kept)
            if change:
                advice = _HOW_TO_VOUCH.format(change.harmless_if) if change.harmless_if else _KEEP_POSITIONS
                raise LostRows(f"in {component.name}, {change.evidence}", advice)
        if isinstance(source, Files) and sum(map(len, kept)) < len(source):
            source = source.first_rows(list(map(len, kept)))
        sources.append(source)
    return sources


def history_of(state: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Returns the order and record hashes of the run that saved `state`, and of each run that it started from."""
    own = {key: state[key] for key in ("order", "record_hashes") if key in state}
    return [*state.get("trained_before", ()), own]


def find_trained_validation(dataset: LazyDataset, state: Mapping[str, Any]) -> str | None:
    """Returns the name of a dataset whose held-out rows an earlier run may have trained on, or None.

    `state` describes the earlier run, and is one item of the result of `history_of`.
    """
    order = state["order"]
    for component, number in itertools.product(dataset.components, range(len(order["data"]))):
        source, now, before = component.source, component.subset, Subset(*order["selection"][number])
        if not now.held_out:
            continue
        sample = RecordSample(**state["record_hashes"][number]) if "record_hashes" in state else None
        if source.fingerprint != order["data"][number] and not (sample and sample.overlaps(source, before.population)):
            continue
        is_same_arrangement = (now.population, now.key, now.block) == (before.population, before.key, before.block)
        if not is_same_arrangement or now.stop < before.start + before.distinct:
            return component.name
        if sample and sample.find_change(source, [range(now.population)]):
            return component.name
    return None


def mention_changes(components: Sequence[MixtureComponent], sources: Sequence[Source], before: Sequence[str]) -> None:
    """Logs a warning for each dataset that has gained rows or has changed since the checkpoint.

    Args:
        components: The datasets as they are now.
        sources: The source that the run uses for each component, without any added rows.
        before: The fingerprint of each component in the checkpoint.
    """
    for component, source, fingerprint in zip(components, sources, before, strict=True):
        added = len(component.source) - len(source)
        if added:
            announce(
                f"{component.name} has gained {counted(added, 'row')}, which this run leaves out. The run continues "
                f"with the {len(source):,} rows that it began with.",
                logging.WARNING,
            )
        elif source.fingerprint != fingerprint:
            announce(
                f"{component.name} has changed since the checkpoint, but has the same number of rows. "
                "Training continues at the next unseen row.",
                logging.WARNING,
            )


def _kept_rows(component: MixtureComponent, then: FileRows | None, has_changed: bool) -> list[range]:
    """Returns the rows that the source already had at the checkpoint, as one range for each current file.

    `then` lists the files at the checkpoint, or is None if they are unknown. Raises LostRows if rows are missing.
    """
    source = component.source
    if not isinstance(source, Files) and _file_rows_of(source) == then:
        return [range(len(source))]
    if then is None or not isinstance(source, Files):
        if has_changed:
            advice = "The rows of this dataset can be repaired, but none can be added or removed."
            raise LostRows(f"the content of {component.name} has changed", advice)
        return [range(len(source))]

    now = source.file_rows
    counts = [0] * len(now)
    for (name, count), place in zip(then, _places_of(then, now) if has_changed else range(len(now)), strict=True):
        counts[place], rows = int(count), now[place][1]
        if rows < counts[place]:
            raise LostRows(f"{name} had {count:,} rows and now has {rows:,}", _KEEP_POSITIONS)
    starts = itertools.accumulate((rows for _, rows in now), initial=0)
    return [range(start, start + count) for start, count in zip(starts, counts, strict=False)]


def _places_of(then: FileRows, now: Sequence[tuple[str, int]]) -> Sequence[int]:
    """Returns the index in `now` of each file in `then`. Raises LostRows if a file cannot be found."""
    place_of = {name: place for place, (name, _) in enumerate(now)}
    gone = [name for name, _ in then if name not in place_of]
    if not gone:
        return [place_of[str(name)] for name, _ in then]
    keep_their_order = all(place_of.get(str(name), place) == place for place, (name, _) in enumerate(then))
    if len(now) == len(then) and keep_their_order:  # the missing files have only been renamed
        return range(len(now))
    raise LostRows(f"the file {gone[0]} is gone (a file may be renamed only if the files keep their order)")


def _file_rows_of(source: Source) -> FileRows:
    """Returns the name and the row count of each file. A host's table counts as one file with an empty name."""
    return [list(file) for file in getattr(source, "file_rows", [("", len(source))])]
