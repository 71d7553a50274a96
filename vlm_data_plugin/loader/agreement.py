"""What the ranks tell each other before each step, and whether they can all take it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vlm_data_plugin.balancing.cost import Usage
from vlm_data_plugin.packing.packer import Window
from vlm_data_plugin.rows.stats import RowStats
from vlm_data_plugin.types import Outcome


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
    window: Window | None
    failure: str | None
    usages: Sequence[Usage] = ()  # of this step's micro-batches, in the order in which they will train


def rows_in(outcomes: Sequence[Outcome]) -> dict[int, LoadedRow]:
    rows = {}
    for outcome in outcomes:
        entry = outcome.entry
        if entry and entry.action == "skipped":
            substitute = entry.facts.get("substitute", {}).get("row")
            rows[outcome.position] = LoadedRow(outcome.tokens, substitute, str(entry))
        else:
            rows[outcome.position] = LoadedRow(outcome.tokens, None, None)
    return rows


def why_ranks_cannot_go_on(reports: Sequence[RankReport], peers: int) -> str | None:
    """The message, if one has failed, if they are not in the same run, or if peers do not have the same batch."""
    for rank, report in enumerate(reports):
        if report.failure:
            return f"Loading failed on rank {rank}. {report.failure}"
    mistake = _mistake_in([report.place for report in reports if report.place])
    if mistake:
        return f"The ranks would repeat some rows and miss others: {mistake}"
    for rank, report in enumerate(reports):
        leader = rank - rank % peers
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
