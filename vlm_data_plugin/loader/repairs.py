"""Finds the datasets of a checkpoint again, although they may have been repaired, extended, renamed or reordered.

The order and the validation split depend on row numbers, and not on the content of the rows. So an edited row keeps its
number, and added rows are numbered after all the older rows.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any, NamedTuple

import numpy as np

from vlm_data_plugin.config import Config
from vlm_data_plugin.loader.record_sample import RecordSample
from vlm_data_plugin.protocols import Source
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.sampling.subset import Subset
from vlm_data_plugin.sources.files import Files, Grown, Span

FileRows = Sequence[Sequence[str | int]]  # the name and the row count of each file of a source

_KEEP_POSITIONS = "A row can be repaired, and new rows appended, but every row must keep its position."
_HOW_TO_VOUCH = "If {}, set the option trust_row_order to true."


class LostRows(Exception):
    """The rows that the run began with cannot be found again.

    The first argument is a clause that says what has changed. An optional second argument is advice for the user.
    """


class StoredDataset(NamedTuple):
    """What a data state records about one dataset.

    Attributes:
        name: The name that the dataset had.
        fingerprint: The fingerprint of its source.
        files: The name and the row count of each file, or None if they are unknown.
        spans: The order in which the rows of those files are numbered, or None for the order of the files.
        record_hashes: The fields of a `RecordSample`, or None if the state has no hashes.
        cursor: The stored `Cursor`, whose first part is the subset that fixes the validation split.
        taken: For a dataset that has been removed, the round at that time and the rows that it had given in that round.
            None for a dataset that is in the run.
    """

    name: str
    fingerprint: str
    files: FileRows | None
    spans: Sequence[Span] | None
    record_hashes: Mapping[str, Any] | None
    cursor: Mapping[str, Any]
    taken: Sequence[int] | None = None

    @property
    def subset(self) -> Subset:
        """The rows that the dataset began with."""
        return Subset(*self.cursor["parts"][0])

    @property
    def sample(self) -> RecordSample | None:
        """The hashes of the sampled records."""
        return RecordSample(**self.record_hashes) if self.record_hashes else None


def describe_files(dataset: LazyDataset) -> dict[str, Any]:
    """Returns the keys of a data state that let a later run find the same rows. It reads a sample of the records."""
    components = dataset.components
    return {
        "names": [component.name for component in components],
        "files": [_file_rows_of(component.source) for component in components],
        "spans": [getattr(component.source, "spans", None) for component in components],
        "record_hashes": [RecordSample.of(component)._asdict() for component in components],
        "skips_held_out_copies": any(component.held_out_by_hash for component in components),
        "asked": dataset.asked,
        "removed": list(dataset.removed),
        "trained_before": list(dataset.trained_before),
    }


def stored_datasets(state: Mapping[str, Any]) -> list[StoredDataset]:
    """Returns the datasets of a data state in their order, followed by the datasets that were removed earlier."""
    order = state["order"]
    columns = state["names"], order["data"], state["files"], state["spans"], state["record_hashes"]
    listed = [StoredDataset(*fields) for fields in zip(*columns, order["stage"]["cursors"], strict=True)]
    return listed + [StoredDataset(**fields) for fields in state["removed"]]


def recognise(dataset: LazyDataset, stored: Sequence[StoredDataset]) -> list[int | None]:
    """Returns the index in `stored` of each component of `dataset`, or None for a component that is new.

    A dataset is the same if it has the same content, or else the same name, or else many of the same records.
    """
    components, found = dataset.components, dict[int, int]()

    def has_same_content(now: int, then: int) -> bool:
        return components[now].source.fingerprint == stored[then].fingerprint

    def has_same_name(now: int, then: int) -> bool:
        return components[now].name == stored[then].name

    def has_same_records(now: int, then: int) -> bool:
        sample = stored[then].sample
        return bool(sample and sample.overlaps(components[now].source, stored[then].subset.population))

    def is_vouched_for(now: int, then: int) -> bool:
        return now == then and dataset.configs[now].trust_row_order and stored[then].taken is None

    for tests in (
        [has_same_content, has_same_name],
        [has_same_content],
        [has_same_name],
        [has_same_records],
        [is_vouched_for],
    ):
        for now, then in itertools.product(range(len(components)), range(len(stored))):
            if now not in found and then not in found.values() and all(test(now, then) for test in tests):
                found[now] = then
    return list(map(found.get, range(len(components))))


def with_old_numbers(component: MixtureComponent, stored: StoredDataset, config: Config) -> MixtureComponent:
    """Returns the component with the stored subset, and with every old row at its old number.

    Raises:
        LostRows: If the old rows are not known to be at their old positions.
    """
    source, sample = component.source, stored.sample
    has_changed = source.fingerprint != stored.fingerprint
    old, added = _spans_of(component, stored, has_changed)
    kept = source.rows_in(old) if isinstance(source, Files) and old else [range(len(source))]
    if not config.trust_row_order:
        if sample is None and has_changed:
            raise LostRows(
                f"{component.name} has changed, and the version that saved the checkpoint kept no hashes of its "
                "records",
                _HOW_TO_VOUCH.format("every row has kept its position")
                + " To replace a dataset, first resume with the new dataset added, and remove the old one later.",
            )
        # Compare the records even if the fingerprint is unchanged, because the fingerprint of a parquet or tar file
        # covers only its metadata.
        change = sample and sample.find_change(source, kept)
        if change:
            advice = _HOW_TO_VOUCH.format(change.harmless_if) if change.harmless_if else _KEEP_POSITIONS
            raise LostRows(f"in {component.name}, {change.evidence}", advice)
    component, spans = replace(component, subset=stored.subset), [*old, *added]
    if not isinstance(source, Files) or spans == sorted(spans):
        return component
    dropped = component.dropped
    if dropped is not None:
        dropped = np.concatenate([dropped[rows.start : rows.stop] for rows in source.rows_in(spans)])
    return replace(component, source=Grown(source, spans), dropped=dropped)


def history_of(state: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Returns the selection and the record hashes of the run that saved `state`, and of all earlier runs."""
    own = {key: state[key] for key in ("order", "record_hashes") if key in state}
    if "stage" in state["order"]:
        stored = stored_datasets(state)
        order = {"data": [each.fingerprint for each in stored], "selection": list(map(_widest_selection, stored))}
        own = {"order": order, "record_hashes": [each.record_hashes for each in stored]}
    return [*state.get("trained_before", ()), own]


def _widest_selection(stored: StoredDataset) -> tuple[Any, ...]:
    """Returns the fields of the dataset's first subset, extended by the rows that a larger sample has added."""
    parts = [Subset(*fields) for fields in stored.cursor["parts"]]
    return astuple(parts[0].sample(sum(part.distinct for part in parts if part.population == parts[0].population)))


def find_trained_validation(dataset: LazyDataset, state: Mapping[str, Any]) -> str | None:
    """Returns the name of a dataset whose held-out rows an earlier run may have trained on, or None.

    `state` describes the earlier run, and is one item of the result of `history_of`.
    """
    order = state["order"]
    for component, number in itertools.product(dataset.components, range(len(order["data"]))):
        source, now, before = component.source, component.subset, Subset(*order["selection"][number])
        if not now.held_out:
            continue
        hashes = state["record_hashes"][number] if "record_hashes" in state else None
        sample = RecordSample(**hashes) if hashes else None
        if source.fingerprint != order["data"][number] and not (sample and sample.overlaps(source, before.population)):
            continue
        is_same_arrangement = (now.population, now.key, now.block) == (before.population, before.key, before.block)
        if not is_same_arrangement or now.stop < before.start + before.distinct:
            return component.name
        if sample and sample.find_change(source, [range(now.population)]):
            return component.name
    return None


def _spans_of(component: MixtureComponent, stored: StoredDataset, has_changed: bool) -> tuple[list[Span], list[Span]]:
    """Returns the rows that the files had at the checkpoint in their old order, and the rows that they have gained.

    Both lists are empty for a source that cannot gain rows. Raises LostRows if rows are missing.
    """
    source, then = component.source, stored.files
    if not isinstance(source, Files) and _file_rows_of(source) == then:
        return [], []
    if then is None or not isinstance(source, Files):
        if has_changed:
            advice = "The rows of this dataset can be repaired, but none can be added or removed."
            raise LostRows(f"the content of {component.name} has changed", advice)
        return [], []

    now = source.file_rows
    counts, places = [0] * len(now), _places_of(then, now) if has_changed else range(len(now))
    for (name, count), place in zip(then, places, strict=True):
        counts[place], rows = int(count), now[place][1]
        if rows < counts[place]:
            raise LostRows(f"{name} had {count:,} rows and now has {rows:,}", _KEEP_POSITIONS)
    before = stored.spans or [[file, 0, int(count)] for file, (_, count) in enumerate(then)]
    old: list[Span] = [[places[file], start, stop] for file, start, stop in before]
    return old, [[file, counts[file], rows] for file, (_, rows) in enumerate(now) if rows > counts[file]]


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
