"""What `check` found, as plain data. The terminal, the page and `--json` all show this."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from vlm_data_plugin.loader.ledger import line_of
from vlm_data_plugin.report.source_stats import ROWS_LISTED, SourceStats

FORMAT = 1
PERCENTILES = (50, 95, 99, 100)

Summary = dict[str, Any]


def summarise(
    sources: Sequence[SourceStats], *, limit: int, is_deep: bool, steps: int, ranks: int, why_it_stops: str | None
) -> Summary:
    """docs/check.md describes each key."""
    training = [source for source in sources if source.split == "train"]
    rows_per_epoch = sum(source.rows_per_epoch for source in training)
    tokens_per_epoch = sum(map(_tokens_per_epoch, training))
    described = [_describe(source, rows_per_epoch, tokens_per_epoch) for source in sources]
    lengths = all_lengths(sources)
    return {
        "format": FORMAT,
        "deep": is_deep,
        "rows": sum(source.rows for source in sources),
        "checked": sum(source.checked for source in sources),
        "fitted": sum(sum(source["fitted"].values()) for source in described),
        "skipped": sum(sum(source["skipped"].values()) for source in described),
        "images": sum(round(source.images * source.scale) for source in sources),
        "images_under_half_scale": sum(round(source.blurred * source.scale) for source in sources),
        "training_would_stop": why_it_stops is not None,
        "why_training_would_stop": why_it_stops,
        "limit": limit,
        "lengths_that_keep_rows_whole": {f"{share}%": percentile(lengths, share) for share in PERCENTILES[1:]},
        "ranks": ranks,
        "steps_per_epoch": steps,
        "sources": described,
        "first_skipped": [line_of(entry) for source in sources for _, entry in source.first_skipped][:ROWS_LISTED],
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
        left -= lengths[length]
        if left < 0:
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
