"""The tasks that a worker runs: measuring rows, loading rows into a micro-batch, and visiting rows one by one."""

import copy
import itertools
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from vlm_data_plugin.errors import BadRow, Outage, Reason, StreamError
from vlm_data_plugin.media.faults import blaming_the_row
from vlm_data_plugin.media.finding import require_downloads
from vlm_data_plugin.plan.cost import Length
from vlm_data_plugin.plan.planner import MicroBatch
from vlm_data_plugin.rows.attempts import RowAttempts, begin_attempt
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.row_loader import LoadOptions, Sample
from vlm_data_plugin.sampling.permutation import permute
from vlm_data_plugin.storage.outages import with_retries
from vlm_data_plugin.types import Batch, BatchRow, Collate, Draw, Features, LoadedBatch, Outcome
from vlm_data_plugin.workers.task import NO_ATTEMPT, Progress

ROWS_PER_TASK = 32

_COLLATING = NO_ATTEMPT - 1  # the id of the attempt to collate a whole micro-batch
_FOR_EVALUATION = LoadOptions(transform=False)
_ROUGHLY = LoadOptions(decode=False, is_rough=True)


class MeasureTask(NamedTuple):
    """A request for the `Length` of each of `draws`.

    Attributes:
        draws: The rows to measure.
        is_exact: If True, each row is fitted and measured exactly, and an unusable row gets no substitute. If False,
            each row gets a rough count, and an unusable row has the length of its substitute.
        ahead: Later rows whose downloads can start now.
    """

    draws: Sequence[Draw]
    is_exact: bool
    ahead: Sequence[Draw] = ()


class LoadTask(NamedTuple):
    """A request for a `LoadedBatch`.

    Attributes:
        batch: The rows to load.
        ahead: Rows whose downloads can start now.
        samples: The `Length.sample` of each row that need not be loaded again.
    """

    batch: MicroBatch
    ahead: Sequence[Draw] = ()
    samples: Mapping[Draw, bytes] = {}


class Visit(NamedTuple):
    """The outcome of one position, and the result of the visitor's function for that row."""

    outcome: Outcome
    result: Any  # None if no row was usable


@dataclass(frozen=True)
class RowVisitor:
    """The pool's work that loads each row in a list of draws, and returns a `Visit` for each.

    Attributes:
        dataset: The dataset that the draws refer to.
        function: Is called with each usable row. It can reject the row by raising BadRow.
        options: How each row is loaded.
        substitutes: Whether an unusable row is replaced by another row, as in training.
    """

    dataset: LazyDataset
    function: Callable[[Sample], Any] = lambda sample: None
    options: LoadOptions = field(default_factory=LoadOptions)
    substitutes: bool = False

    @classmethod
    def measuring(cls, dataset: LazyDataset) -> "RowVisitor":
        """Returns a visitor that only measures lengths, and therefore decodes no images."""
        return cls(dataset, options=LoadOptions(decode=False))

    def __call__(self, draws: Sequence[Draw], progress: Progress) -> list[Visit]:
        self.dataset.start_downloads(draws)
        with self.dataset.encoder.shortcuts():
            return [self._visit(draw, index, progress) for index, draw in enumerate(draws)]

    def _visit(self, draw: Draw, index: int, progress: Progress) -> Visit:
        attempts = RowAttempts.at(self.dataset, draw, self.options, self.substitutes, index)
        while True:
            attempts.fill(progress)
            try:
                result = self.function(attempts.sample) if attempts.sample else None
                return Visit(attempts.outcome(), result)
            except BadRow as fault:
                attempts.reject(fault)


@dataclass(frozen=True)
class RowWork:
    """The pool's work for training and evaluation, which runs a `MeasureTask` or a `LoadTask`."""

    dataset: LazyDataset
    collate: Collate

    def __call__(self, task: MeasureTask | LoadTask, progress: Progress) -> dict[Draw, Length] | LoadedBatch:
        if isinstance(task, MeasureTask):
            return self._measure(task, progress)
        self.dataset.start_downloads(task.ahead)
        with self.dataset.encoder.shortcuts():
            return self._load_joined(task.batch, progress) if task.batch.sequences else self._load(task, progress)

    def _measure(self, task: MeasureTask, progress: Progress) -> dict[Draw, Length]:
        if task.is_exact:
            visits = RowVisitor.measuring(self.dataset)(task.draws, progress)
            lengths = [Length.of(visit.outcome, self.dataset.encoder) for visit in visits]
            return dict(zip(task.draws, lengths, strict=True))
        self.dataset.start_downloads([*task.draws, *task.ahead])
        with self.dataset.encoder.shortcuts():
            return {draw: self._rough_length(draw, index, progress) for index, draw in enumerate(task.draws)}

    def _rough_length(self, draw: Draw, index: int, progress: Progress) -> Length:
        """Returns the rough length of a row, or of its substitute if the row is unusable.

        An error that must stop the run is not raised here, but later by the step that loads the row.
        """
        attempts = RowAttempts.at(self.dataset, draw, _ROUGHLY, substitutes=True, index=index)
        try:
            attempts.fill(progress)
        except Outage:
            raise
        except StreamError:
            return Length(tokens=1, most=1, least=0)
        sample, encoder = attempts.sample, self.dataset.encoder
        if sample is None:
            return Length(tokens=1, most=1, least=0)

        def in_a_batch(longest: int) -> int:
            if not encoder.pads:
                return longest + sample.other_tokens
            padded = longest + -longest % encoder.pad_multiple
            return padded * max(encoder.sequences_per_row, len(sample.sequences))

        # The text is counted without its placeholders, so the tokens on both sides of each placeholder may merge.
        margin = len(sample.row.media)
        return Length(
            tokens=sample.tokens + sample.other_tokens,
            most=in_a_batch(max(sample.tokens + margin + encoder.added_tokens(sample.row), 1)),
            least=0 if sample.is_estimate else in_a_batch(sample.tokens - margin),
            kinds=frozenset(media.kind for media in sample.row.media),
            sample=_pickled(sample) if sample.is_finished and not attempts.is_substitute else None,
        )

    def _load(self, task: LoadTask, progress: Progress) -> LoadedBatch:
        """Loads and collates a micro-batch. An unusable row is replaced in training, and left out in evaluation."""
        planned = task.batch
        options, substitutes = _FOR_EVALUATION if planned.is_evaluation else LoadOptions(), not planned.is_evaluation
        wanted = [
            RowAttempts.at(self.dataset, draw, options, substitutes, index) for index, draw in enumerate(planned.draws)
        ]
        for attempts, draw in zip(wanted, planned.draws, strict=True):
            if draw in task.samples:
                attempts.start_with(pickle.loads(task.samples[draw]))
        batch = self._assemble(wanted, progress, may_leave_out=not substitutes)
        if batch is None:
            batch = self._assemble([filler(self.dataset, index=len(wanted))], progress)
        pairs = zip(wanted, planned.draws, strict=True)
        outcomes = [attempts.outcome() for attempts, draw in pairs if draw.position < len(self.dataset)]
        rows = [
            attempts.batch_row(origin)
            for attempts, origin in itertools.zip_longest(wanted, planned.origins)
            if attempts.sample
        ]
        return LoadedBatch(batch, outcomes, rows)

    def _load_joined(self, planned: MicroBatch, progress: Progress) -> LoadedBatch:
        """Loads a micro-batch in which several rows are packed into each sequence.

        An unusable row is left out of its sequence. No row may be longer than the length that was measured for it.
        """
        sequence_of: dict[RowAttempts, int] = {}
        for index, (draw, length) in enumerate(zip(planned.draws, planned.lengths, strict=True)):
            if not length.skipped:
                attempts = RowAttempts.at(self.dataset, draw, LoadOptions(token_budget=length.longest), index=index)
                sequence_of[attempts] = planned.sequences[index]

        rows: list[BatchRow] = []  # of the latest call of `join`, which is the call that made the batch

        def join(filled: Sequence[RowAttempts]) -> list[Any]:
            encoder, packs = self.dataset.encoder, dict[int, list[RowAttempts]]()
            for attempts in filled:
                packs.setdefault(sequence_of.get(attempts, 0), []).append(attempts)
            rows.clear()
            for pack in packs.values():
                order = encoder.order_in_pack([attempts.sample.tokens for attempts in pack if attempts.sample])
                rows.extend(pack[index].batch_row(follows_a_row=place > 0) for place, index in enumerate(order))
            return [encoder.pack(_features_of(pack)) for pack in packs.values()]

        batch = self._assemble(list(sequence_of), progress, may_leave_out=True, arrange=join)
        outcomes = [attempts.outcome() for attempts in sequence_of]
        outcomes += [length.skipped for length in planned.lengths if length.skipped]
        if batch is None:  # every rank must train on something, so the first row gets a substitute after all
            first = planned.draws[0]
            spare = RowAttempts.at(self.dataset, first, substitutes=True, index=len(planned.draws))
            batch = self._assemble([spare], progress, arrange=join)
            outcomes = [spare.outcome(), *(outcome for outcome in outcomes if outcome.position != first.position)]
        return LoadedBatch(batch, outcomes, rows)

    def _assemble(
        self,
        wanted: Sequence[RowAttempts],
        progress: Progress,
        *,
        may_leave_out: bool = False,
        arrange: Callable[[Sequence[RowAttempts]], list[Any]] | None = None,
    ) -> Batch | None:
        """Loads and collates rows, and repeats that for as long as the collator rejects some of the rows.

        Args:
            wanted: The attempts for each position of the micro-batch.
            progress: Reports each attempt to the pool.
            may_leave_out: Whether a position with no usable row is left out. Otherwise it stops the run.
            arrange: Makes the collator's input from the loaded rows. The default is one item for each row.

        Returns:
            The batch, or None if every position was left out.
        """

        def collate(filled: Sequence[RowAttempts], attempt_id: int) -> Batch:
            begin_attempt(progress, attempt_id)
            rows = partial(arrange or _features_of, filled)
            try:
                return with_retries(lambda: checked_batch(self.dataset, self.collate, rows()), reads_again=True)
            except BadRow:
                require_downloads(
                    [media.source for each in filled if each.sample for media in each.sample.row.all_media()]
                )
                raise

        attempt_id = _COLLATING
        while True:
            for attempts in wanted:
                attempts.fill(progress, wanted)
                if not attempts.sample and not may_leave_out:
                    attempts.give_up()
            filled = [attempts for attempts in wanted if attempts.sample]
            if not filled:
                return None
            try:
                return collate(filled, attempt_id)
            except BadRow as error:
                if _reject_culprits(filled, collate):
                    continue
                if attempt_id == NO_ATTEMPT:
                    raise self._cannot_share_a_batch(filled, error) from error
                # The pool may have rejected this attempt only because workers died during it, so try once more.
                attempt_id = NO_ATTEMPT

    def _cannot_share_a_batch(self, filled: Sequence[RowAttempts], error: BadRow) -> StreamError:
        rows = "; ".join(str(self.dataset.locate(attempts.row)) for attempts in filled)
        return StreamError(
            f"These rows are each usable, but the trainer cannot put them in one batch: {rows}.\n"
            f"{error}\nTo avoid this, use a batch size of 1 and turn packing off."
        )


def filler(dataset: LazyDataset, index: int = 0) -> RowAttempts:
    """Returns attempts that search the whole dataset for any usable row.

    Every rank must evaluate something, so this row fills an otherwise empty batch, and the caller gives it no weight.
    `index` is the row's number within its task.
    """
    # Search in a shuffled order, because a sorted file may have many unusable rows next to each other.
    others = (dataset.sampler.row_at(0, 1 + permute(number, len(dataset) - 1, 0)) for number in range(len(dataset) - 1))
    return RowAttempts(dataset, 0, 0, _FOR_EVALUATION, substitutes=others, index=index)


def checked_batch(dataset: LazyDataset, collate: Collate, rows: list[Any]) -> Batch:
    """Returns the collated rows. Raises BadRow if the collator fails, or if `Encoder.verify` rejects the batch."""
    with blaming_the_row(Reason.REJECTED_BY_COLLATOR):
        batch = collate(rows)
    dataset.encoder.verify(batch)
    return batch


def collate_alone(dataset: LazyDataset, collate: Collate, sample: Sample) -> None:
    """Collates one row by itself, and raises BadRow if the collator or `Encoder.verify` rejects that row."""
    # ms-swift leaves a row unencoded for generation.
    if not (isinstance(sample.features, Mapping) and "messages" in sample.features):
        checked_batch(dataset, collate, [copy.copy(sample.features)])


def _pickled(sample: Sample) -> bytes | None:
    try:
        return pickle.dumps(sample)
    except Exception:  # a script's encoder may return any object as features
        return None


def _features_of(filled: Sequence[RowAttempts]) -> list[Features]:
    """Returns shallow copies of the rows' features, because collators pop keys."""
    return [copy.copy(attempts.sample.features) for attempts in filled if attempts.sample]


def _reject_culprits(filled: Sequence[RowAttempts], collate: Callable[[Sequence[RowAttempts], int], Batch]) -> bool:
    """Collates each row alone, rejects the rows that fail, and returns whether any row failed."""
    for attempts in filled:
        try:
            collate([attempts], attempts.attempt_id)
        except BadRow as error:
            attempts.reject(error)
    return any(attempts.sample is None for attempts in filled)
