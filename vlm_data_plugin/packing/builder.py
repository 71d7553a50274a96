"""Makes one batch of packs in a worker, or measures rows for the packs to come.

A pack needs no substitute for a bad row. It just goes without.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from vlm_data_plugin.loader.scanner import Surveyor
from vlm_data_plugin.rows.attempts import RowAttempts
from vlm_data_plugin.rows.batch_builder import BatchBuilder, BatchResult, BatchTask, features_of
from vlm_data_plugin.types import Outcome
from vlm_data_plugin.workers.worker import Progress


class Measured(NamedTuple):
    epoch: int
    outcome: Outcome


@dataclass(frozen=True)
class PackBuilder:
    batches: BatchBuilder

    @property
    def surveyor(self) -> Surveyor:
        dataset = self.batches.dataset
        return Surveyor(dataset, dataset.measure, has_peers=self.batches.has_peers)

    def __call__(self, task: BatchTask | list[list[Measured]], progress: Progress) -> BatchResult | list[Measured]:
        if isinstance(task, BatchTask):
            return [Measured(task.epoch, outcome) for outcome, _ in self.surveyor(task, progress)]
        with self.batches.dataset.encoder.shortcuts():
            return self._make(task, progress)

    def _make(self, packs: list[list[Measured]], progress: Progress) -> BatchResult:
        dataset, has_peers = self.batches.dataset, self.batches.has_peers
        rows = [(number, row) for number, pack in enumerate(packs) for row in pack]
        plans = {
            RowAttempts(dataset, row.epoch, row.outcome.position, i, has_peers=has_peers): (number, row.outcome.tokens)
            for i, (number, row) in enumerate(rows)
            if row.outcome.tokens
        }
        batch = self._assemble(plans, progress)
        outcomes = [slot.outcome() for slot in plans] + [row.outcome for _, row in rows if not row.outcome.tokens]
        if batch is None:  # every rank must train on something
            epoch, first = rows[0][1]
            spare = self.batches.open(epoch, first.position, len(rows))
            if (batch := self._assemble({spare: (0, dataset.encoder.limit)}, progress)) is None:
                spare.give_up()
            outcomes = [spare.outcome(), *(outcome for outcome in outcomes if outcome.position != first.position)]
        return BatchResult(batch, outcomes)

    def _assemble(self, plans: dict[RowAttempts, tuple[int, int]], progress: Progress) -> Any:
        """`plans` has the pack of each slot, and the tokens that are kept for it there."""
        dataset = self.batches.dataset

        def fill(slot: RowAttempts) -> None:
            slot.fill(progress, partial(dataset.load, room=plans[slot][1]), plans)

        def arrange(slots: Sequence[RowAttempts]) -> list[Any]:
            packs: dict[int, list[RowAttempts]] = {}
            for slot in slots:
                packs.setdefault(plans[slot][0], []).append(slot)
            return [dataset.encoder.pack(features_of(pack)) for pack in packs.values()]

        return self.batches.assemble(list(plans), progress, fill, arrange)
