"""Builds HTML pages that have no scripts and load no other files.

A page is built as a tree of elements, so text from a dataset is always escaped and can never become markup.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from vlm_data_plugin.log import printable

_CONTENT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def document(title: str, body: Element) -> str:
    """Returns the HTML of a whole page."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_CONTENT_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Path(__file__).with_name("page.css").read_text()),
    )
    return "<!doctype html>\n" + tostring(tag("html", head, body, lang="en"), "unicode", method="html")


def tag(name: str, /, *content: object, **attributes: object) -> Element:
    """Returns an HTML element. Items of `content` that are elements become its children, and the rest its text.

    The attribute `class_` is written as `class`, and `aria_label` as `aria-label`.
    """
    element = Element(name, {key.strip("_").replace("_", "-"): str(value) for key, value in attributes.items()})
    element.text = printable("".join(str(item) for item in content if not isinstance(item, Element)))
    element.extend(item for item in content if isinstance(item, Element))
    return element


def section(title: str, *content: Element) -> Element:
    """Returns a section with a heading."""
    return tag("section", tag("h2", title), *content)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Element:
    """Returns a table. Each cell is text or an element."""
    element = tag("table", tag("tr", *(tag("th", heading) for heading in headings)))
    for row in rows:
        element.append(tag("tr", *(tag("td", cell) for cell in row)))
    return element


def share_bar(share: float | None) -> Element | str:
    """Returns a percentage on a bar of that length, or no text for None."""
    if share is None:
        return ""
    return tag("div", f"{share:.1%}", class_="share", style=f"--share: {share:.1%}")
