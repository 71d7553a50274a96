"""Compares which rows are in each split. Where rows are drawn at random, only their number is compared."""

from collections import Counter
from collections.abc import Iterator, Sequence

from vlm_data_plugin.hosts.differences import Difference
from vlm_data_plugin.hosts.stock import StockSplits
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.types import Split

Components = Sequence[tuple[Split, MixtureComponent]]  # all the components of a run, each with its split

_SPLIT_NAMES: dict[Split, str] = {"train": "training", "eval": "evaluation"}


def split_problems(components: Components, stock: StockSplits) -> Iterator[str]:
    """Yields a sentence for each unexplained difference between the plugin's splits and stock's."""
    by_key = {component.key: component for _, component in components}
    miscounted = [component for key, component in by_key.items() if len(component.source) != stock.lengths[key]]
    for component in miscounted:
        here, there = len(component.source), stock.lengths[component.key]
        yield f"{component.name} has {here:,} rows with the plugin and {there:,} without."
    if stock.holds_out:
        yield from _leaks(components)
    if miscounted or _holds_out_repeats(components, stock):
        return  # the splits must differ in these cases, so comparing them adds nothing
    for split in _SPLIT_NAMES:
        yield from _problems_in(split, components, stock)


def split_differences(components: Components, stock: StockSplits) -> list[Difference]:
    """Returns the deliberate differences that the splits show, in the order in which `Difference` declares them."""
    met = set(stock.differences)
    if stock.sampled:
        met.add(Difference.ORDER)
    if _holds_out_repeats(components, stock):
        met.add(Difference.REPEATS)
    return [difference for difference in Difference if difference in met]


def _problems_in(split: Split, components: Components, stock: StockSplits) -> Iterator[str]:
    by_key = {component.key: component for _, component in components}
    # For each dataset, how many times the split takes each row.
    ours = {key: Counter[int]() for key in by_key}
    for component in _of_split(components, split):
        ours[component.key].update(_rows_of(component))
    theirs = {key: Counter(stock.rows.get((split, key), ())) for key in by_key}

    for key, component in by_key.items():
        if key not in stock.sampled and ours[key] != theirs[key]:
            yield _first_differing_row(component, split, ours[key], theirs[key])

    # LLaMA-Factory holds out a share of all the datasets together, so only their sum is fixed.
    sampled = [key for key in by_key if key in stock.sampled]
    groups = [sampled] if stock.holds_out else [[key] for key in sampled]
    for keys in groups:
        here = sum(ours[key].total() for key in keys)
        there = sum(theirs[key].total() for key in keys)
        if here != there:
            names = ", ".join(by_key[key].name for key in keys)
            yield (
                f"{_SPLIT_NAMES[split].capitalize()} takes {here:,} rows of {names} "
                f"with the plugin and {there:,} without."
            )


def _holds_out_repeats(components: Components, stock: StockSplits) -> bool:
    """Returns whether rows are held out of repeated data. Stock then counts the copies when it sizes the split."""
    fingerprints = [component.source.fingerprint for component in _of_split(components, "train")]
    is_listed_twice = len(set(fingerprints)) < len(fingerprints)
    taken = Counter[str]()
    for (_, key), rows in stock.rows.items():
        taken[key] += len(rows)
    is_repeated = is_listed_twice or any(count > stock.lengths[key] for key, count in taken.items())
    return stock.holds_out and is_repeated


def _leaks(components: Components) -> Iterator[str]:
    """Yields a sentence for each pair of components in which the plugin both holds out and trains on the same rows."""
    for held_out in _of_split(components, "eval"):
        rows = set(_rows_of(held_out))
        for trained in _of_split(components, "train"):
            if trained.source.fingerprint != held_out.source.fingerprint:
                continue
            both = rows.intersection(_rows_of(trained))
            if both:
                yield f"{len(both):,} held-out rows also train, the first being {held_out.source.locate(min(both))}."


def _first_differing_row(component: MixtureComponent, split: Split, ours: Counter[int], theirs: Counter[int]) -> str:
    row = min((ours - theirs) + (theirs - ours))
    where = component.source.locate(row)
    return f"{where} is in {_SPLIT_NAMES[split]} {ours[row]} time(s) with the plugin and {theirs[row]} without."


def _of_split(components: Components, wanted: Split) -> list[MixtureComponent]:
    return [component for split, component in components if split == wanted]


def _rows_of(component: MixtureComponent) -> Iterator[int]:
    return (component.subset[index] for index in range(len(component.subset)))
