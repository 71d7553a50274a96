"""Whether a run would stop on its rows, by replaying its order against what `check` found of each.

The replay loads nothing, and has no rules of its own: it goes through RowAttempts and `Policy`, as training does.
"""

import itertools
import math
from collections.abc import Sequence

from tqdm import tqdm

from vlm_data_plugin.errors import LENGTH_REASONS, StreamError
from vlm_data_plugin.hosts.dry_run import DryRun
from vlm_data_plugin.loader.scanner import scan_rows
from vlm_data_plugin.report.source_stats import SourceStats, all_rows
from vlm_data_plugin.report.steps import Draw, Steps
from vlm_data_plugin.rows.attempts import RowAttempts
from vlm_data_plugin.rows.batch_builder import filler
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.policy import why_scores_would_mislead, why_split_stops_the_run
from vlm_data_plugin.rows.rare_datasets import SampleJudge, find_rare_components
from vlm_data_plugin.rows.row_loader import LoadOptions, Sample
from vlm_data_plugin.rows.row_visitor import RowVisitor
from vlm_data_plugin.rows.stats import RowStats
from vlm_data_plugin.sampling.mixture import RowId
from vlm_data_plugin.sampling.rank_slice import RankSlice
from vlm_data_plugin.types import Outcome, Row
from vlm_data_plugin.workers.task import Progress

# A longer run is followed for two epochs. By then its share of bad rows has settled.
_MOST_DRAWS = 2_000_000

_USABLE = Sample(Row(()), {}, tokens=1, tokens_before=1)


class _CheckedDataset(LazyDataset):
    """The same order, and for each row the fault that `check` found, or else a stand-in for its sample."""

    def __init__(self, dataset: LazyDataset, sources: Sequence[SourceStats]) -> None:
        vars(self).update(vars(dataset))
        self._sources = sources

    def is_usable(self, row: RowId) -> bool:
        return row.row not in self._sources[row.component].faults

    def load(self, row: RowId, epoch: int, position: int, options: LoadOptions) -> Sample:
        fault = self._sources[row.component].faults.get(row.row)
        if fault is None:
            return _USABLE
        raise type(fault)(*fault.args)


def why_run_stops(
    run: DryRun, steps: Steps | None, found: Sequence[Sequence[SourceStats]], ranks: int, workers: int
) -> str | None:
    """The message of each dataset that would stop it, or None. `found` has the sources of each of `run.datasets()`."""
    is_sampled = any(source.checked < source.rows for sources in found for source in sources)
    messages = []
    for (split, dataset), sources in zip(run.datasets(), found, strict=True):
        try:
            if split == "train" and steps and is_sampled:
                _estimate_training(dataset, sources, epochs=steps.in_all / max(steps.per_epoch, 1))
            elif split == "train" and steps:
                _replay_training(steps, sources, workers)
            elif run.evaluates and is_sampled:
                _review(dataset, _estimate(dataset, sources, epochs=1), is_whole_run=not run.trains)
            elif run.evaluates:
                rank_slice = RankSlice(run.eval_batch_size, ranks=max(ranks // run.peers, 1))
                _replay_evaluation(_CheckedDataset(dataset, sources), rank_slice, is_whole_run=not run.trains)
        except StreamError as error:
            messages.append(str(error))
    return "\n".join(messages) or None


def _replay_training(steps: Steps, sources: Sequence[SourceStats], workers: int) -> None:
    if not any(source.faults for source in sources):
        return
    dataset, stats = _CheckedDataset(steps.dataset, sources), RowStats()
    is_packed = bool(dataset.encoder.pack_length)
    if is_packed:
        _stop_on_any_long_row(dataset, sources)  # rows are measured far ahead of their steps
        _measure_unusable_rows(steps.dataset, sources, workers)

    problem = (
        None
        if dataset.in_process
        else SampleJudge(dataset)(find_rare_components(dataset), Progress(), itertools.count())
    )
    if problem:
        raise StreamError(f"In its first minutes: {problem}")

    def length_of(draw: Draw) -> int:
        row = dataset.sampler.row_at(*draw)
        return int(sources[row.component].packed_lengths[row.row])

    ranks = [steps.of_rank(rank_slice, length_of) for rank_slice in steps.rank_slices]
    for step in tqdm(range(1, steps.in_all + 1), "Following the run's order", delay=1):
        try:
            for batch in itertools.chain.from_iterable(map(next, ranks)):
                usable = [_try(dataset, draw, stats, substitutes=not is_packed) for draw in batch]
                if not any(usable):  # a batch of packs with no usable row takes a substitute after all
                    _try(dataset, batch[0], RowStats(), substitutes=True)
            _review(dataset, stats)
        except StreamError as error:
            raise StreamError(f"At step {step:,}: {error}") from None
        if stats.rows >= max(_MOST_DRAWS, 2 * len(dataset)):
            return


def _replay_evaluation(dataset: _CheckedDataset, rank_slice: RankSlice, is_whole_run: bool) -> None:
    rows, size, stats = len(dataset), rank_slice.batch_size, RowStats()
    needs_filler = False
    try:
        for start in range(0, rank_slice.batch_count(rows) * rank_slice.ranks * size, size):
            positions = range(start, min(start + size, rows))
            usable = [_try(dataset, Draw(0, position), stats, substitutes=False) for position in positions]
            needs_filler = needs_filler or not any(usable)
        if needs_filler:
            _fill(filler(dataset), may_stay_empty=False)
        _review(dataset, stats, is_whole_run)
    except StreamError as error:
        raise StreamError(f"At the first evaluation: {error}") from None


def _try(dataset: _CheckedDataset, draw: Draw, stats: RowStats, substitutes: bool) -> bool:
    """Counts what becomes of it, unless it is padding. Whether a row takes its place in the batch."""
    is_padding, position = divmod(draw.position, len(dataset))
    row = dataset.sampler.row_at(draw.epoch, position)
    if dataset.is_usable(row):
        if not is_padding:
            stats.count(Outcome(dataset.components[row.component].name, position, tokens=1))
        return True
    start = RowAttempts.in_training if substitutes else RowAttempts
    attempts = start(dataset, draw.epoch, position)
    _fill(attempts, may_stay_empty=not substitutes)
    if not is_padding:
        stats.count(attempts.outcome())
    return attempts.sample is not None


def _fill(attempts: RowAttempts, may_stay_empty: bool) -> None:
    attempts.fill(Progress())
    if not attempts.sample and not may_stay_empty:
        attempts.give_up()


def _review(dataset: LazyDataset, stats: RowStats, is_whole_run: bool = False) -> None:
    """`is_whole_run` is for the evaluation of a run that does not train."""
    problem = why_split_stops_the_run(dataset.policies, stats)
    if is_whole_run:
        problem = why_scores_would_mislead(dataset.policies, stats)
    if problem:
        raise StreamError(problem)


def _stop_on_any_long_row(dataset: LazyDataset, sources: Sequence[SourceStats]) -> None:
    for number, (source, policy) in enumerate(zip(sources, dataset.policies, strict=True)):
        for row, fault in source.faults.items():
            if policy.stops_at(fault):
                raise StreamError(policy.describe_long_row(dataset.locate(RowId(number, row)), fault))


def _measure_unusable_rows(dataset: LazyDataset, sources: Sequence[SourceStats], workers: int) -> None:
    """A row whose fault shows only when it is decoded has been given room in its pack by then."""
    rows = all_rows(dataset)
    positions = [position for source in sources for position in source.unusable_positions]
    for outcome, _ in scan_rows(RowVisitor.measuring(rows), positions, workers):
        row = rows.sampler.row_at(0, outcome.position)
        sources[row.component].packed_lengths[row.row] = outcome.tokens


def _estimate_training(dataset: LazyDataset, sources: Sequence[SourceStats], epochs: float) -> None:
    _review(dataset, _estimate(dataset, sources, epochs))
    for source in sources:
        if source.rows_per_epoch and source.tokens == 0:
            raise StreamError(f"No row in the sample of {source.name} is usable, so none could take another's place.")


def _estimate(dataset: LazyDataset, sources: Sequence[SourceStats], epochs: float) -> RowStats:
    """Scales the counts of a sample up to the run, as if each source's unusable rows were spread evenly through it."""
    _stop_on_any_long_row(dataset, sources)
    shares = []
    for source in sources:
        draws = source.rows_per_epoch * epochs
        stats = RowStats(rows=round(draws), longest_skipped=max(source.lengths, default=0))
        for reason, count in source.skipped.items():
            stats.skipped[reason] += math.ceil(draws * count / source.checked)
        for _, entry in source.first_skipped:
            if entry.reason in LENGTH_REASONS:
                stats.latest_long_row = str(entry)
            else:
                stats.latest_bad_row = str(entry)
        shares.append(RowStats(datasets={source.name: stats}))
    return RowStats.merge(shares)
