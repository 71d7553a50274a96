import re
from dataclasses import fields

import pytest

from tests.support.installs import ROOT
from vlm_data_plugin import Config
from vlm_data_plugin.hosts.differences import Difference

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_option_is_described():
    assert all(f"| `{field.name}` |" in (ROOT / "docs" / "options.md").read_text() for field in fields(Config))


def test_the_page_of_differences_has_the_list_that_compare_uses():
    rows = [f"| {each.label} | {each.host} | {each.ours} | {each.stock} |" for each in Difference]
    assert (ROOT / "docs" / "differences.md").read_text().splitlines()[-len(rows) - 1 :] == ["|---|---|---|---|", *rows]


def test_troubleshooting_quotes_the_plugins_real_messages():
    table = (ROOT / "docs" / "troubleshooting.md").read_text().partition("## Messages from the plugin")[2]
    source = re.sub(r'"\s+f?"', "", "".join(path.read_text() for path in ROOT.glob("vlm_data_plugin/**/*.py")))
    quoted = re.findall(r"^\| `([^`]+)`", table, re.MULTILINE)
    assert quoted
    assert [message for message in quoted if message not in source] == []
