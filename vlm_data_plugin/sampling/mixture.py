"""Defines the order of a whole run, by mapping an epoch and a position to a source and a row.

A run takes its rows from one endless stream. `Phases` decides which source fills each place of the stream, and that
source's `Cursor` provides its next row. The trainer's epochs cut the stream into pieces of equal length.

A run has one `Stage` until its datasets or their shares are changed at a checkpoint. A new stage then begins, with the
cursors at which the old stage stopped. A checkpoint stores only its own stage, so resuming never replays earlier ones.
"""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from vlm_data_plugin.sampling.cursor import Cursor
from vlm_data_plugin.sampling.permutation import derive_key
from vlm_data_plugin.sampling.phases import Counts, KeyOf, Phases, Strategy, endless_phase, plan_phases, total_counts


class RowId(NamedTuple):
    """Identifies a row of a mixture by its component's number and its record's number in that component's source."""

    component: int
    row: int


class Turn(NamedTuple):
    """A point of the option `mix_schedule`, at which the shares change."""

    step: int  # the number of finished steps
    shares: Sequence[float]
    place: int  # the number of earlier rows in the stage's stream


class Stage(NamedTuple):
    """Everything that fixes the order, from the start of a run or from the latest change of its mixture.

    The stream first finishes the current round with `rest`, and then repeats `phases`. A round is what the strategy of
    mixing takes from the sources once. Until a mixture is changed, the rounds are the trainer's epochs.

    Attributes:
        cursors: The rows of each source, from where the stage begins.
        sizes: The number of rows that each source counts as, when the strategy plans a round.
        phases: The phases of a whole round.
        round: The number of the round in which the stage begins.
        taken: The rows that each source had given in that round before the stage began.
        rest: The phases that finish that round.
        length: The number of positions in each of the trainer's epochs.
        start: The number of positions, in all epochs, before the stage's first row.
        epochs: The number of epochs for which `length` was chosen. It is 0 if the run is counted in steps, and None in
            the first stage of a run.
        turns: From each of these points on, the given shares replace `rest` and `phases`.
    """

    cursors: Sequence[Cursor]
    sizes: Counts
    phases: Sequence[Counts]
    round: int
    taken: Counts
    rest: Sequence[Counts]
    length: int
    start: int = 0
    epochs: float | None = None
    turns: Sequence[Turn] = ()

    @classmethod
    def first(cls, cursors: Sequence[Cursor], phases: Sequence[Counts], sizes: Counts | None = None) -> "Stage":
        """Returns the stage that a run begins with. By default, each source counts as the rows of its cursor."""
        sizes = sizes or tuple(cursor.rows for cursor in cursors)
        return cls(cursors, sizes, phases, 0, (0,) * len(cursors), phases, sum(map(sum, phases)))

    def to_json(self) -> dict[str, Any]:
        """Returns the stage as a checkpoint stores it."""
        return self._asdict() | {
            "cursors": [cursor.to_json() for cursor in self.cursors],
            **{name: list(getattr(self, name)) for name in ("sizes", "taken")},
            **{name: list(map(list, getattr(self, name))) for name in ("phases", "rest", "turns")},
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Stage":
        """Returns the stage that `to_json` stored."""
        return cls(**content)._replace(
            cursors=list(map(Cursor.from_json, content["cursors"])),
            sizes=tuple(content["sizes"]),
            taken=tuple(content["taken"]),
            phases=list(map(tuple, content["phases"])),
            rest=list(map(tuple, content["rest"])),
            turns=list(itertools.starmap(Turn, content["turns"])),
        )


class Mixing(NamedTuple):
    """How the user has asked for the sources to be mixed. `plan_phases` describes `strategy` and `weights`."""

    shuffle: bool
    strategy: Strategy = "concat"
    weights: Sequence[float] | None = None

    def phases_for(self, sizes: Counts) -> list[Counts]:
        """Returns the phases of a round over sources of these sizes."""
        return plan_phases(sizes, self.strategy, self.weights, self.shuffle)


class MixtureSampler:
    """Computes the row at any position of any epoch, without iterating over the earlier positions.

    Every epoch has `len(sampler)` positions. The same arguments produce the same rows in every process. A "place" is an
    index into the stream of the stage, from 0.

    Attributes:
        rows_per_epoch: The rows that each source contributes to a whole round.
    """

    def __init__(self, stage: Stage, seed: int, shuffle: bool) -> None:
        self.stage = stage
        self.seed = seed
        self.shuffle = shuffle
        sources = len(stage.cursors)
        self._rest, self._round = Phases(stage.rest, sources), Phases(stage.phases, sources)
        self.rows_per_epoch = list(self._round.counts)
        self._turn_places: list[int] = []
        self._turns: list[tuple[Phases, Counts]] = []  # the shares of each turn, and the rows drawn before that turn
        for turn in stage.turns:
            self._turns.append((Phases([endless_phase(turn.shares)], sources), self.counts_before(turn.place)))
            self._turn_places.append(turn.place)

    def __len__(self) -> int:
        return self.stage.length

    @property
    def has_constant_shares(self) -> bool:
        """Whether the sources have the same shares in every part of every epoch."""
        stage = self.stage
        return len(stage.phases) == 1 and stage.rest == stage.phases and not stage.turns

    def row_at(self, epoch: int, position: int) -> RowId:
        """Returns the row at a position of an epoch. Raises IndexError if the position is outside the epoch."""
        return self.nth_row(*self.draw_at(self._place_of(epoch, position)))

    def nth_row(self, source: int, draws: int) -> RowId:
        """Returns the row that the stage takes from a source after it has drawn `draws` rows from that source."""
        return RowId(source, self.stage.cursors[source].row(draws))

    def substitutes(self, epoch: int, position: int) -> Iterator[RowId]:
        """Yields the rows that may replace an unusable row at this position: all other rows of the same source.

        The seed, the epoch and the position fix the order of the substitutes.
        """
        source, draws = self.draw_at(self._place_of(epoch, position))
        key = derive_key(self.seed, "substitutes", epoch, position)
        yield from (RowId(source, row) for row in self.stage.cursors[source].substitutes(draws, key))

    def draw_at(self, place: int) -> tuple[int, int]:
        """Returns the source at a place, and the number of rows that the stage has drawn from that source before."""
        phases, offset, key_of, before = self._piece_at(place)
        source, earlier = phases.locate(offset, key_of)
        return source, before[source] + earlier

    def counts_before(self, place: int) -> Counts:
        """Returns the number of rows that the stage has drawn from each source before a place."""
        phases, offset, key_of, before = self._piece_at(place)
        return total_counts([before, phases.counts_before(offset, key_of)])

    def round_at(self, place: int) -> int:
        """Returns the number of the round that has this place."""
        return self.stage.round + (0 if place < self._rest.rows else 1 + (place - self._rest.rows) // self._round.rows)

    def start_of_round(self, number: int) -> int:
        """Returns the first place of a round, or 0 for the round in which the stage begins."""
        later = number - self.stage.round
        return self._rest.rows + (later - 1) * self._round.rows if later > 0 else 0

    def _place_of(self, epoch: int, position: int) -> int:
        if not 0 <= position < len(self):
            raise IndexError(f"position {position} is outside an epoch of {len(self)} rows")
        index = epoch * len(self) + position
        # No step trains on a position before the stage, but padding and the checks at start-up need a row there.
        return index - self.stage.start if index >= self.stage.start else index

    def _piece_at(self, place: int) -> tuple[Phases, int, KeyOf, Sequence[int]]:
        """Returns the turn or the round that has a place, the offset in it, its keys, and the rows drawn before it."""
        turn = bisect.bisect_right(self._turn_places, place) - 1
        if turn >= 0:
            phases, before = self._turns[turn]
            return phases, place - self._turn_places[turn], self._key_of("turn", self.stage.turns[turn].step), before
        number = self.round_at(place)
        key_of, later = self._key_of("mix", number), number - self.stage.round
        if not later:
            return self._rest, place, key_of, [0] * len(self.rows_per_epoch)
        before = tuple(
            rest + (later - 1) * whole for rest, whole in zip(self._rest.counts, self.rows_per_epoch, strict=True)
        )
        return self._round, place - self.start_of_round(number), key_of, before

    def _key_of(self, label: str, number: int) -> KeyOf:
        return lambda phase: derive_key(self.seed, label, number, phase) if self.shuffle else None
