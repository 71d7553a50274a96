"""What a bad row leads to. Training obeys these rules, and `check` predicts with them.

An unusable row is replaced in training, and left out of an evaluation or a pack. Either way the ledger gets a line.
The run stops instead when:

- one row cannot be passed over (`why_row_stops_the_run`),
- no substitute is found for it (`is_search_hopeless`, `may_borrow_substitutes`), or
- too many rows of one split have been bad so far (`why_split_stops_the_run`).

A sound row that is skipped for its length never counts as bad.
"""

import math
from collections.abc import Sequence

from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import LENGTH_REASONS, OverlongRow, UnusableRow
from vlm_data_plugin.rows.stats import RowStats, commonest

MOST_ATTEMPTS = 1000  # in one search for a substitute

_FEWEST_BAD_ATTEMPTS = 20
_FEWEST_BAD_ROWS = 10


def why_row_stops_the_run(fault: UnusableRow, config: Config) -> str | None:
    """The next step for the user, or None if the run goes on. `config` is that of the row's dataset."""
    if isinstance(fault, OverlongRow) and config.overflow == "error":
        return "Raise the length limit, or set overflow to fit or skip."
    return None


def may_borrow_substitutes(share_of_mix: float, max_bad_fraction: float) -> bool:
    """Whether the other datasets stand in for one that has no usable row, since it could not end the run by count."""
    return share_of_mix < 1 and share_of_mix <= max_bad_fraction


def is_search_hopeless(faults: Sequence[UnusableRow], max_bad_fraction: float) -> bool:
    """Whether to try no more substitutes for a position whose rows have had these faults."""
    if len(faults) >= MOST_ATTEMPTS:
        return True
    bad = sum(fault.reason not in LENGTH_REASONS for fault in faults)
    return bad >= _FEWEST_BAD_ATTEMPTS and is_too_many(bad, len(faults), max_bad_fraction)


def why_split_stops_the_run(so_far: RowStats, max_bad_fraction: float, ledger: object = None) -> str | None:
    """The whole message, or None if the run goes on. `so_far` counts a row each time that it is drawn."""
    if not is_too_many(so_far.bad, so_far.rows, max_bad_fraction):
        return None
    if is_strict(max_bad_fraction):
        return (
            f"{so_far.latest_bad_row}\nThe run stops at the first bad row, as strict mode or max_bad_fraction=0 asks. "
            "Repair the row, or allow some."
        )
    repair = f"See {ledger}, then repair" if ledger else "Repair"
    return (
        f"{so_far.latest_bad_row}\n{so_far.bad:,} of the first {so_far.rows:,} rows were unusable, over "
        f"max_bad_fraction={max_bad_fraction:g}. Reasons: {commonest(so_far.bad_reasons)}. "
        f"{repair} the rows or raise max_bad_fraction."
    )


def is_strict(max_bad_fraction: float) -> bool:
    """Whether one bad row is too many, so that it takes no other rank's count to know."""
    return max_bad_fraction == 0


def is_too_many(bad: int, rows: int, max_bad_fraction: float) -> bool:
    """Three standard deviations over, so that a dataset within the limit is not stopped by an unlucky start."""
    if is_strict(max_bad_fraction):
        return bad > 0
    expected = rows * max_bad_fraction
    return bad >= _FEWEST_BAD_ROWS and bad > expected + 3 * math.sqrt(expected * (1 - max_bad_fraction))
