"""Collects the results of `check` as plain data, which the terminal report, the HTML page and `--json` all show."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from vlm_data_plugin.loader.ledger import line_of
from vlm_data_plugin.report.overlaps import count_duplicates, count_rows_sharing_media
from vlm_data_plugin.report.source_stats import ROWS_LISTED, SourceStats
from vlm_data_plugin.rows.stats import count_cut_answers

FORMAT = 1  # the version of the JSON format
PERCENTILES = (50, 95, 99, 100)

Summary = dict[str, Any]  # exactly what `--json` prints
SourceSummary = dict[str, Any]  # one item of a summary's `sources`


def summarise(
    sources: Sequence[SourceStats],
    *,
    limit: int,
    is_deep: bool,
    steps: int,
    ranks: int,
    why_it_stops: str | None,
    useful_shares: Mapping[str, float] | None,
) -> Summary:
    """Returns the report of `check` as a dictionary. docs/check.md describes each key.

    Args:
        sources: The statistics of every source of every split.
        limit: The maximum number of tokens in a row.
        is_deep: Whether all images were decoded.
        steps: The number of training steps in one epoch.
        ranks: The number of ranks that `steps` was computed for.
        why_it_stops: The result of `forecast.why_run_stops`.
        useful_shares: The result of `balance.useful_shares`.
    """
    training = [source for source in sources if source.split == "train"]
    rows_per_epoch = sum(source.rows_per_epoch for source in training)
    tokens_per_epoch = sum(_per_epoch(source, source.tokens) for source in training)
    source_summaries = [_summarise_source(source, rows_per_epoch, tokens_per_epoch) for source in sources]
    labels_per_epoch = sum(_per_epoch(source, source.labels) for source in training)
    is_sampled = any(source.checked and not source.identities.rows and source.tokens for source in sources)
    duplicates = count_duplicates([source.identities for source in sources])
    for source, summary, count in zip(sources, source_summaries, duplicates, strict=True):
        trains, trained = source.split == "train", [each.identities for each in training]
        share = _per_epoch(source, source.labels) / labels_per_epoch if trains and labels_per_epoch else None
        shared = None if trains or is_sampled else count_rows_sharing_media(source.identities, trained)
        summary |= {"share_of_tokens_in_loss": share, "duplicates": None if is_sampled else count}
        summary["rows_sharing_media_with_training"] = shared
    lengths = all_lengths(sources)
    first_skipped = [entry for source in sources for _, entry in source.first_skipped]
    return {
        "format": FORMAT,
        "deep": is_deep,
        "rows": sum(source.rows for source in sources),
        "checked": sum(source.checked for source in sources),
        "fitted": sum(sum(source["fitted"].values()) for source in source_summaries),
        "answers_cut": sum(source["answers_cut"] for source in source_summaries),
        "skipped": sum(sum(source["skipped"].values()) for source in source_summaries),
        "images": sum(round(source.images * source.scale) for source in sources),
        "images_under_half_scale": sum(round(source.blurred * source.scale) for source in sources),
        "training_would_stop": why_it_stops is not None,
        "why_training_would_stop": why_it_stops,
        "limit": limit,
        "lengths_that_keep_rows_whole": {f"{share}%": percentile(lengths, share) for share in PERCENTILES[1:]},
        "ranks": ranks,
        "steps_per_epoch": steps,
        "useful_share": useful_shares,
        "sources": source_summaries,
        "first_skipped": [line_of(entry) for entry in first_skipped[:ROWS_LISTED]],
    }


def all_lengths(sources: Sequence[SourceStats]) -> dict[int, float]:
    """Returns the number of rows of each length before fitting. Counts from a sample are scaled up to its source."""
    lengths: dict[int, float] = {}
    for source in sources:
        for length, count in source.lengths.items():
            lengths[length] = lengths.get(length, 0) + count * source.scale
    return lengths


def percentile(lengths: Mapping[int, float], share: int) -> int:
    """Returns the smallest length that `share` percent of the rows do not exceed, or 0 if there are no rows."""
    may_be_longer = sum(lengths.values()) * (100 - share) / 100
    for length in sorted(lengths, reverse=True):
        may_be_longer -= lengths[length]
        if may_be_longer < 0:
            return length
    return 0


def _summarise_source(source: SourceStats, rows_per_epoch: int, tokens_per_epoch: float) -> SourceSummary:
    """Returns one item of `sources`. `rows_per_epoch` and `tokens_per_epoch` are totals over all training sources."""

    def percentiles(lengths: Mapping[int, float]) -> dict[str, int]:
        return {f"p{share}": percentile(lengths, share) for share in PERCENTILES}

    def scaled_up(reasons: Counter[str]) -> dict[str, int]:
        return {reason: round(count * source.scale) for reason, count in reasons.most_common()}

    trains, scales = source.split == "train", source.host_scales
    return {
        "name": source.name,
        "split": source.split,
        "rows": source.rows,
        "checked": source.checked,
        "tokens": {
            "all": percentiles(source.lengths),
            "text": percentiles(source.text_lengths),
            "media": percentiles(source.media_lengths),
        },
        "fitted": scaled_up(source.fitted),
        "answers_cut": count_cut_answers(scaled_up(source.fitted)),
        "first_explained": line_of(source.first_explained) if source.first_explained else None,
        "skipped": scaled_up(source.skipped),
        "share_of_rows": source.rows_per_epoch / rows_per_epoch if trains else None,
        "share_of_tokens": _per_epoch(source, source.tokens) / max(tokens_per_epoch, 1) if trains else None,
        "host_image_scale": {"median": round(median(scales), 2), "smallest": round(min(scales), 2)} if scales else None,
    }


def _per_epoch(source: SourceStats, tokens: int) -> float:
    """Returns an estimate of the tokens that an epoch takes from the source, given the `tokens` of its checked rows.

    A skipped row counts as an average row, because another row of the same source replaces it.
    """
    usable = source.checked - source.skipped.total()
    return source.rows_per_epoch * tokens / max(usable, 1)
