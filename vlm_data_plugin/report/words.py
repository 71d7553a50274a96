"""Formats the results of `check` as text for the terminal. The HTML page reuses some of the sentences."""

from collections.abc import Iterator, Mapping

from vlm_data_plugin.errors import LENGTH_REASONS
from vlm_data_plugin.loader.ledger import Line
from vlm_data_plugin.log import counted
from vlm_data_plugin.report.summary import PERCENTILES, SourceSummary, Summary
from vlm_data_plugin.types import Location

_NOTICEABLE_SCALE = 0.85  # rounding to whole patches alone changes an image by less
_PERCENTILE_NAMES = {50: "median", 100: "longest"}
PERCENTILE_HEADINGS = [_PERCENTILE_NAMES.get(share, f"{share}%") for share in PERCENTILES]


def for_terminal(summary: Summary, is_verbose: bool) -> Iterator[str]:
    """Yields the lines of the report: the verdict, one line for each dataset, and with `is_verbose` the details."""
    yield from verdict(summary)
    yield ""
    yield from map(_dataset_line, summary["sources"])
    yield ""
    if not is_verbose:
        yield "Add --verbose for the lengths, the steps and more of the skipped rows."
        return
    for source in summary["sources"]:
        yield from _source_lines(source)
        yield ""
    if summary["first_skipped"]:
        yield "The first rows that would be skipped:"
        yield from (f"  {_describe_skipped(line)}" for line in summary["first_skipped"])
        yield ""
    yield from details(summary)


def verdict(summary: Summary) -> Iterator[str]:
    """Yields the sentences that begin the terminal's report and the page. The first says whether the run can train."""
    if summary["training_would_stop"]:
        yield "Training would stop on rows that it cannot use."
        yield from summary["why_training_would_stop"].splitlines()
    elif summary["skipped"]:
        yield "Training would run, but some rows would be skipped."
    else:
        yield "Training would run, and no row would be skipped."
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
    if summary["first_skipped"] and not summary["training_would_stop"]:
        yield f"The first skipped row is {_describe_skipped(summary['first_skipped'][0])}"
    if about:
        yield f"This is an estimate from {summary['checked']:,} rows."
    if not summary["deep"] and summary["images"]:
        yield "Only the headers of images were read. Add --deep to decode them, which finds truncated files."


def details(summary: Summary) -> Iterator[str]:
    """Yields the sentences about the lengths and the steps of the whole run."""
    lengths = summary["lengths_that_keep_rows_whole"]
    listed = ", ".join(f"{length:,} for {share} of the rows" for share, length in lengths.items())
    yield f"To keep rows whole, the length limit must be at least {listed}."
    if summary["steps_per_epoch"]:
        yield f"An epoch is {counted(summary['steps_per_epoch'], 'step')} on {counted(summary['ranks'], 'rank')}."
    if summary["useful_share"]:
        shares = ", ".join(f"{1 - share:.0%} with `balance: {mode}`" for mode, share in summary["useful_share"].items())
        yield f"The part of each step that goes to padding and to waiting for other ranks is {shares}."


def _dataset_line(source: SourceSummary) -> str:
    facts = [counted(source["rows"], "row")]
    if source["share_of_rows"] not in (None, 1):
        facts.append(f"{source['share_of_rows']:.1%} of the mix")
        if source["share_of_tokens_in_loss"] is not None:
            facts.append(f"{source['share_of_tokens_in_loss']:.1%} of the tokens in the loss")
    if source["tokens"]["all"]["p100"]:
        facts.append(f"up to {source['tokens']['all']['p100']:,} tokens long")
    facts += [f"fitted {format_reasons(source['fitted'])}", f"skipped {format_reasons(source['skipped'])}"]
    return f"{source['name']} ({source['split']}): {', '.join([*facts, *findings(source)])}"


def findings(source: SourceSummary) -> list[str]:
    """Returns a phrase for each weakness of a dataset that does not keep it from training."""
    found, scale = [], source["host_image_scale"]
    if source["duplicates"]:
        found.append(counted(source["duplicates"], "exact duplicate"))
    if source["rows_sharing_media_with_training"]:
        found.append(f"{counted(source['rows_sharing_media_with_training'], 'row')} with media that also trains")
    if scale and scale["smallest"] < _NOTICEABLE_SCALE:
        found.append(
            f"the trainer's pixel limit leaves {scale['median']:.0%} of each side of a typical image and "
            f"{scale['smallest']:.0%} at the least"
        )
    return found


def _describe_skipped(line: Line) -> str:
    media = line.get("media", "")
    suffix = "" if media in line["detail"] else f" [{media}]"
    return f"{location_of(line)}: {line['reason']}: {line['detail']}{suffix}"


def _source_lines(source: SourceSummary) -> Iterator[str]:
    sampled = f", estimated from {source['checked']:,}" if source["checked"] < source["rows"] else ""
    yield f"{source['name']} ({source['split']}): {source['rows']:,} rows{sampled}"
    if source["share_of_rows"] is not None:
        yield f"  mix      {source['share_of_rows']:.1%} of rows, {source['share_of_tokens']:.1%} of tokens"
    yield "  tokens " + "".join(f"{heading:>10}" for heading in PERCENTILE_HEADINGS)
    for kind, percentiles in source["tokens"].items():
        yield f"    {kind:<5}" + "".join(f"{tokens:>10,}" for tokens in percentiles.values())
    if any(reason in source["skipped"] for reason in LENGTH_REASONS):
        yield "    (the text and media lines do not include skipped rows)"
    yield f"  fitted   {format_reasons(source['fitted'])}"
    if source["first_explained"]:
        yield f"           such as {location_of(source['first_explained'])}: {source['first_explained']['detail']}"
    yield f"  skipped  {format_reasons(source['skipped'])}"


def format_reasons(counts: Mapping[str, int]) -> str:
    """Returns the total and the count for each reason, such as "3 (missing media: 2; no labels: 1)"."""
    if not counts:
        return "0"
    listed = "; ".join(f"{reason}: {count:,}" for reason, count in counts.items())
    return f"{sum(counts.values()):,} ({listed})"


def location_of(line: Line) -> Location:
    """Returns the location of the row that a ledger line is about."""
    return Location(line["source"], line["row"], line.get("line"))
