"""Lets a run resume on datasets that have been repaired, or added to, since its checkpoint.

The order depends on how many rows each dataset has, and not on what they hold. So a changed row keeps its place, and
rows that were added are left out: the run goes on with the rows that it began with.
"""

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from vlm_data_plugin.loader.landmarks import Landmarks, landmarks_of, moved_row, starts_of
from vlm_data_plugin.log import announce, counted
from vlm_data_plugin.protocols import Source
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.sources.files import Files

FileRows = Sequence[Sequence[str | int]]  # the name and the rows of each file of a source

_KEEP_PLACES = "A row can be repaired or replaced, and new ones appended, but each must keep its place"


class LostRows(Exception):
    """The rows that the run began with cannot be found again. The message says what has changed."""


def describe_files(components: Sequence[MixtureComponent]) -> dict[str, Any]:
    """The keys of a data state that let a later run find its rows again. It reads a few records of each file."""
    return {
        "files": [_file_rows_of(component.source) for component in components],
        "landmarks": [landmarks_of(component.source) for component in components],
    }


def sources_as_they_began(components: Sequence[MixtureComponent], state: Mapping[str, Any]) -> list[Source]:
    """One for each component, by what a data state has stored. Raises LostRows."""
    order, files = state["order"], state.get("files")
    before, now = order["data"], [component.source.fingerprint for component in components]
    if len(before) != len(now) or any(new != old and new in before for new, old in zip(now, before, strict=True)):
        raise LostRows("the list of datasets has changed")
    sources = []
    for number, component in enumerate(components):
        then = files[number] if files else None
        if then is None and now[number] == before[number]:
            sources.append(component.source)
            continue
        if files is None:
            then = _presumed_file_rows(component, population=order["selection"][number][0])
        has_changed = now[number] != before[number]
        landmarks = state["landmarks"][number] if has_changed and "landmarks" in state else []
        sources.append(_source_as_it_began(component, then, landmarks, has_changed))
    return sources


def mention_changes(components: Sequence[MixtureComponent], sources: Sequence[Source], before: Sequence[str]) -> None:
    """One line for each dataset whose fingerprint is not as `before`, or that has more rows than its source."""
    for component, source, fingerprint in zip(components, sources, before, strict=True):
        added = len(component.source) - len(source)
        if added:
            announce(
                f"{component.name} has gained {counted(added, 'row')}, which this run leaves out. It goes on at the "
                f"next unseen row of the {len(source):,} that it began with.",
                logging.WARNING,
            )
        elif source.fingerprint != fingerprint:
            announce(
                f"{component.name} has changed since the checkpoint, and has as many rows. "
                "Training goes on at the next unseen row.",
                logging.WARNING,
            )


def _source_as_it_began(
    component: MixtureComponent, then: FileRows | None, landmarks: Sequence[Landmarks], has_changed: bool
) -> Source:
    """Its source, without any rows that are not among `then`."""
    source = component.source
    if then is not None and not isinstance(source, Files) and _file_rows_of(source) == then:
        return source
    if then is None or not isinstance(source, Files):
        raise LostRows(f"the content of {component.name} has changed")

    now, starts = source.file_rows, starts_of(source)
    places = _places_of(then, now) if has_changed else range(len(now))
    counts = [0] * len(now)
    for (old_name, old_rows), place, marks in itertools.zip_longest(then, places, landmarks):
        count, (name, rows) = int(old_rows), now[place]
        if rows < count:
            raise LostRows(f"{old_name} had {count:,} rows and now has {rows:,}. {_KEEP_PLACES}")
        moved = moved_row(source, range(starts[place], starts[place + 1]), marks or (), added=rows - count)
        if moved:
            raise LostRows(f"what was row {moved[0]:,} of {name} is now row {moved[1]:,}. {_KEEP_PLACES}")
        counts[place] = count
    return source.first_rows(counts)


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


def _file_rows_of(source: Source) -> FileRows | None:
    """None for a host's table, whose rows may shift when one of them is repaired."""
    file_rows = getattr(source, "file_rows", None)
    return None if file_rows is None else [list(file) for file in file_rows]


def _presumed_file_rows(component: MixtureComponent, population: int) -> FileRows | None:
    """For a state that has only the `population` of the component's subset, as those of version 0.1.0 do."""
    if not isinstance(component.source, Files):
        return None
    now = _file_rows_of(component.source)
    if population == component.subset.population:
        return now
    return [[now[0][0], population]] if now and len(now) == 1 else None
