"""What `check` found, as plain data. The terminal, the page and `--json` all show this."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from vlm_data_plugin.errors import LENGTH_REASONS
from vlm_data_plugin.loader.ledger import line_of
from vlm_data_plugin.report.source_stats import ROWS_LISTED, SourceStats
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.stats import is_too_many

FORMAT = 1
PERCENTILES = (50, 95, 99, 100)

Summary = dict[str, Any]


def summarise(
    sources: Sequence[SourceStats], dataset: LazyDataset, *, is_deep: bool, steps: int, ranks: int
) -> Summary:
    """`dataset` gives the limit and the options."""
    training = [source for source in sources if source.split == "train"]
    rows, tokens = sum(source.rows_per_epoch for source in training), sum(map(_tokens_per_epoch, training))
    described = [_describe(source, rows, tokens) for source in sources]
    fitted, skipped = (sum(sum(source[action].values()) for source in described) for action in ("fitted", "skipped"))
    too_long = [sum(source["skipped"].get(reason, 0) for reason in LENGTH_REASONS) for source in described]
    total, lengths = sum(source.rows for source in sources), all_lengths(sources)
    # A dataset with no usable row has no substitutes either.
    stops = is_too_many(skipped - sum(too_long), total, dataset.config.max_bad_fraction) or any(
        count and (source.overflow == "error" or (source.split == "train" and source.tokens == 0))
        for source, count in zip(sources, too_long, strict=True)
    )
    return {
        "format": FORMAT,
        "deep": is_deep,
        "rows": total,
        "checked": sum(source.checked for source in sources),
        "fitted": fitted,
        "skipped": skipped,
        "images": sum(round(source.images * source.scale) for source in sources),
        "images_under_half_scale": sum(round(source.blurred * source.scale) for source in sources),
        "training_would_stop": bool(stops),
        "limit": dataset.encoder.limit,
        "lengths_that_keep_rows_whole": {f"{share}%": percentile(lengths, share) for share in PERCENTILES[1:]},
        "ranks": ranks,
        "steps_per_epoch": steps,
        "sources": described,
        "first_skipped": [line_of(note) for source in sources for _, note in source.first_skipped][:ROWS_LISTED],
    }


def all_lengths(sources: Sequence[SourceStats]) -> dict[int, float]:
    """Rows by their length. A sampled source weighs as much as all its rows."""
    lengths: dict[int, float] = {}
    for source in sources:
        for length, count in source.lengths.items():
            lengths[length] = lengths.get(length, 0) + count * source.scale
    return lengths


def percentile(lengths: Counter[int] | dict[int, float], share: int) -> int:
    """The least length that so many in a hundred do not exceed."""
    left = sum(lengths.values()) * (100 - share) / 100
    for length in sorted(lengths, reverse=True):
        if (left := left - lengths[length]) < 0:
            return length
    return 0


def _describe(source: SourceStats, rows: int, tokens: float) -> Summary:
    lengths = {"all": source.lengths, "text": source.text_lengths, "media": source.media_lengths}
    trains = source.split == "train"
    return {
        "name": source.name,
        "split": source.split,
        "rows": source.rows,
        "checked": source.checked,
        "tokens": {kind: {f"p{p}": percentile(counts, p) for p in PERCENTILES} for kind, counts in lengths.items()},
        "fitted": {reason: round(count * source.scale) for reason, count in source.fitted.most_common()},
        "skipped": {reason: round(count * source.scale) for reason, count in source.skipped.most_common()},
        "share_of_rows": source.rows_per_epoch / rows if trains else None,
        "share_of_tokens": _tokens_per_epoch(source) / max(tokens, 1) if trains else None,
    }


def _tokens_per_epoch(source: SourceStats) -> float:
    """A skipped row counts as an average one, since a row of the same source takes its place."""
    return source.rows_per_epoch * source.tokens / max(source.checked - source.skipped.total(), 1)
