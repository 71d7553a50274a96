"""Lets a run resume on datasets that have been repaired, or added to, since its checkpoint.

The order depends on how many rows each dataset has, and not on what they hold. So a changed row keeps its position, and
rows that were added are left out: the run goes on with the rows that it began with.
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

FileRows = Sequence[Sequence[str | int]]  # the name and the rows of each file of a source

_KEEP_POSITIONS = "A row can be repaired, and new rows appended, but every row must keep its position."
_HOW_TO_VOUCH = "If {}, set the option trust_row_order to true."


class LostRows(Exception):
    """The rows that the run began with cannot be found again. Its arguments are the change and any advice."""


def describe_files(components: Sequence[MixtureComponent]) -> dict[str, Any]:
    """The keys of a data state that let a later run find its rows again. It reads a sample of the records."""
    return {
        "files": [_file_rows_of(component.source) for component in components],
        "record_hashes": [RecordSample.of(component)._asdict() for component in components],
        "skips_held_out_copies": any(component.held_out_by_hash for component in components),
    }


def sources_as_they_began(dataset: LazyDataset, state: Mapping[str, Any]) -> list[Source]:
    """Returns the source of each component, without the rows that were added since the data state was saved.

    Raises:
        LostRows: If the other rows are not known to be at their old positions.
    """
    before, now = state["order"]["data"], [component.source.fingerprint for component in dataset.components]
    if len(before) != len(now) or any(new != old and new in before for new, old in zip(now, before, strict=True)):
        raise LostRows(f"the list of datasets has changed, in its order or its length, which was {len(before)}")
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
            # Even with an equal fingerprint, since that covers only the metadata of a parquet or tar file.
            change = sample and sample.find_change(source, kept)
            if change:
                advice = _HOW_TO_VOUCH.format(change.harmless_if) if change.harmless_if else _KEEP_POSITIONS
                raise LostRows(f"in {component.name}, {change.evidence}", advice)
        if isinstance(source, Files) and sum(map(len, kept)) < len(source):
            source = source.first_rows(list(map(len, kept)))
        sources.append(source)
    return sources


def history_of(state: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Returns what identifies the data of the run that saved `state`, and of the runs that it started from."""
    own = {key: state[key] for key in ("order", "record_hashes") if key in state}
    return [*state.get("trained_before", ()), own]


def find_trained_validation(dataset: LazyDataset, state: Mapping[str, Any]) -> str | None:
    """Returns the name of a dataset whose held-out rows may have trained in a run of `history_of`."""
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
    """One line for each dataset whose fingerprint is not as `before`, or that has more rows than its source."""
    for component, source, fingerprint in zip(components, sources, before, strict=True):
        added = len(component.source) - len(source)
        if added:
            announce(
                f"{component.name} has gained {counted(added, 'row')}, which this run leaves out. It goes on with "
                f"the {len(source):,} that it began with.",
                logging.WARNING,
            )
        elif source.fingerprint != fingerprint:
            announce(
                f"{component.name} has changed since the checkpoint, and has as many rows. "
                "Training goes on at the next unseen row.",
                logging.WARNING,
            )


def _kept_rows(component: MixtureComponent, then: FileRows | None, has_changed: bool) -> list[range]:
    """Returns the rows of its source that are among `then`, as one range for each file that it has now."""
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
    """Where each of the earlier files is among those that there are now."""
    place_of = {name: place for place, (name, _) in enumerate(now)}
    gone = [name for name, _ in then if name not in place_of]
    if not gone:
        return [place_of[str(name)] for name, _ in then]
    keep_their_order = all(place_of.get(str(name), place) == place for place, (name, _) in enumerate(then))
    if len(now) == len(then) and keep_their_order:  # so some have only been renamed
        return range(len(now))
    raise LostRows(f"the file {gone[0]} is gone, or has a name that changes its place among the others")


def _file_rows_of(source: Source) -> FileRows:
    """A host's table counts as one file with no name."""
    return [list(file) for file in getattr(source, "file_rows", [("", len(source))])]
