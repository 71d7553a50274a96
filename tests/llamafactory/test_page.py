"""The pages that `check --html` and `report` write, in a real browser."""

import shutil

import pytest

from tests.support.data import chat, dialogue, photo, texts, write
from tests.support.warm import run_command, run_tool

MARKUP = "</td></blockquote><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\"><b>&amp;"


@pytest.mark.slow
def test_markup_in_rows_is_shown_as_text(job, tmp_path):
    from playwright.sync_api import sync_playwright

    rows = [dialogue(f"<image>{MARKUP}", MARKUP, images=[photo(tmp_path / "a.jpg", (760, 760))]), chat("a-1")]
    data = write(tmp_path / "<i>a.jsonl", [*rows, chat("a-2", images=[MARKUP])])
    assert run_tool(job(data, length=400), "check", "--html", tmp_path / "report.html")[0] == 1
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "This test needs Chromium."
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        assert (page.title(), page.locator("script, b, i").count(), len(requests)) == ("vlm-stream check", 0, 1)
        assert page.locator("blockquote").all_inner_texts()[:2] == [f"<image>{MARKUP}", MARKUP]
        assert MARKUP in page.locator("td").all_inner_texts()
        before, after, crop = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
        assert crop > before > after > 0
        assert page.locator("svg rect.over").count() == page.locator("svg rect.within").count() == 1


@pytest.mark.slow
def test_the_report_of_a_real_run_shows_its_rows_as_text_and_images(job, train, tmp_path):
    from playwright.sync_api import sync_playwright

    picture = photo(tmp_path / "a.jpg")
    rows = [dialogue(f"<image>{MARKUP}", f"{number * 7919} {MARKUP}", images=[picture]) for number in range(12)]
    data = write(tmp_path / "<i>a.jsonl", rows), texts(tmp_path, "b", 6)
    run = train(*data, step_seconds=None, settings={"learning_rate": 0})
    assert run_command(["report", str(run.out)], job(*data, out=run.out))[0] == 0
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((run.out / "vlm_stream" / "report.html").as_uri())
        assert (page.title(), page.locator("script, b, i").count(), len(requests)) == ("vlm-stream report", 0, 1)
        headings = [
            "Loss by dataset",
            "The mix as it was trained",
            "Waiting for data",
            "Memory",
            "Fitted and skipped rows",
        ]
        assert set(headings) < set(page.locator("h2").all_inner_texts())
        assert f"user: <image>{MARKUP}" in page.locator("blockquote").all_inner_texts()
        assert set(page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")) == {96}
        assert page.locator("section").first.locator("polyline").count() == 2
