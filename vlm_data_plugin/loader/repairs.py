"""Lets a run resume on datasets that have been repaired, or added to, since its checkpoint.

The order depends on how many rows each dataset has, and not on what they hold. So a changed row keeps its place, and
rows that were added are left out: the run goes on with the rows that it began with.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from vlm_data_plugin.log import announce, counted
from vlm_data_plugin.protocols import Source
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.sources.files import Files

FileRows = Sequence[Sequence[str | int]]  # the name and the rows of each file of a source


class LostRows(Exception):
    """The rows that the run began with cannot be found again. The message says what has changed."""


def file_rows_of(source: Source) -> FileRows | None:
    """None for a host's table, whose rows may shift when one of them is repaired."""
    file_rows = getattr(source, "file_rows", None)
    return None if file_rows is None else [list(file) for file in file_rows]


def sources_as_they_began(
    components: Sequence[MixtureComponent], order: Mapping[str, Any], files: Sequence[FileRows | None] | None
) -> list[Source]:
    """One for each component. `order` and `files` are what a data state has stored. Raises LostRows."""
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
        sources.append(_source_as_it_began(component, then))
    return sources


def mention_changes(components: Sequence[MixtureComponent], sources: Sequence[Source], before: Sequence[str]) -> None:
    """One line for each dataset whose fingerprint is not as `before`, or that has more rows than its source."""
    for component, source, fingerprint in zip(components, sources, before, strict=True):
        added = len(component.source) - len(source)
        if added:
            announce(
                f"{component.name} has gained {counted(added, 'row')}, which this run leaves out. It goes on at the "
                f"next unseen row of the {len(source):,} that it began with, which must still come first in each file.",
                logging.WARNING,
            )
        elif source.fingerprint != fingerprint:
            announce(
                f"{component.name} has changed since the checkpoint, and has as many rows. "
                "Training goes on at the next unseen row.",
                logging.WARNING,
            )


def _source_as_it_began(component: MixtureComponent, then: FileRows | None) -> Source:
    """Its source, without any rows that are not among `then`."""
    source, now = component.source, file_rows_of(component.source)
    if then is not None and now == then:
        return source
    if then is None or now is None or not isinstance(source, Files):
        raise LostRows(f"the content of {component.name} has changed")

    if len(now) == len(then):  # by their order, since a file may have been renamed
        counts = [int(rows) for _, rows in then]
    else:
        rows_by_name = {name: int(rows) for name, rows in then}
        counts = [rows_by_name.get(name, 0) for name, _ in now]
        if sum(counts) != sum(rows_by_name.values()):
            raise LostRows(f"a file of {component.name} is gone")
    for (name, rows), count in zip(now, counts, strict=True):
        if int(rows) < count:
            raise LostRows(
                f"{name} of {component.name} had {count:,} rows and now has {int(rows):,}. "
                "A bad row can be repaired or replaced, but must keep its place"
            )
    return source.first_rows(counts)


def _presumed_file_rows(component: MixtureComponent, population: int) -> FileRows | None:
    """For a state that has only the `population` of the component's subset, as those of version 0.1.0 do."""
    if not isinstance(component.source, Files):
        return None
    now = file_rows_of(component.source)
    if population == component.subset.population:
        return now
    return [[now[0][0], population]] if now and len(now) == 1 else None
