"""Some runs of a source's rows, as a source."""

import bisect
import itertools
from collections.abc import Sequence

import xxhash

from vlm_data_plugin.sources.base import Location, Record, Source


class Slices:
    """Rows are numbered from 0 across the slices, and located by their number in their own file."""

    def __init__(self, source: Source, slices: Sequence[range]) -> None:
        self._source = source
        self._slices = slices
        self._starts = [0, *itertools.accumulate(map(len, slices))]
        bounds = [(each.start, each.stop) for each in slices]
        self.fingerprint = xxhash.xxh3_128_hexdigest(f"{source.fingerprint} {bounds}".encode())
        self.blocks = getattr(source, "blocks", None)

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, row: int) -> Record:
        return self._source.read(self._find(row))

    def locate(self, row: int) -> Location:
        return self._source.locate(self._find(row))

    def home(self, row: int) -> str:
        return self._source.home(self._find(row))

    def _find(self, row: int) -> int:
        number = bisect.bisect_right(self._starts, row) - 1
        return self._slices[number][row - self._starts[number]]
