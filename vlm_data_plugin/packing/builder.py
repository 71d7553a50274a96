"""The two tasks of a worker in a packed run: to measure rows, and to make a batch of packs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vlm_data_plugin.rows.attempts import RowAttempts
from vlm_data_plugin.rows.batch_builder import BatchBuilder, BatchResult, BatchTask, features_of
from vlm_data_plugin.rows.row_loader import LoadOptions
from vlm_data_plugin.rows.row_visitor import RowVisitor
from vlm_data_plugin.types import Batch, Outcome
from vlm_data_plugin.workers.task import Progress


class MeasuredRow(NamedTuple):
    """A position with its length after fitting, which is 0 if its row is unusable."""

    epoch: int
    outcome: Outcome


class PackTask(NamedTuple):
    """The packs of one batch."""

    packs: list[list[MeasuredRow]]


@dataclass(frozen=True)
class PackBuilder:
    """The pool's work: from a BatchTask to its MeasuredRows, and from a PackTask to a BatchResult.

    A pack gets no substitute for a bad row. It just goes without.
    """

    batches: BatchBuilder

    def __call__(self, task: BatchTask | PackTask, progress: Progress) -> list[MeasuredRow] | BatchResult:
        dataset = self.batches.dataset
        if isinstance(task, BatchTask):
            visits = RowVisitor.measuring(dataset)(task, progress)
            return [MeasuredRow(task.epoch, visit.outcome) for visit in visits]
        with dataset.encoder.shortcuts():
            return self._build(task.packs, progress)

    def _build(self, packs: list[list[MeasuredRow]], progress: Progress) -> BatchResult:
        rows = [(number, row) for number, pack in enumerate(packs) for row in pack]
        pack_of = {self._attempts(row, index): number for index, (number, row) in enumerate(rows) if row.outcome.tokens}
        batch = self._assemble(pack_of, progress, may_leave_out=True)
        unusable = [row.outcome for _, row in rows if not row.outcome.tokens]
        outcomes = [attempts.outcome() for attempts in pack_of] + unusable
        if batch is None:  # every rank must train on something, so the first row gets a substitute after all
            epoch, first = packs[0][0]
            spare = self.batches.attempts_at(epoch, first.position, index=len(rows))
            batch = self._assemble({spare: 0}, progress, may_leave_out=False)
            outcomes = [spare.outcome(), *(outcome for outcome in outcomes if outcome.position != first.position)]
        return BatchResult(batch, outcomes)

    def _attempts(self, row: MeasuredRow, index: int) -> RowAttempts:
        options = LoadOptions(token_budget=row.outcome.tokens)
        return RowAttempts(self.batches.dataset, row.epoch, row.outcome.position, options, index=index)

    def _assemble(self, pack_of: dict[RowAttempts, int], progress: Progress, may_leave_out: bool) -> Batch | None:
        def arrange(filled: Sequence[RowAttempts]) -> list[Any]:
            packs: dict[int, list[RowAttempts]] = {}
            for attempts in filled:
                packs.setdefault(pack_of[attempts], []).append(attempts)
            return [self.batches.dataset.encoder.pack(features_of(pack)) for pack in packs.values()]

        return self.batches.assemble(list(pack_of), progress, may_leave_out=may_leave_out, arrange=arrange)
