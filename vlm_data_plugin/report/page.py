"""The findings of `check` as one page that loads nothing and runs nothing.

It is built as a tree of elements, so dataset text can only ever be text.
"""

import base64
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from vlm_data_plugin.log import printable
from vlm_data_plugin.report.examples import ExampleRow, Figure
from vlm_data_plugin.report.summary import Summary
from vlm_data_plugin.report.words import HEADINGS, place_of, reasons, verdict
from vlm_data_plugin.types import format_tokens

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_WIDTH, _HEIGHT, _MARGIN = 900, 200, 30
_BARS_PER_DOUBLING = 8


def render_page(summary: Summary, lengths: Mapping[int, float], longest: Sequence[ExampleRow]) -> str:
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("title", "vlm-stream check"),
        _tag("style", Path(__file__).with_name("page.css").read_text()),
    )
    skipped = [[place_of(row), row["reason"], row["detail"], row.get("media", "")] for row in summary["first_skipped"]]
    sections = {
        "Lengths before fitting": [_histogram(lengths, summary["limit"])] if lengths else [],
        "Sources": [_mix(summary["sources"]), _tokens(summary["sources"])],
        "The first rows that would be skipped": [_table(["Row", "Reason", "Detail", "Media"], skipped)] * bool(skipped),
        "The longest rows": list(map(_exhibit, longest)),
    }
    body = _tag("body", _tag("h1", "vlm-stream check"), *(_tag("p", line) for line in verdict(summary)))
    body.extend(_tag("section", _tag("h2", title), *content) for title, content in sections.items() if content)
    return "<!doctype html>\n" + tostring(_tag("html", head, body, lang="en"), "unicode", method="html")


def _tag(name: str, /, *content: object, **attributes: object) -> Element:
    element = Element(name, {key.strip("_").replace("_", "-"): str(value) for key, value in attributes.items()})
    element.text = printable("".join(str(item) for item in content if not isinstance(item, Element)))
    element.extend(item for item in content if isinstance(item, Element))
    return element


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Element:
    body = (_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows)
    return _tag("table", _tag("tr", *(_tag("th", heading) for heading in headings)), *body)


def _mix(sources: Sequence[Summary]) -> Element:
    def bar(share: float | None) -> object:
        return "" if share is None else _tag("div", f"{share:.1%}", class_="share", style=f"--share: {share:.1%}")

    rows = (
        [s["name"], s["split"], f"{s['rows']:,}", bar(s["share_of_rows"]), bar(s["share_of_tokens"])]
        + [reasons(s[action]) for action in ("fitted", "skipped")]
        for s in sources
    )
    return _table(["Source", "Split", "Rows", "Share of rows", "Share of tokens", "Fitted", "Skipped"], rows)


def _tokens(sources: Sequence[Summary]) -> Element:
    rows = (
        [f"{source['name']} ({source['split']})" * (kind == "all"), kind, *(f"{n:,}" for n in percentiles.values())]
        for source in sources
        for kind, percentiles in source["tokens"].items()
    )
    return _table(["Source", "Tokens", *HEADINGS], rows)


def _histogram(lengths: Mapping[int, float], limit: int) -> Element:
    """On a logarithmic axis, with a bar's edge on the limit."""
    limit = min(limit, 4 * max(lengths)) if limit >= 2**30 else limit  # there may be none
    bars: dict[int, float] = {}
    for length, rows in lengths.items():
        number = math.ceil(math.log2(length / limit) * _BARS_PER_DOUBLING)
        bars[number] = bars.get(number, 0) + rows
    first, last = min(*bars, 0) - 3, max(*bars, 0) + 3
    step, tallest = (_WIDTH - 2 * _MARGIN) / (last - first), max(bars.values())

    def x(number: float) -> float:
        return round(_MARGIN + (number - first) * step, 1)

    def shapes() -> Iterator[Element]:
        for number, rows in bars.items():
            height = max((_HEIGHT - _MARGIN) * rows / tallest, 2)
            tip = _tag("title", f"{rows:,.0f} rows of up to {limit * 2 ** (number / _BARS_PER_DOUBLING):,.0f} tokens")
            box = {"x": x(number - 1), "y": _HEIGHT - height, "width": step * 0.9, "height": height}
            yield _tag("rect", tip, class_="over" if number > 0 else "within", **box)
        for number in range(first - first % -_BARS_PER_DOUBLING, last + 1, _BARS_PER_DOUBLING):
            yield _tag("text", f"{limit * 2 ** (number / _BARS_PER_DOUBLING):,.0f}", x=x(number), y=_HEIGHT + 18)
        yield _tag("line", x1=x(first), x2=x(last), y1=_HEIGHT, y2=_HEIGHT)
        yield _tag("line", x1=x(0), x2=x(0), y1=18, y2=_HEIGHT, stroke_dasharray="4 3")
        yield _tag("text", "limit", x=x(0), y=12)

    label = "Rows by their length in tokens"
    return _tag("svg", *shapes(), viewBox=f"0 0 {_WIDTH} {_HEIGHT + _MARGIN}", role="img", aria_label=label)


def _exhibit(row: ExampleRow) -> Element:
    fate = f"{format_tokens(row.tokens_before)} tokens"
    fate += f", fitted to {row.tokens_after:,}: {', '.join(row.changes)}" if row.changes else ", kept whole"
    figures = _tag("div", *map(_figure, row.figures), class_="figures")
    excerpts = (_tag("blockquote", text) for text in row.excerpts)
    return _tag("article", _tag("h3", row.where), _tag("p", fate), *excerpts, figures)


def _figure(figure: Figure) -> Element:
    image = _tag("img", src=f"data:image/png;base64,{base64.b64encode(figure.png).decode()}", alt=figure.caption)
    return _tag("figure", image, _tag("figcaption", figure.caption))
