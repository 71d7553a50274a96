"""The findings of `check` in words, for the terminal. The page shares some of them."""

from collections.abc import Iterator, Mapping

from vlm_data_plugin.errors import LENGTH_REASONS
from vlm_data_plugin.loader.ledger import Line
from vlm_data_plugin.log import counted
from vlm_data_plugin.report.summary import PERCENTILES, SourceSummary, Summary
from vlm_data_plugin.types import Location

_PERCENTILE_NAMES = {50: "median", 100: "longest"}
PERCENTILE_HEADINGS = [_PERCENTILE_NAMES.get(share, f"{share}%") for share in PERCENTILES]


def for_terminal(summary: Summary) -> Iterator[str]:
    """The whole report, line by line."""
    for source in summary["sources"]:
        yield from _source_lines(source)
        yield ""
    if summary["first_skipped"]:
        yield "The first rows that would be skipped:"
        for line in summary["first_skipped"]:
            media = line.get("media", "")
            suffix = "" if media in line["detail"] else f" [{media}]"
            yield f"  {location_of(line)}: {line['reason']}: {line['detail']}{suffix}"
        yield ""
    yield from conclusions(summary)


def _source_lines(source: SourceSummary) -> Iterator[str]:
    sampled = f", estimated from {source['checked']:,}" if source["checked"] < source["rows"] else ""
    yield f"{source['name']} ({source['split']}): {source['rows']:,} rows{sampled}"
    if source["share_of_rows"] is not None:
        yield f"  mix      {source['share_of_rows']:.1%} of rows, {source['share_of_tokens']:.1%} of tokens"
    yield "  tokens " + "".join(f"{heading:>10}" for heading in PERCENTILE_HEADINGS)
    for kind, percentiles in source["tokens"].items():
        yield f"    {kind:<5}" + "".join(f"{tokens:>10,}" for tokens in percentiles.values())
    if any(reason in source["skipped"] for reason in LENGTH_REASONS):
        yield "    (text and media leave out the rows that are skipped)"
    yield f"  fitted   {format_reasons(source['fitted'])}"
    if source["first_explained"]:
        yield f"           such as {location_of(source['first_explained'])}: {source['first_explained']['detail']}"
    yield f"  skipped  {format_reasons(source['skipped'])}"


def conclusions(summary: Summary) -> Iterator[str]:
    """The sentences about the run as a whole, which end the terminal's report and begin the page."""
    about = "About " if summary["checked"] < summary["rows"] else ""
    yield (
        f"{about}{summary['fitted']:,} of {summary['rows']:,} rows would be fitted to the limit of "
        f"{summary['limit']:,} tokens, and {summary['skipped']:,} skipped."
    )
    if summary["answers_cut"]:
        yield f"{about}{summary['answers_cut']:,} of the fitted rows would have their answer cut."
    blurred = summary["images_under_half_scale"]
    if blurred:
        yield f"{about}{blurred:,} of {summary['images']:,} images and videos would lose over half of each side."
    if summary["training_would_stop"]:
        why = " ".join(summary["why_training_would_stop"].splitlines())
        yield f"Training would stop on these. {why}"
    lengths = ", ".join(f"{length:,} for {share}" for share, length in summary["lengths_that_keep_rows_whole"].items())
    yield f"The limits that keep rows whole are {lengths}."
    if summary["steps_per_epoch"]:
        noun = "ranks" if summary["ranks"] > 1 else "rank"
        yield f"An epoch is {counted(summary['steps_per_epoch'], 'step')} on {summary['ranks']} {noun}."
    if summary["useful_share"]:
        shares = ", ".join(f"{share:.0%} with {mode}" for mode, share in summary["useful_share"].items())
        yield f"Of the tokens that the ranks compute or wait for, the useful share by `balance` is {shares}."
    if not summary["deep"]:
        yield "Only the headers of images were read. --deep decodes them, and so finds files that are cut off."


def format_reasons(counts: Mapping[str, int]) -> str:
    """Such as "3 (missing media: 2; no labels: 1)"."""
    if not counts:
        return "0"
    listed = "; ".join(f"{reason}: {count:,}" for reason, count in counts.items())
    return f"{sum(counts.values()):,} ({listed})"


def location_of(line: Line) -> Location:
    return Location(line["source"], line["row"], line.get("line"))
