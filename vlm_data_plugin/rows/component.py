"""Describes one of the datasets that a user lists: its records, how they become rows, and which rows are used."""

import bisect
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import BadRow, MissingMedia, Reason, StreamError, UnusableRow
from vlm_data_plugin.hashing import hash_record
from vlm_data_plugin.media.finding import fetched, paths_in
from vlm_data_plugin.protocols import RowReader, SampleFormat, Source
from vlm_data_plugin.rows.filtering import dropped_records
from vlm_data_plugin.rows.user_functions import Function, call, function_of
from vlm_data_plugin.sampling.blocks import share_window
from vlm_data_plugin.sampling.cursor import Mask
from vlm_data_plugin.sampling.subset import Subset
from vlm_data_plugin.sources.files import annotations, record_sizes
from vlm_data_plugin.storage.outages import Witnesses, with_retries
from vlm_data_plugin.types import Record, Row, RowGroup

_SPOT_CHECKS = 20
_CONVINCING_MISSES = 5
_MOST_SPOT_CHECKED_BYTES = 64 * 2**20
_SCHEMA_BYTES = 10 * 2**20  # the start of a JSON file from which `datasets` takes the columns
_MOST_SCHEMA_ROWS = 100_000


def all_rows_of(source: Source) -> Subset:
    """Returns the subset that holds every row of `source` once, in file order."""
    return Subset.of(len(source))


@dataclass(frozen=True)
class MixtureComponent:
    """One dataset of a mixture, with the rows that it contributes to one split.

    A row has the same number as its record in the source.

    Attributes:
        name: The dataset's name in messages and in the summary.
        source: The records.
        reader: Converts a record to a row.
        subset: The rows that this split uses.
        options: The options of this dataset, which override the options of the run.
        listed_files: All files that the host found at the dataset's address, including files that hold no rows.
        is_folder: Whether that address is a folder.
        listed_as: The dataset's entry in the config, if that entry is not safe to show as the name.
        select: The function that chose `subset`, before any rows were held out.
        sample_format: How a transform sees the rows. With None, the dataset cannot have a transform.
        held_out_by_hash: The source and the row number of each held-out record of the run, by its hash. Copies of these
            records must not be trained on.
        convert: The user's function that turns a record into the format that `reader` takes.
        dropped: The records that the user's filter leaves out. They stay in `subset`, and the sampler skips them.
        witnesses: The media files that have worked, which a resumed run takes over.
    """

    name: str
    source: Source
    reader: RowReader
    subset: Subset
    options: Mapping[str, Any] = field(default_factory=dict)
    listed_files: Sequence[str] = ()
    is_folder: bool = False
    listed_as: str | None = None
    select: Callable[[Source], Subset] = all_rows_of
    sample_format: SampleFormat | None = None
    held_out_by_hash: Mapping[int, tuple[Source, int]] = field(default_factory=dict)
    convert: Function | None = None
    dropped: Mask | None = field(default=None, compare=False)
    witnesses: Witnesses | None = None

    @property
    def key(self) -> str:
        """The name by which the host knows this dataset."""
        return self.listed_as or self.name

    def on(self, source: Source) -> "MixtureComponent":
        """Returns a copy that reads from `source`, with the subset selected again from that source."""
        return replace(self, source=source, subset=self.select(source))

    def with_functions(self, config: Config) -> "MixtureComponent":
        """Returns a copy that obeys the options `filter` and `convert`. `config` has the options of the run.

        Raises:
            StreamError: If a function cannot be imported, or the filter fails.
        """
        config = config.overridden(self.options)
        dropped = dropped_records(self.name, self.source, config)
        return replace(self, dropped=dropped, convert=function_of("convert", config.convert))

    def without(self, *options: str) -> "MixtureComponent":
        """Returns a copy with the named options turned off, whether the dataset or the run had set them."""
        return replace(self, options={**self.options, **dict.fromkeys(options)})

    def row(self, number: int) -> Row:
        """Reads a record and converts it to a row. Raises BadRow if it is broken or is a copy of a held-out record."""
        record = self.source.read(number)
        hashes = hash_record(record) if self.held_out_by_hash else None
        if hashes and hashes.whole in self.held_out_by_hash:
            source, held_out = self.held_out_by_hash[hashes.whole]
            is_itself = (source.fingerprint, held_out) == (self.source.fingerprint, number)
            if not is_itself and source.read(held_out) == record:
                raise BadRow(
                    Reason.HELD_OUT_COPY, f"the row is a copy of {source.locate(held_out)}, which is held out."
                )
        return self.reader(self._converted(record, number), self.source.home(number))

    def record(self, number: int) -> Record:
        """Returns a record in the format that `reader` takes. Raises BadRow if the record is broken."""
        return self._converted(self.source.read(number), number)

    def _converted(self, record: Record, number: int) -> Record:
        if self.convert is None:
            return record
        result = call("convert", partial(self.source.locate, number), self.convert, record)
        if not isinstance(result, Mapping):
            raise StreamError(
                f"{self.source.locate(number)}: the function of convert returned {type(result).__name__}. Return the "
                "record as a dictionary. To drop records, set the option filter."
            )
        return dict(result)

    def reference(self, number: int) -> str | None:
        """Returns the last answer of a record even if its media is broken, or None if the record is malformed."""
        read_reference = getattr(self.reader, "reference", lambda record: None)
        try:
            return read_reference(with_retries(partial(self.record, number)))
        except UnusableRow:
            return None

    def require_media(self, config: Config, remedy: str) -> None:
        """Looks for the media files of a few rows, to report a wrong folder or column before the model is loaded.

        Args:
            config: The options of the run. Nothing is checked if this dataset's `max_bad_fraction` is 1.
            remedy: The sentence that tells the user how to set the media folder in this host.

        Raises:
            StreamError: If no checked row has a file that exists, and either several rows name missing files or most
                rows have their media in a column that is not read.
        """
        if config.overridden(self.options).max_bad_fraction == 1:
            return
        checked = self._spot_checks()
        misses, unread = [], []
        for number in checked:
            try:
                if with_retries(partial(self._finds_media, number)):
                    return
            except (PermissionError, IsADirectoryError):  # the folder is right, and this row alone is bad
                return
            except MissingMedia as error:
                misses.append(f"{self.source.locate(number)}: {error}")
            except UnusableRow as error:
                if error.reason == Reason.UNREAD_COLUMN:
                    unread.append(f"{self.source.locate(number)}: {error}")
        if len(unread) > len(checked) / 2:
            raise StreamError(
                f"{unread[0]}\nNone of the {len(checked)} rows that were tried from {self.name} has media in a "
                "column that is read."
            )
        if misses and len(misses) >= min(_CONVINCING_MISSES, len(checked)):
            raise StreamError(
                f"{misses[0]}\nThe media of {self.name} is missing for all {len(misses)} rows that were tried. "
                f"Check that its storage is available. {remedy}"
            )

    def sample_records(self) -> list[Record]:
        """Returns a few records spread over the dataset, leaving out any broken records."""
        return self._unbroken(self._spot_checks())

    def records_with_each_column(self) -> list[Record]:
        """Returns `sample_records`, and one record for each set of columns that the start of the dataset has."""
        sizes = record_sizes(self.source, range(min(len(self.source), _MOST_SCHEMA_ROWS)))
        # A source without sizes is a table, whose rows all have the same columns.
        rows = range(bisect.bisect(list(itertools.accumulate(sizes)), _SCHEMA_BYTES) if any(sizes) else 0)
        columns = with_retries(lambda: [frozenset(record or ()) for record in annotations(self.source, rows)])
        return self._unbroken([*self._spot_checks(), *dict(zip(columns, rows, strict=True)).values()])

    def _unbroken(self, numbers: Sequence[int]) -> list[Record]:
        records = []
        for number in numbers:
            with suppress(UnusableRow):
                records.append(with_retries(partial(self.record, number)))
        return records

    def _spot_checks(self) -> list[int]:
        subset, groups = self.subset, _row_groups_of(self.source)
        if sum(group.size for group in groups) > _MOST_SPOT_CHECKED_BYTES:  # unpack only one row group
            subset = Subset.of(min(groups[0].rows, subset.population))
        if self.dropped is None:
            return [subset[index] for index in range(0, subset.distinct, subset.distinct // _SPOT_CHECKS + 1)]
        rows = subset.all_rows()[: subset.distinct]
        kept = rows[~self.dropped[rows]]
        return list(map(int, kept[:: len(kept) // _SPOT_CHECKS + 1]))

    def _finds_media(self, number: int) -> bool:
        """Returns whether a row has media. Raises MissingMedia if the row's first file does not exist."""
        media = self.row(number).all_media()
        for path in paths_in(fetched(media[0].source)) if media else ():
            with open(path, "rb") as file:  # a file that has never worked must not become a witness of the storage
                if file.read(1) == b"<":
                    raise BadRow(Reason.UNDECODABLE_MEDIA, "the file is a web page.")
        return bool(media)


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Returns a name for each dataset that is safe in the key of a metric, such as `ocr` for /data/ocr.jsonl.

    Datasets whose files have the same name also get the names of as many folders as it takes to tell them apart.
    """
    words = {name: re.sub(r"(\.(jsonl?|parquet|tar|csv))?(#\d+)?$", "", name).strip("/").split("/") for name in names}

    def ending(name: str, count: int) -> str:
        return re.sub(r"[^\w.-]+", "_", "_".join(words[name][-count:]))

    short = {}
    for number, name in enumerate(words):
        counts = range(1, len(words[name]) + 1)
        unique = (n for n in counts if all(ending(name, n) != ending(other, n) for other in words if other != name))
        count = next(unique, 0)
        short[name] = ending(name, count) if count else f"{ending(name, 1)}_{number}"
    return short


def sharing_the_cache(components: Sequence[MixtureComponent]) -> list[MixtureComponent]:
    """Returns the components of a mixture, with large parquet datasets set to be read a few blocks at a time."""
    groups = [_row_groups_of(component.source) for component in components]
    subsets = share_window([component.subset for component in components], groups)
    return [replace(component, subset=subset) for component, subset in zip(components, subsets, strict=True)]


def _row_groups_of(source: Source) -> Sequence[RowGroup]:
    return getattr(source, "groups", ())


def hold_out(
    components: Sequence[MixtureComponent], counts: Sequence[int]
) -> tuple[list[MixtureComponent], list[MixtureComponent]]:
    """Splits components into training and validation components.

    Rows are held out before any rows are repeated, so no row is in both splits. Components with the same content share
    one set of held-out rows. Otherwise each component would train on the other's validation rows.

    Args:
        components: The datasets to split.
        counts: The number of rows to hold out of each component.

    Returns:
        The training components and the validation components.
    """
    training: list[MixtureComponent] = []
    validation: dict[str, MixtureComponent] = {}
    for component, count in zip(components, counts, strict=True):
        fingerprint, subset = component.source.fingerprint, component.subset
        twins = [i for i, other in enumerate(components) if other.source.fingerprint == fingerprint]
        held = max(counts[i] for i in twins)
        if not held:
            training.append(component)
            continue
        smallest = min((components[i].subset for i in twins), key=lambda twin: twin.population)
        rest, held_out = smallest.split(min(held, smallest.population))
        wanted = len(subset) - count
        is_repeated = len(subset) > subset.population
        training.append(replace(component, subset=rest.sample(wanted if is_repeated else min(wanted, len(rest)))))
        validation.setdefault(fingerprint, replace(component, subset=held_out))
    return training, list(validation.values())
