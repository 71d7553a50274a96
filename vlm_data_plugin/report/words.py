"""The findings of `check` in words."""

from collections.abc import Iterator, Mapping

from vlm_data_plugin.loader.ledger import Line
from vlm_data_plugin.report.summary import PERCENTILES, Summary
from vlm_data_plugin.types import Location

HEADINGS = [{50: "median", 100: "longest"}.get(share, f"{share}%") for share in PERCENTILES]


def for_terminal(summary: Summary) -> Iterator[str]:
    for source in summary["sources"]:
        sampled = f", estimated from {source['checked']:,}" * (source["checked"] < source["rows"])
        yield f"{source['name']} ({source['split']}): {source['rows']:,} rows{sampled}"
        if source["share_of_rows"] is not None:
            yield f"  mix      {source['share_of_rows']:.1%} of rows, {source['share_of_tokens']:.1%} of tokens"
        yield "  tokens " + "".join(f"{heading:>10}" for heading in HEADINGS)
        for kind, percentiles in source["tokens"].items():
            yield f"    {kind:<5}" + "".join(f"{tokens:>10,}" for tokens in percentiles.values())
        yield from (f"  {action:<8} {reasons(source[action])}" for action in ("fitted", "skipped"))
        yield ""
    if summary["first_skipped"]:
        yield "The first rows that would be skipped:"
        for line in summary["first_skipped"]:
            media = f" [{line['media']}]" if line.get("media", "") not in line["detail"] else ""
            yield f"  {place_of(line)}: {line['reason']}: {line['detail']}{media}"
        yield ""
    yield from verdict(summary)


def verdict(summary: Summary) -> Iterator[str]:
    about = "About " * (summary["checked"] < summary["rows"])
    yield (
        f"{about}{summary['fitted']:,} of {summary['rows']:,} rows would be fitted to the limit of "
        f"{summary['limit']:,} tokens, and {summary['skipped']:,} skipped."
    )
    if blurred := summary["images_under_half_scale"]:
        yield f"{about}{blurred:,} of {summary['images']:,} images and videos would lose over half of each side."
    if summary["training_would_stop"]:
        yield f"Training would stop on these. {' '.join(summary['why_training_would_stop'].splitlines())}"
    lengths = ", ".join(f"{length:,} for {share}" for share, length in summary["lengths_that_keep_rows_whole"].items())
    yield f"The limits that keep rows whole are {lengths}."
    if steps := summary["steps_per_epoch"]:
        yield f"An epoch is {steps:,} steps on {summary['ranks']} rank{'s' * (summary['ranks'] > 1)}."
    if not summary["deep"]:
        yield "Only the headers of images were read. --deep decodes them, and so finds files that are cut off."


def reasons(counts: Mapping[str, int]) -> str:
    listed = "; ".join(f"{reason}: {count:,}" for reason, count in counts.items())
    return f"{sum(counts.values()):,} ({listed})" if counts else "0"


def place_of(line: Line) -> Location:
    return Location(line["source"], line["row"], line.get("line"))
