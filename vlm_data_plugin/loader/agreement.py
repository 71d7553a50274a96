"""What the ranks tell each other before each step, and whether they can all take it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.loader.outages import waiting_out_outages
from vlm_data_plugin.loader.ranks import Ranks
from vlm_data_plugin.loader.record_sample import digest_records
from vlm_data_plugin.loader.run_stats import RunStats
from vlm_data_plugin.plan.cost import Usage, total, usage_of_step
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.policy import why_split_stops_the_run
from vlm_data_plugin.rows.stats import RowStats
from vlm_data_plugin.types import Outcome, Split


class LoadedRow(NamedTuple):
    """Enough of an outcome to tell whether a peer has the same row at that position."""

    tokens: int
    substitute: int | None  # its number; its path may differ between nodes
    fault: str | None


class Place(NamedTuple):
    """Where a loader takes itself to be. Ranks that differ in this would repeat some rows and miss others."""

    rank: int
    batch: int  # through the whole run
    order: str  # a digest
    plan: str | None = ""  # a digest of this step's, if it is balanced; None if the rank could make none


class RankReport(NamedTuple):
    """One rank's part in a review."""

    stats: RowStats  # of its rows since the last review
    rows: Mapping[int, LoadedRow]  # of this step, by position; only where there are peers
    place: Place | None  # these two in training
    share: Any  # of the planner's position
    failure: str | None
    usages: Sequence[Usage] = ()  # of this step's micro-batches, in the order in which they will train


def review(
    stats: RunStats,
    split: Split,
    dataset: LazyDataset,
    outcomes: Sequence[Outcome] = (),
    *,
    failure: Exception | None = None,
    place: Place | None = None,
    share: Any = None,
    usages: Sequence[Usage] = (),
    judges: bool = True,
) -> list[Any]:
    """Has all ranks go on together or stop together. All ranks must call it, since it runs an all-gather.

    A rank that has no process group judges its own rows.

    Args:
        stats: Has this rank's new counts, and gets the counts of all ranks.
        split: The split of the rows.
        dataset: The dataset of the rows.
        outcomes: Of the micro-batches that this rank has just loaded.
        failure: What kept this rank from loading.
        place: Where this rank is in the run.
        share: This rank's part of the planner's position.
        usages: Of this rank's micro-batches.
        judges: Whether to judge the share of bad rows now. Strict mode always does.

    Returns:
        The `share` of each data-parallel rank.

    Raises:
        StreamError: On all ranks, if the run has to stop. A rank with a `failure` raises that.
    """
    ranks = stats.ranks
    rows = _rows_in(outcomes) if ranks.data_size < ranks.size else {}
    message = None if failure is None else str(failure) or repr(failure)
    reports = ranks.gather(RankReport(stats.take_unreviewed(split), rows, place, share, message, usages))
    leaders = ranks.of_leaders(reports)
    judged = stats.add(split, dataset, [report.stats for report in leaders])

    policies = [policy for policy in dataset.policies if judges or policy.is_strict]
    problem = _why_ranks_cannot_go_on(reports, ranks) or why_split_stops_the_run(policies, judged, stats.ledger_files)
    if problem:
        stats.summarise()
        stats.has_stopped_together = True
        raise failure or StreamError(problem)
    stats.usage = total([stats.usage, usage_of_step([report.usages for report in leaders])])
    if judges:
        stats.advise(split, dataset)
    return [report.share for report in leaders]


def compare_records(ranks: Ranks, datasets: Sequence[LazyDataset]) -> None:
    """Raises on all ranks unless their copies of these datasets have the same order. All ranks must call it."""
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
    """Returns a message if a rank has failed, if the ranks are not in the same run, or if peers have other rows."""
    for rank, report in enumerate(reports):
        if report.failure:
            return f"Loading failed on rank {rank}. {report.failure}"
    mistake = _mistake_in([report.place for report in reports if report.place])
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


def _mistake_in(places: Sequence[Place]) -> str | None:
    if len(places) < 2:
        return None
    for rank, place in enumerate(places):
        if place.rank != rank:
            return f"the loader of rank {rank} was given rank={place.rank}. Give each its own."
        if place.order != places[0].order:
            return (
                f"ranks 0 and {rank} differ in their seed, their batch size or the rows of their datasets. "
                "Give all of them the same."
            )
        if place.batch != places[0].batch:
            return (
                f"rank 0 is at batch {places[0].batch:,} of the run, and rank {rank} at batch {place.batch:,}. "
                "Call load_state_dict and set_epoch on every rank, and take the same batches on each."
            )
    for rank, place in enumerate(places):
        if place.plan is None or place.plan != places[0].plan:
            return (
                f"ranks 0 and {rank} do not agree on how to balance this step. Give all of them the same options, "
                "and call load_state_dict on every rank or on none."
            )
    return None


def _difference(rows_by_rank: Mapping[int, Mapping[int, LoadedRow]]) -> str | None:
    """A row that only one of them could not use, if there is one."""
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
