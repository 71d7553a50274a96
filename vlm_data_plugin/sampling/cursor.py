"""Defines the order of the rows of one dataset, from any point of a run on.

A dataset is read in passes. Each pass has every row once, in a new shuffle. The mixture only decides how often the next
row is taken, so a dataset continues with its unseen rows however the mixture changes.
"""

import base64
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlm_data_plugin.sampling.permutation import derive_key, permute
from vlm_data_plugin.sampling.phases import Phases, plan_phases
from vlm_data_plugin.sampling.subset import Subset

Mask = NDArray[np.bool_]  # one value for each record of a source

_NEAR_SUBSTITUTES = 3  # no more than a few, because a damaged row group makes all the near rows unusable


class _Pass(NamedTuple):
    """The rows of one pass that are still to come: the indices in each part's shuffle, and how the parts take turns."""

    indices: list[Any]  # a range or an array for each part
    turns: Phases


@dataclass(frozen=True, eq=False)
class Cursor:
    """An endless sequence of the row numbers of one dataset, which begins with the dataset's next unseen row.

    Attributes:
        parts: The dataset's rows. The first part is the subset that the run began with. Each later part has rows that
            were added at a checkpoint. Every part is shuffled separately, so adding a part moves no other row.
        seed: Selects the shuffles. With None, the rows keep their order.
        label: Makes the shuffles differ from those of the other datasets.
        dropped: The records that a filter leaves out, or None. The shuffles include these records, and the cursor
            passes over them. So editing the filter moves no other row.
        passes: The number of the current pass, from 0.
        passed: How many indices of each part's shuffle the current pass has left behind. Missing values are 0.
        waiting: Rows that were passed but not trained on, such as rows that waited for a pack. They come first.
    """

    parts: Sequence[Subset]
    seed: int | None
    label: int
    dropped: Mask | None = None
    passes: int = 0
    passed: Sequence[int] = ()
    waiting: Sequence[int] = ()

    @cached_property
    def rows(self) -> int:
        """The number of rows in a whole pass."""
        if self.dropped is None:
            return sum(map(len, self.parts))
        return sum(len(part) - int(self.dropped[part.all_rows()].sum()) for part in self.parts)

    @property
    def rows_left(self) -> int:
        """The number of rows that come before the next pass."""
        return len(self.waiting) + self._pass(self.passes).turns.rows

    def row(self, draws: int) -> int:
        """Returns the row that is taken after `draws` earlier rows."""
        if draws < len(self.waiting):
            return self.waiting[draws]
        return self._row_at(*self._locate(draws))

    def substitutes(self, draws: int, key: int) -> Iterator[int]:
        """Yields all the other rows, in the order that `key` selects, to replace an unusable `row(draws)`."""
        near: list[int] = []
        if draws >= len(self.waiting):
            passes, part, index = self._locate(draws)
            if part.has_near_substitutes:  # a row from anywhere else would need a whole row group to be unpacked
                group = part.read_with(index)
                chosen = (group[permute(each, len(group), key)] for each in range(min(_NEAR_SUBSTITUTES, len(group))))
                near = [self._row_at(passes, part, each) for each in chosen]
        anywhere = (part[permute(each, part.distinct, key)] for part in self.parts for each in range(part.distinct))
        tried = {self.row(draws)}
        for row in itertools.chain(near, anywhere):
            if row not in tried and (self.dropped is None or not self.dropped[row]):
                tried.add(row)
                yield row

    def after(self, draws: int, untrained: Iterable[int] = ()) -> "Cursor":
        """Returns the cursor after `draws` rows. `untrained` lists those of the draws whose rows must still come."""
        waiting = [*map(self.row, untrained), *self.waiting[draws:]]
        if draws <= len(self.waiting):
            return replace(self, waiting=waiting)
        passes, last = self._find_pass(draws - 1)
        indices, turns = self._pass(passes)
        counts = turns.counts_before(last + 1, self._key_of_turns(passes))
        passed = [
            int(own[count - 1]) + 1 if count else start
            for own, count, start in zip(indices, counts, self._starts(passes), strict=True)
        ]
        return replace(self, passes=passes, passed=passed, waiting=waiting)

    def at_next_pass(self) -> "Cursor":
        """Returns the cursor at the start of the next pass."""
        return replace(self, passes=self.passes + 1, passed=(), waiting=())

    def filtered(self, dropped: Mask | None) -> "Cursor":
        """Returns the cursor with another filter. Rows that only the old filter kept out of this pass come first."""
        waiting = list(self.waiting)
        for part, passed in zip(self.parts, self.passed, strict=False):
            if self.dropped is not None and passed:
                rows = part.all_rows(self._key_of_rows(self.passes))[:passed]
                waiting += rows[self.dropped[rows]].tolist()
        waiting = [row for row in waiting if dropped is None or not dropped[row]]
        return replace(self, dropped=dropped, waiting=waiting)

    def covering(self, rows: int, selected: Subset) -> "Cursor":
        """Returns the cursor with parts added until it has `rows` different rows, or there are no further rows.

        Rows that a sample has left out are added first, and then rows that were appended to the source. `selected` is
        the subset that a new run would have.
        """
        parts = list(self.parts)
        latest = {part.population: part for part in parts}
        unused = [replace(part, start=part.start + part.distinct) for part in latest.values()]
        if selected.population > max(latest):
            unused.append(replace(Subset.of(selected.population), start=max(latest)).in_blocks_of(selected))
        for window in unused:
            count = min(rows - sum(part.distinct for part in parts), window.stop - window.start)
            parts += [window.sample(count)] * (count > 0)
        return replace(self, parts=parts)

    def to_json(self) -> dict[str, Any]:
        """Returns the cursor as a checkpoint stores it."""
        dropped = None
        if self.dropped is not None:
            dropped = base64.b64encode(zlib.compress(np.packbits(self.dropped).tobytes())).decode()
        place = {"passes": self.passes, "passed": list(self.passed), "waiting": list(self.waiting)}
        parts = [list(astuple(part)) for part in self.parts]
        return {"parts": parts, "seed": self.seed, "label": self.label, "dropped": dropped, **place}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Cursor":
        """Returns the cursor that `to_json` stored."""
        dropped = content["dropped"]
        if dropped is not None:
            dropped = np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(dropped)), np.uint8)).view(bool)
        return cls(**{**content, "parts": [Subset(*fields) for fields in content["parts"]], "dropped": dropped})

    def _locate(self, draws: int) -> tuple[int, Subset, int]:
        """Returns the pass and the part of a draw, and the draw's index in the shuffle of that part."""
        passes, position = self._find_pass(draws)
        indices, turns = self._pass(passes)
        part, earlier = turns.locate(position, self._key_of_turns(passes))
        return passes, self.parts[part], int(indices[part][earlier])

    def _find_pass(self, draws: int) -> tuple[int, int]:
        """Returns the pass of a draw, and the number of earlier draws in that pass."""
        if draws < self.rows_left:
            return self.passes, draws - len(self.waiting)
        later, position = divmod(draws - self.rows_left, self.rows)
        return self.passes + 1 + later, position

    def _row_at(self, passes: int, part: Subset, index: int) -> int:
        key = self._key_of_rows(passes)
        return part[index] if key is None else part.shuffled(index, key)

    @cached_property
    def _pass(self) -> Callable[[int], _Pass]:
        """Returns the rows of a pass. A filter makes that slow, so the first pass and the latest two are kept."""
        current, later = self._make_pass(self.passes), lru_cache(maxsize=2)(self._make_pass)
        return lambda passes: current if passes == self.passes else later(passes)

    def _make_pass(self, passes: int) -> _Pass:
        indices: list[Any] = []
        for part, start in zip(self.parts, self._starts(passes), strict=True):
            if self.dropped is None:
                indices.append(range(start, len(part)))
            else:
                is_kept = ~self.dropped[part.all_rows(self._key_of_rows(passes))[start:]]
                indices.append((start + np.flatnonzero(is_kept)).astype(np.min_scalar_type(len(part))))
        phases = plan_phases(tuple(map(len, indices)), "concat", None, shuffle=self.seed is not None)
        return _Pass(indices, Phases(phases, len(indices)))

    def _starts(self, passes: int) -> list[int]:
        passed = self.passed if passes == self.passes else ()
        return [*passed, *[0] * (len(self.parts) - len(passed))]

    def _key_of_rows(self, passes: int) -> int | None:
        return None if self.seed is None else derive_key(self.seed, "rows", self.label, passes)

    def _key_of_turns(self, passes: int) -> Callable[[int], int | None]:
        return lambda phase: self._key_of_rows(passes) if len(self.parts) > 1 else None
