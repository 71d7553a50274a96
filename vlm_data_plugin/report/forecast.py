"""Predicts whether unusable rows would stop a run, by replaying the run's order against the results of `check`.

The replay loads no rows and has no rules of its own. It uses `RowAttempts` and `Policy`, as training does.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from tqdm import tqdm

from vlm_data_plugin.errors import LENGTH_REASONS, StreamError
from vlm_data_plugin.hosts.spec import RunSpec
from vlm_data_plugin.loader.scanner import scan_rows
from vlm_data_plugin.loader.work import RowVisitor, filler
from vlm_data_plugin.plan.cost import Length
from vlm_data_plugin.plan.planner import EvaluationPlanner, Measuring, Planner, PlannerState
from vlm_data_plugin.report.source_stats import SourceStats, all_rows
from vlm_data_plugin.report.steps import LazyLengths, Steps
from vlm_data_plugin.rows.attempts import RowAttempts
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.policy import RecentRows, why_scores_would_mislead, why_split_stops_the_run
from vlm_data_plugin.rows.rare_datasets import SampleJudge, find_rare_components
from vlm_data_plugin.rows.row_loader import LoadOptions, Sample
from vlm_data_plugin.rows.stats import RowStats
from vlm_data_plugin.sampling.mixture import RowId
from vlm_data_plugin.sampling.rank_slice import RankSlice
from vlm_data_plugin.types import Draw, Outcome, Row
from vlm_data_plugin.workers.task import Progress

# The replay ends after this many rows or after two epochs, whichever is more. By then the share of bad rows is stable.
_MOST_DRAWS = 2_000_000

_USABLE = Sample(Row(()), {}, tokens=1, tokens_before=1)


class _CheckedDataset(LazyDataset):
    """A dataset with the same order that loads nothing.

    `load` raises the error that `check` found for the row, or returns a dummy sample if the row is usable.
    """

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
    run: RunSpec, steps: Steps | None, found: Sequence[Sequence[SourceStats]], ranks: int, workers: int
) -> str | None:
    """Returns the error messages that would stop the run, one for each dataset, or None if the run would not stop.

    If `check` saw only a sample of the rows, the result is an estimate.

    Args:
        run: The run to predict.
        steps: The training steps, or None if the run has no training dataset.
        found: For each of `run.datasets()`, the statistics of its sources.
        ranks: The number of ranks of the run, on all nodes.
        workers: The maximum number of workers that measure rows.
    """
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
                rank_slice = RankSlice(run.schedule.eval_batch_size, ranks=max(ranks // run.peers, 1))
                _replay_evaluation(_CheckedDataset(dataset, sources), rank_slice, is_whole_run=not run.trains)
        except StreamError as error:
            messages.append(str(error))
    return "\n".join(messages) or None


def _replay_training(steps: Steps, sources: Sequence[SourceStats], workers: int) -> None:
    """Raises StreamError if the unusable rows in `sources` would stop training. The message says when."""
    if not any(source.faults for source in sources):
        return
    dataset, stats, recent = _CheckedDataset(steps.dataset, sources), RowStats(), RecentRows()
    planner = steps.planner
    if planner.measuring is Measuring.WHOLE_STEPS:  # balancing only moves rows within a step or a window of steps
        planner = Planner(planner.dataset, planner.rank_slice, planner.accumulation)
    if planner.measuring is Measuring.OWN_ROWS:
        _stop_on_any_long_row(dataset, sources)  # training measures rows long before their steps
        _measure_unusable_rows(steps.dataset, sources, workers)

    problem = (
        None
        if dataset.in_process
        else SampleJudge(dataset, "train", planner.substitutes)(
            find_rare_components(dataset), Progress(), itertools.count()
        )
    )
    if problem:
        raise StreamError(f"In the first minutes of the run: {problem}")

    def length_of(draw: Draw) -> Length:
        row = dataset.sampler.row_at(*draw)
        tokens = int(sources[row.component].row_lengths[row.row])
        return Length(tokens, tokens, tokens)

    ranks = [
        steps.follow(each, LazyLengths(lru_cache(maxsize=2**13)(length_of))) for each in steps.on_each_rank(planner)
    ]
    for step in tqdm(range(1, steps.in_all + 1), "Simulating the training steps", delay=1):
        counts = RowStats()
        try:
            for batch in itertools.chain.from_iterable(map(next, ranks)):
                usable = [_try(dataset, draw, counts, planner.substitutes) for draw in batch.draws]
                if not any(usable):  # a batch with no usable row always gets a substitute
                    _try(dataset, batch.draws[0], RowStats(), substitutes=True)
            stats = RowStats.merge([stats, counts])
            recent.add(counts)
            _review(dataset, stats, recent=recent)
        except StreamError as error:
            raise StreamError(f"At step {(step - 1) * steps.span + 1:,}: {error}") from None
        if stats.rows >= max(_MOST_DRAWS, 2 * len(dataset)):
            return


def _replay_evaluation(dataset: _CheckedDataset, rank_slice: RankSlice, is_whole_run: bool) -> None:
    """Raises StreamError if the unusable rows of `dataset` would stop the run at its first evaluation."""
    planners = [EvaluationPlanner(dataset, replace(rank_slice, rank=rank)) for rank in range(rank_slice.ranks)]
    stats, needs_filler = RowStats(), False
    try:
        for number, planner in itertools.product(range(planners[0].batches_per_epoch), planners):
            (batch,) = planner.plan(number, PlannerState(), {}).batches
            usable = [_try(dataset, draw, stats, substitutes=False) for draw in batch.draws]
            needs_filler = needs_filler or not any(usable)
        if needs_filler:
            _fill(filler(dataset), may_stay_empty=False)
        _review(dataset, stats, is_whole_run)
    except StreamError as error:
        raise StreamError(f"At the first evaluation: {error}") from None


def _try(dataset: _CheckedDataset, draw: Draw, stats: RowStats, substitutes: bool) -> bool:
    """Returns whether the drawn row or a substitute joins the batch. Counts the outcome, unless the draw is padding."""
    is_padding, position = divmod(draw.position, len(dataset))
    row = dataset.sampler.row_at(draw.epoch, position)
    if dataset.is_usable(row):
        if not is_padding:
            stats.count(Outcome(dataset.components[row.component].name, position, tokens=1))
        return True
    attempts = RowAttempts.at(dataset, draw, substitutes=substitutes)
    _fill(attempts, may_stay_empty=not substitutes)
    if not is_padding:
        stats.count(attempts.outcome())
    return attempts.sample is not None


def _fill(attempts: RowAttempts, may_stay_empty: bool) -> None:
    attempts.fill(Progress())
    if not attempts.sample and not may_stay_empty:
        attempts.give_up()


def _review(
    dataset: LazyDataset, stats: RowStats, is_whole_run: bool = False, recent: RecentRows | None = None
) -> None:
    """Raises StreamError if `stats` has enough unusable rows to stop the run.

    `is_whole_run` is true for the evaluation of a run that does not train.
    """
    problem = why_split_stops_the_run(dataset.policies, stats, recent=recent)
    if is_whole_run:
        problem = why_scores_would_mislead(dataset.policies, stats)
    if problem:
        raise StreamError(problem)


def _stop_on_any_long_row(dataset: LazyDataset, sources: Sequence[SourceStats]) -> None:
    """Raises StreamError if any row is too long and its dataset has `overflow: error`."""
    for number, (source, policy) in enumerate(zip(sources, dataset.policies, strict=True)):
        for row, fault in source.faults.items():
            if policy.stops_at(fault):
                raise StreamError(policy.describe_long_row(dataset.locate(RowId(number, row)), fault))


def _measure_unusable_rows(dataset: LazyDataset, sources: Sequence[SourceStats], workers: int) -> None:
    """Stores in `row_lengths` the length that the packer would measure for each unusable row.

    If an error shows only when a row is decoded, the packer has already reserved tokens for that row by then.
    """
    rows = all_rows(dataset)
    positions = [position for source in sources for position in source.unusable_positions]
    for outcome, _ in scan_rows(RowVisitor.measuring(rows), positions, workers):
        row = rows.sampler.row_at(0, outcome.position)
        sources[row.component].row_lengths[row.row] = dataset.encoder.tokens_in_pack(outcome)


def _estimate_training(dataset: LazyDataset, sources: Sequence[SourceStats], epochs: float) -> None:
    _review(dataset, _estimate(dataset, sources, epochs))
    for source in sources:
        if source.rows_per_epoch and source.tokens == 0:
            raise StreamError(
                f"No row in the sample of {source.name} is usable, so no row could replace a skipped row."
            )


def _estimate(dataset: LazyDataset, sources: Sequence[SourceStats], epochs: float) -> RowStats:
    """Returns a sample's counts scaled up to the run, assuming that unusable rows are spread evenly in each source."""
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
