import pytest

from tests.support.installs import ROOT


@pytest.mark.slow
def test_the_docs_table_is_what_the_survey_finds():
    from scripts.survey_plugins import table

    assert table() in (ROOT / "docs" / "fitting.md").read_text()
