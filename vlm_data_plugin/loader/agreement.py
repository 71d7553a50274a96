"""Exchanges reports between the ranks before each step, so that all ranks continue together or stop together."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.loader.outages import waiting_out_outages
from vlm_data_plugin.loader.ranks import Ranks
from vlm_data_plugin.loader.record_sample import digest_records
from vlm_data_plugin.loader.run_stats import RunStats
from vlm_data_plugin.plan.cost import Usage
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.policy import why_split_stops_the_run
from vlm_data_plugin.rows.stats import RowStats
from vlm_data_plugin.types import Outcome, Split


class LoadedRow(NamedTuple):
    """The part of an outcome that shows whether a peer loaded the same row at the same position."""

    tokens: int
    substitute: int | None  # the substitute's row number; its path is left out, since paths may differ between nodes
    fault: str | None


class RunPoint(NamedTuple):
    """Where one rank's loader is in the run. Ranks that disagree would repeat some rows and miss others.

    Attributes:
        rank: The rank that the loader was given.
        batch: The number of the step's first micro-batch, counted through the whole run.
        order: The digest of the run's order.
        plan: The digest of the step's plan if the step is balanced, and otherwise an empty string. It is None if the
            rank could not make a plan.
    """

    rank: int
    batch: int
    order: str
    plan: str | None = ""


class RankReport(NamedTuple):
    """What one rank sends to the other ranks in a review.

    Attributes:
        stats: The counts of the rank's rows since the last review.
        rows: The rows of this step, by position. It is empty unless the run has peers.
        point: Where the rank is in the run, or None outside training.
        share: The rank's part of the planner's state, or None outside training.
        failure: The message of the error that kept the rank from loading, if any.
        usages: The real and padded tokens of each micro-batch of this step, in training order.
        labels: The labels of this rank's rows, by the micro-batch that the rows were sampled into.
        row_count: The number of rows that this rank trains on in this step.
    """

    stats: RowStats
    rows: Mapping[int, LoadedRow]
    point: RunPoint | None
    share: Any
    failure: str | None
    usages: Sequence[Usage] = ()
    labels: Mapping[int | None, int] = {}
    row_count: int = 0


def review(
    stats: RunStats,
    split: Split,
    dataset: LazyDataset,
    outcomes: Sequence[Outcome] = (),
    *,
    failure: Exception | None = None,
    point: RunPoint | None = None,
    share: Any = None,
    usages: Sequence[Usage] = (),
    labels: Mapping[int | None, int] | None = None,
    row_count: int = 0,
    judges: bool = True,
) -> Sequence[RankReport]:
    """Adds up the counts of all ranks, and decides for all ranks whether the run continues.

    Every rank must call this function, because it runs an all-gather. A rank that has no process group judges only its
    own rows.

    Args:
        stats: Provides this rank's new counts, and is updated with the counts of all ranks.
        split: The split of the rows.
        dataset: The dataset of the rows.
        outcomes: The outcomes of the micro-batches that this rank has just loaded.
        failure: The error that kept this rank from loading, if any.
        point: Where this rank is in the run.
        share: This rank's part of the planner's state.
        usages: The real and padded tokens of each of this rank's micro-batches.
        labels: As in `RankReport`.
        row_count: As in `RankReport`.
        judges: Whether to check the share of skipped rows now. A dataset in strict mode is always checked.

    Returns:
        The report of each data-parallel rank.

    Raises:
        StreamError: On all ranks, if the run has to stop. A rank that has a `failure` raises that error instead.
    """
    ranks = stats.ranks
    rows = _rows_in(outcomes) if ranks.data_size < ranks.size else {}
    message = None if failure is None else str(failure) or repr(failure)
    own = RankReport(stats.take_unreviewed(split), rows, point, share, message, usages, labels or {}, row_count)
    reports = ranks.gather(own)
    leaders = ranks.of_leaders(reports)
    judged = stats.add(split, dataset, [report.stats for report in leaders])

    policies = [policy for policy in dataset.policies if judges or policy.is_strict]
    problem = _why_ranks_cannot_go_on(reports, ranks) or why_split_stops_the_run(
        policies, judged, stats.ledger_files, stats.recent if split == "train" else None
    )
    if problem:
        stats.summarise()
        stats.has_stopped_together = True
        raise failure or StreamError(problem)
    if judges:
        stats.advise(split, dataset)
    return leaders


def compare_records(ranks: Ranks, datasets: Sequence[LazyDataset]) -> None:
    """Checks that every rank has the same records in the same order, by comparing hashes of a sample.

    Every rank must call this function, because it runs an all-gather. Without a process group it does nothing.

    Raises:
        StreamError: On all ranks, if the copies of a dataset differ.
    """
    if ranks.size == 1 or not ranks.sees_all:
        return
    first, *others = ranks.gather(
        waiting_out_outages(partial(digest_records, datasets), datasets[0].config.outage_timeout)
    )
    for rank, digests in enumerate(others, 1):
        for (name, expected), (_, digest) in zip(first, digests, strict=False):
            if digest != expected:
                raise StreamError(
                    f"Ranks 0 and {rank} have different records in {name}, so the run would repeat some rows and "
                    "miss others. Give every node the same copy. If the copies have the same rows in the same "
                    "order, and differ only in text such as paths, set the option trust_row_order to true."
                )


def _rows_in(outcomes: Sequence[Outcome]) -> dict[int, LoadedRow]:
    rows = {}
    for outcome in outcomes:
        entry = outcome.entry
        if entry and entry.action == "skipped":
            substitute = entry.facts.get("substitute", {}).get("row")
            rows[outcome.position] = LoadedRow(outcome.tokens, substitute, str(entry))
        else:
            rows[outcome.position] = LoadedRow(outcome.tokens, None, None)
    return rows


def _why_ranks_cannot_go_on(reports: Sequence[RankReport], ranks: Ranks) -> str | None:
    """Returns a message if a rank has failed, if the ranks disagree on the run, or if peers loaded different rows."""
    for rank, report in enumerate(reports):
        if report.failure:
            return f"Loading failed on rank {rank}. {report.failure}"
    mistake = _mistake_in([report.point for report in reports if report.point])
    if mistake:
        return f"The ranks would repeat some rows and miss others: {mistake}"
    for rank, report in enumerate(reports):
        leader = ranks.leaders[ranks.data_ranks[rank]]
        difference = _difference({leader: reports[leader].rows, rank: report.rows})
        if difference:
            return (
                f"Ranks {leader} and {rank} share a batch, but did not load the same rows. {difference}\n"
                "Give every node the same files and enough memory, and resume."
            )
    return None


def _mistake_in(points: Sequence[RunPoint]) -> str | None:
    """Returns a description of the first disagreement between the ranks, or None if they agree."""
    if len(points) < 2:
        return None
    for rank, point in enumerate(points):
        if point.rank != rank:
            return f"the loader of rank {rank} was given rank={point.rank}. Give each loader the rank of its process."
        if point.order != points[0].order:
            return (
                f"ranks 0 and {rank} differ in their seed, their batch size or the rows of their datasets. "
                "Give all ranks the same seed, batch size and datasets."
            )
        if point.batch != points[0].batch:
            return (
                f"rank 0 is at batch {points[0].batch:,} of the run, and rank {rank} at batch {point.batch:,}. "
                "Call load_state_dict and set_epoch on every rank, and fetch the same batches on every rank."
            )
    for rank, point in enumerate(points[1:], 1):
        if point.plan is None or point.plan != points[0].plan:
            return (
                f"ranks 0 and {rank} do not agree on how to balance this step. Give all ranks the same options, "
                "and call load_state_dict on every rank or on none."
            )
    return None


def _difference(rows_by_rank: Mapping[int, Mapping[int, LoadedRow]]) -> str | None:
    """Describes how the rows of two peers differ, or returns None if the rows are the same.

    A row that only one peer could not use is reported in preference to any other difference.
    """
    positions = sorted({position for rows in rows_by_rank.values() for position in rows})
    difference = None
    for position in positions:
        found = {rank: rows.get(position) for rank, rows in rows_by_rank.items()}
        if len({(row.tokens, row.substitute) if row else None for row in found.values()}) == 1:
            continue
        for rank, row in found.items():
            if row and row.fault:
                return f"On rank {rank}, {row.fault}"
        difference = difference or f"They differ at position {position:,} of the epoch."
    return difference
