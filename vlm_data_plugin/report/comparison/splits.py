"""Compares which rows are in each split, or how many where they are drawn at random."""

from collections import Counter
from collections.abc import Iterator, Sequence

from vlm_data_plugin.hosts.differences import Difference
from vlm_data_plugin.hosts.stock import StockSplits
from vlm_data_plugin.rows.component import MixtureComponent

Parts = Sequence[tuple[str, MixtureComponent]]  # each with its split

_SPLITS = {"train": "training", "eval": "evaluation"}


def split_problems(parts: Parts, stock: StockSplits) -> Iterator[str]:
    by_key = {part.key: part for _, part in parts}
    miscounted = [part for key, part in by_key.items() if len(part.source) != stock.lengths[key]]
    for part in miscounted:
        yield f"{part.name} has {len(part.source):,} rows here and {stock.lengths[part.key]:,} in stock."
    if stock.holds_out:
        yield from _leaks(parts)
    if miscounted or _holds_out_repeats(parts, stock):
        return
    for split, words in _SPLITS.items():
        ours = {key: Counter[int]() for key in by_key}
        for part in (part for each, part in parts if each == split):
            ours[part.key].update(_rows_of(part))
        theirs = {key: Counter(stock.rows.get((split, key), ())) for key in by_key}
        for key, part in by_key.items():
            if key not in stock.sampled and ours[key] != theirs[key]:
                yield _first_stray(part, words, ours[key], theirs[key])
        # LLaMA-Factory holds out a share of all the datasets together, so only their sum is fixed.
        drawn = [key for key in by_key if key in stock.sampled]
        for keys in [drawn] if stock.holds_out else [[key] for key in drawn]:
            here, there = (sum(rows[key].total() for key in keys) for rows in (ours, theirs))
            if here != there:
                names = ", ".join(by_key[key].name for key in keys)
                yield f"{words.capitalize()} takes {here:,} rows of {names} here, and {there:,} in stock."


def split_differences(parts: Parts, stock: StockSplits) -> list[Difference]:
    met = stock.differences | ({Difference.ORDER} if stock.sampled else set())
    met |= {Difference.REPEATS} if _holds_out_repeats(parts, stock) else set()
    return [difference for difference in Difference if difference in met]


def _holds_out_repeats(parts: Parts, stock: StockSplits) -> bool:
    """Stock then counts the copies when it sizes the validation split."""
    listed = [part.source.fingerprint for split, part in parts if split == "train"]
    taken = Counter[str]()
    for (_, key), rows in stock.rows.items():
        taken[key] += len(rows)
    is_repeated = len(set(listed)) < len(listed) or any(count > stock.lengths[key] for key, count in taken.items())
    return stock.holds_out and is_repeated


def _leaks(parts: Parts) -> Iterator[str]:
    for held in (part for split, part in parts if split == "eval"):
        rows = set(_rows_of(held))
        for part in (part for split, part in parts if split == "train"):
            if part.source.fingerprint == held.source.fingerprint and (both := rows.intersection(_rows_of(part))):
                yield f"{len(both):,} held-out rows also train, the first being {held.source.locate(min(both))}."


def _first_stray(part: MixtureComponent, split: str, ours: Counter[int], theirs: Counter[int]) -> str:
    row = min((ours - theirs) + (theirs - ours))
    return f"{part.source.locate(row)} is in {split} {ours[row]} time(s) here and {theirs[row]} in stock."


def _rows_of(part: MixtureComponent) -> Iterator[int]:
    return (part.subset[index] for index in range(len(part.subset)))
