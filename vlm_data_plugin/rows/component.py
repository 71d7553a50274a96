"""One of the datasets that a user lists: its records, how they become rows, and which of them take part."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import BadRow, MissingMedia, Reason, StreamError, UnusableRow
from vlm_data_plugin.hashing import hash_record
from vlm_data_plugin.media.finding import fetched
from vlm_data_plugin.protocols import RowReader, SampleFormat, Source
from vlm_data_plugin.sampling.subset import Subset
from vlm_data_plugin.storage.retries import with_retries
from vlm_data_plugin.types import Record, Row

_SPOT_CHECKS = 20
_CONVINCING_MISSES = 5


def all_rows_of(source: Source) -> Subset:
    return Subset.of(len(source), blocks=getattr(source, "blocks", None))


@dataclass(frozen=True)
class MixtureComponent:
    """The `subset` of a `source` that takes part in one split. Its rows are numbered as the source's records are."""

    name: str
    source: Source
    reader: RowReader
    subset: Subset
    options: Mapping[str, Any] = field(default_factory=dict)  # its own, which beat those of the run
    listed_files: Sequence[str] = ()  # all that the host found at its address, whether or not they hold rows
    is_folder: bool = False
    listed_as: str | None = None  # in the config, where that is not safe to show
    select: Callable[[Source], Subset] = all_rows_of  # how `subset` was chosen, before any rows were held out
    sample_format: SampleFormat | None = None  # without one, it can have no transform
    held_out_by_hash: Mapping[int, int] = field(default_factory=dict)  # rows whose copies must not train

    @property
    def key(self) -> str:
        """What the host knows it by."""
        return self.listed_as or self.name

    def on(self, source: Source) -> "MixtureComponent":
        """As it would have been listed if this were its source."""
        return replace(self, source=source, subset=self.select(source))

    def without(self, *options: str) -> "MixtureComponent":
        """With these options turned off, whether they are its own or the run's."""
        return replace(self, options={**self.options, **dict.fromkeys(options)})

    def row(self, number: int) -> Row:
        record = self.source.read(number)
        hashes = hash_record(record) if self.held_out_by_hash else None
        held_out = self.held_out_by_hash.get(hashes.whole, number) if hashes else number
        if held_out != number and self.source.read(held_out) == record:
            raise BadRow(Reason.HELD_OUT_COPY, f"it is a copy of {self.source.locate(held_out)}, which is held out.")
        return self.reader(record, self.source.home(number))

    def reference(self, number: int) -> str | None:
        """Returns the last answer of a record, whatever is wrong with its media. A malformed record has none."""
        read_reference = getattr(self.reader, "reference", lambda record: None)
        try:
            return read_reference(with_retries(partial(self.source.read, number)))
        except UnusableRow:
            return None

    def require_media(self, config: Config, remedy: str) -> None:
        """Looks for the files of a few rows, to report a wrong folder or column before the model is loaded."""
        if config.overridden(self.options).max_bad_fraction == 1:
            return
        checked = self._spot_checks()
        misses, unread = [], []
        for number in checked:
            try:
                if with_retries(partial(self._finds_media, number)):
                    return
            except MissingMedia as error:
                misses.append(f"{self.source.locate(number)}: {error}")
            except UnusableRow as error:
                unread += [f"{self.source.locate(number)}: {error}"] * (error.reason == Reason.UNREAD_COLUMN)
        if len(unread) > len(checked) / 2:
            raise StreamError(
                f"{unread[0]}\nNone of the {len(checked)} rows that were tried from {self.name} has media."
            )
        if misses and len(misses) >= min(_CONVINCING_MISSES, len(checked)):
            raise StreamError(
                f"{misses[0]}\nThe media of {self.name} is missing for all {len(misses)} rows that were tried. {remedy}"
            )

    def sample_records(self) -> list[Record]:
        """Returns a few records from all over the dataset, without any that are broken."""
        records = []
        for number in self._spot_checks():
            with suppress(UnusableRow):
                records.append(with_retries(partial(self.source.read, number)))
        return records

    def _spot_checks(self) -> list[int]:
        rows = self.subset.distinct
        if self.subset.blocks_at_once:  # only the first block is cheap to reach
            rows = min(rows, self.subset.block)
        return [self.subset[index] for index in range(0, rows, rows // _SPOT_CHECKS + 1)]

    def _finds_media(self, number: int) -> bool:
        """False for a row that has none. Raises MissingMedia if its first file is not there."""
        media = self.row(number).all_media()
        if media:
            fetched(media[0].source)
        return bool(media)


def hold_out(
    components: Sequence[MixtureComponent], counts: Sequence[int]
) -> tuple[list[MixtureComponent], list[MixtureComponent]]:
    """The components for training and for validation. Rows are held out before any are repeated, so none is in both.

    Components with the same content share one holdout, or each would train on the other's.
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
