"""Formats the results of `check` as one HTML page."""

import base64
import math
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

from vlm_data_plugin.loader.ledger import Line
from vlm_data_plugin.report.examples import ExampleRow, Examples, Figure
from vlm_data_plugin.report.html import document, section, share_bar, table, tag
from vlm_data_plugin.report.summary import SourceSummary, Summary
from vlm_data_plugin.report.words import PERCENTILE_HEADINGS, details, findings, format_reasons, location_of, verdict
from vlm_data_plugin.types import Location, format_tokens

_WIDTH, _HEIGHT, _MARGIN = 900, 200, 30  # the size of the histogram
_BARS_PER_DOUBLING = 8
_NO_LIMIT = 2**30  # a length limit of this size or more means that there is no limit


def render_page(summary: Summary, lengths: Mapping[int, float], longest: Sequence[Examples]) -> str:
    """Returns the HTML of the report. A section with nothing to show is left out.

    Args:
        summary: The result of `summarise`.
        lengths: The number of rows of each length, before fitting.
        longest: The example rows of each source.
    """
    headline, *sentences = verdict(summary)
    body = tag("body", tag("p", tag("strong", headline), class_="verdict"))
    body.extend(tag("p", line) for line in (*sentences, *details(summary)))
    if lengths:
        body.append(section("Lengths before fitting", _histogram(lengths, summary["limit"])))
    body.append(section("Sources", _mix_table(summary["sources"]), _tokens_table(summary["sources"])))
    if summary["first_skipped"]:
        body.append(section("The first rows that would be skipped", _skipped_table(summary["first_skipped"])))
    for source, rows in longest:
        if rows:
            body.append(section(f"The longest rows of {source}", *(_example(where, row) for where, row in rows)))
    return document("vlm-stream check", body)


def _mix_table(sources: Sequence[SourceSummary]) -> Element:
    rows = [
        [
            source["name"],
            source["split"],
            f"{source['rows']:,}",
            share_bar(source["share_of_rows"]),
            share_bar(source["share_of_tokens"]),
            share_bar(source["share_of_tokens_in_loss"]),
            format_reasons(source["fitted"]),
            format_reasons(source["skipped"]),
            "; ".join(findings(source)),
        ]
        for source in sources
    ]
    shares = ["Share of rows", "Share of tokens", "Share of tokens in the loss"]
    return table(["Source", "Split", "Rows", *shares, "Fitted", "Skipped", "Notes"], rows)


def _tokens_table(sources: Sequence[SourceSummary]) -> Element:
    rows = []
    for source in sources:
        for kind, percentiles in source["tokens"].items():
            name = f"{source['name']} ({source['split']})" if kind == "all" else ""  # only the source's first line
            rows.append([name, kind, *(f"{tokens:,}" for tokens in percentiles.values())])
    return table(["Source", "Tokens", *PERCENTILE_HEADINGS], rows)


def _skipped_table(lines: Sequence[Line]) -> Element:
    rows = [[location_of(line), line["reason"], line["detail"], line.get("media", "")] for line in lines]
    return table(["Row", "Reason", "Detail", "Media"], rows)


def _histogram(lengths: Mapping[int, float], limit: int) -> Element:
    """Returns an SVG histogram of row lengths on a logarithmic axis.

    Each bar is numbered by its right edge, and edge 0 is at the length limit.
    """
    if limit >= _NO_LIMIT:
        limit = min(limit, 4 * max(lengths))
    bars: dict[int, float] = {}
    for length, rows in lengths.items():
        edge = math.ceil(math.log2(length / limit) * _BARS_PER_DOUBLING)
        bars[edge] = bars.get(edge, 0) + rows
    first, last = min(*bars, 0) - 3, max(*bars, 0) + 3
    bar_width = (_WIDTH - 2 * _MARGIN) / (last - first)
    tallest = max(bars.values())

    def x_at(edge: int) -> float:
        return round(_MARGIN + (edge - first) * bar_width, 1)

    def tokens_at(edge: int) -> str:
        return f"{limit * 2 ** (edge / _BARS_PER_DOUBLING):,.0f}"

    label = "Rows by their length in tokens"
    chart = tag("svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT + _MARGIN}", role="img", aria_label=label)
    for edge, rows in bars.items():
        height = max((_HEIGHT - _MARGIN) * rows / tallest, 2)
        tooltip = tag("title", f"{rows:,.0f} rows of up to {tokens_at(edge)} tokens")
        box = {"x": x_at(edge - 1), "y": _HEIGHT - height, "width": bar_width * 0.9, "height": height}
        chart.append(tag("rect", tooltip, class_="over" if edge > 0 else "within", **box))
    for edge in range(first, last + 1):
        if edge % _BARS_PER_DOUBLING == 0:
            chart.append(tag("text", tokens_at(edge), x=x_at(edge), y=_HEIGHT + 18))
    chart.append(tag("line", x1=x_at(first), x2=x_at(last), y1=_HEIGHT, y2=_HEIGHT))
    chart.append(tag("line", x1=x_at(0), x2=x_at(0), y1=18, y2=_HEIGHT, stroke_dasharray="4 3"))
    chart.append(tag("text", "limit", x=x_at(0), y=12))
    return chart


def _example(where: Location, row: ExampleRow) -> Element:
    outcome = f"fitted to {row.tokens_after:,}: {', '.join(row.changes)}" if row.changes else "kept whole"
    return tag(
        "article",
        tag("h3", where),
        tag("p", f"{format_tokens(row.tokens_before)} tokens, {outcome}"),
        *(tag("blockquote", text) for text in row.excerpts),
        tag("div", *map(_figure, row.figures), class_="figures"),
    )


def _figure(figure: Figure) -> Element:
    image = tag("img", src=f"data:image/png;base64,{base64.b64encode(figure.png).decode()}", alt=figure.caption)
    return tag("figure", image, tag("figcaption", figure.caption))
