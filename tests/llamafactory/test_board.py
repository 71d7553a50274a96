"""A run that is started from LlamaBoard, in a real browser."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.data import chat, tags, write
from tests.support.jobs import free_port

HOSTILE = "\n```\n<b id='leaked'>gone</b>.jpg"


@pytest.fixture
def board(job, tmp_path):
    """Its address, and the settings of a tiny run."""
    rows = [*map(chat, tags("a", 4)), chat("a-4", images=[HOSTILE])]
    made = job(write(tmp_path / "a.jsonl", rows), options={"max_bad_fraction": 1}, settings={"streaming": True})
    settings, port = json.loads(Path(made.arguments()[0]).read_text()), free_port()
    (made.out / "data").mkdir()
    shutil.copy(made.out / "dataset_info.json", made.out / "data")
    (made.out / "llamaboard_cache").mkdir()
    remembered = {"lang": "en", "last_model": "Custom", "path_dict": {"Custom": settings["model_name_or_path"]}}
    (made.out / "llamaboard_cache/user_config.yaml").write_text(json.dumps(remembered))
    env = {"GRADIO_SERVER_NAME": "127.0.0.1", "GRADIO_SERVER_PORT": str(port), "GRADIO_ANALYTICS_ENABLED": "False"}
    env |= {"BROWSER": "true"}  # or it would open one
    command = [made.bin / "llamafactory-cli", "webui"]
    with subprocess.Popen(command, env=made.environment() | env, cwd=made.out, start_new_session=True) as server:
        try:
            while server.poll() is None and not is_open(port):
                time.sleep(0.5)
            assert server.poll() is None
            yield f"http://127.0.0.1:{port}", settings
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def is_open(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.slow
def test_the_log_pane_has_our_first_line_our_warnings_and_the_summary(board):
    from playwright.sync_api import sync_playwright

    address, settings = board
    del settings["output_dir"]
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "This test needs Chromium."
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.set_default_timeout(60_000)
        page.route(lambda url: not url.startswith(address), lambda route: route.abort())  # such as web fonts
        page.goto(address)
        page.wait_for_function("[...document.querySelectorAll('input')].some(each => each.value.startsWith('train_'))")
        page.get_by_label("Dataset", exact=True).first.click()
        page.get_by_role("option", name="a", exact=True).click()
        page.keyboard.press("Escape")
        if not (extra := page.get_by_label("Extra arguments").first).is_visible():
            page.get_by_role("button", name="Extra configurations").first.click()
        extra.fill(json.dumps(settings | {"bf16": False, "plot_loss": False}))
        page.get_by_role("button", name="Start", exact=True).first.click()
        pane = page.locator(".prose:has(pre)", has_text="Finished.").or_(page.locator(".prose", has_text="Exit code"))
        text = pane.last.inner_text(timeout=240_000)
        for line in "No longer needed", "Loading lazily: 5 rows", "a.jsonl row 4", "Summary. train: 5 rows":
            assert line in text
        assert page.locator(".prose b").count() == 0
