"""One of the datasets that a user lists: its records, how they become rows, and which of them take part."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from vlm_data_plugin.errors import MissingMedia, StreamError, UnusableRow
from vlm_data_plugin.media.finding import fetched
from vlm_data_plugin.protocols import Source
from vlm_data_plugin.sampling.subset import Subset
from vlm_data_plugin.storage.retries import with_retries
from vlm_data_plugin.types import Correction, Record, Row

_SPOT_CHECKS = 20
_CONVINCING_MISSES = 5


@dataclass(frozen=True)
class MixtureComponent:
    name: str
    source: Source
    convert: Callable[[Record, str], Row]  # given the folder that the record is in
    subset: Subset
    options: Mapping[str, Any] = field(default_factory=dict)  # its own, which beat those of the run
    correction: Correction | None = None
    listed_as: str | None = None  # in the config, where that is not safe to show

    @property
    def key(self) -> str:
        """What the host knows it by."""
        return self.listed_as or self.name

    def row(self, number: int) -> Row:
        return self.convert(self.source.read(number), self.source.home(number))

    def require_media(self, remedy: str) -> None:
        """Looks for the files of a few rows, so that a wrong folder is reported before the model is loaded."""
        rows = min(self.subset.distinct, self.subset.block if self.subset.blocks_at_once else 2**62)
        checked = [self.subset[index] for index in range(0, rows, rows // _SPOT_CHECKS + 1)]
        misses = []
        for number in checked:
            try:
                if with_retries(partial(self._finds_media, number)):
                    return
            except MissingMedia as error:
                misses.append(f"{self.source.locate(number)}: {error}")
            except UnusableRow:
                continue
        if misses and len(misses) >= min(_CONVINCING_MISSES, len(checked)):
            raise StreamError(
                f"{misses[0]}\nThe media of {self.name} is missing for all {len(misses)} rows that were tried. {remedy}"
            )

    def _finds_media(self, number: int) -> bool:
        return bool([fetched(media.source) for media in self.row(number).media[:1]])


def hold_out(
    parts: Sequence[MixtureComponent], counts: Sequence[int]
) -> tuple[list[MixtureComponent], list[MixtureComponent]]:
    """Training and validation parts. Rows are held out before any are repeated, so none is in both.

    Parts with the same content share one holdout, or each would train on the other's.
    """
    training: list[MixtureComponent] = []
    validation: dict[str, MixtureComponent] = {}
    for part, count in zip(parts, counts, strict=True):
        twins = [i for i, other in enumerate(parts) if other.source.fingerprint == part.source.fingerprint]
        if not (held := max(counts[i] for i in twins)):
            training.append(part)
            continue
        whole = min((parts[i].subset for i in twins), key=lambda subset: subset.population)
        rest, tail = whole.split(min(held, whole.population))
        wanted = len(part.subset) - count
        is_repeated = len(part.subset) > part.subset.population
        training.append(replace(part, subset=rest.sample(wanted if is_repeated else min(wanted, len(rest)))))
        validation.setdefault(part.source.fingerprint, replace(part, subset=tail))
    return training, list(validation.values())
