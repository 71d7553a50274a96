"""The configs of docs/recipes.md do what that page says. tests/llamafactory/test_slurm.py runs the last recipe."""

import pytest

from tests.support.data import chat, clip, dialogue, photo, write
from tests.support.pages import page, prose
from tests.support.recipes import recipe

pytestmark = pytest.mark.slow_in_swift


@pytest.fixture
def follow(train, tmp_path):
    def run(title, **datasets):
        files = [write(tmp_path / "run" / f"{name}.jsonl", rows) for name, rows in datasets.items()]
        fields = recipe(title)
        return train(*files, out=tmp_path / "run", settings=fields["settings"], env=fields.get("env", {}))

    return run


def lengths_by_tag(run):
    return {batch["tags"][-1]: batch["lengths"][0] for batch in run.batches()}


def test_pages_keep_their_size_beside_small_photos(follow, tmp_path):
    scan = str(tmp_path / "page.png")
    page(prose(500)).save(scan)
    pages = [chat("a-0", images=[scan]), chat("a-1", images=[scan, scan])]
    run = follow(
        "Documents and OCR", pages=pages, photos=[chat("b-0", images=[photo(tmp_path / "a.jpg", (1600, 1200))])]
    )
    lengths = lengths_by_tag(run)
    assert (lengths["b-0"] < 400, 2750 < lengths["a-0"] < 2900, 3900 < lengths["a-1"] <= 4096) == (True, True, True)
    assert [(line["row"], line["reason"]) for line in run.ledger()] == [(1, "media shrunk")]


def test_a_long_trajectory_keeps_its_first_actions_at_full_size(follow, tmp_path):
    screen = photo(tmp_path / "a.png", (1876, 1064))
    turns = [text for step in range(5) for text in ("<image>Next?", f"a-{step}: click(640, 360)")]
    run = follow("GUI agents", screens=[dialogue(*turns, images=[screen] * 5)])
    (batch,), (line,) = run.batches(), run.ledger()
    assert batch["tags"] == ["a-0", "a-1", "a-2"]
    assert f"[{3 * 1876 * 1064 // 14**2}, " in batch["tensors"]["pixel_values"]
    assert (line["reason"], line["media_dropped"], "sizes" in line) == ("turns dropped", 2, False)


def test_no_reasoning_trace_is_cut(follow):
    rows = [dialogue("Why?", f"a-{row}: " + "So, " * words + "the end.") for row, words in enumerate([2000, 20000, 9])]
    run = follow("Long reasoning", reasoning=rows)
    assert set(run.tags()) == {"a-0", "a-2"}
    assert all("the end." in batch["answers"][0] for batch in run.batches())
    assert [(line["row"], line["reason"]) for line in run.ledger()] == [(1, "too long")]


def test_a_long_video_gets_the_frame_limit_and_is_cached(follow, tmp_path):
    run = follow("Video", videos=[chat("a-0", videos=[clip(tmp_path / "a.mp4", 30, (640, 360), rate=3)])])
    assert 3500 < lengths_by_tag(run)["a-0"] <= 4096
    largest = max(path.stat().st_size for path in (run.out / "cache" / "frames").rglob("*") if path.is_file())
    assert 16 * 2**20 < largest <= 32 * 3 * 200704 + 1024
