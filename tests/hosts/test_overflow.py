"""Over-long rows, with the model really running on them."""

import pytest

from tests.data import chat, clip, dialogue, photo, tags, write


@pytest.fixture
def data(tmp_path):
    small, large = photo(tmp_path / "small.jpg"), photo(tmp_path / "large.jpg", (760, 760))
    return write(
        tmp_path / "a.jsonl", [chat(tag, images=[large if i % 2 else small]) for i, tag in enumerate(tags("a", 24))]
    )


def test_fit_keeps_every_row_and_warns_once(train, data):
    run = train(data, length=300, batch=4, step_seconds=None)
    assert sorted(run.tags()) == sorted(tags("a", 24))
    assert sorted(line["row"] for line in run.ledger()) == list(range(1, 24, 2))
    assert all(270 <= line["tokens_after"] <= 300 < line["tokens_before"] for line in run.ledger())
    assert max(length for batch in run.batches() for length in batch["lengths"]) <= 300
    longest = max(line["tokens_before"] for line in run.ledger())
    assert run.log.count(f"A limit of {longest} would have kept them whole.") == 1
    assert run.summary()["train"]["reasons"] == {"fitted": {"media shrunk": 12}, "skipped": {}}


def test_skip_replaces_them_without_counting_them_as_bad(train, data):
    run = train(data, length=300, batch=4, options={"overflow": "skip"})
    assert set(run.tags()) == set(tags("a", 24)[::2])
    assert [line["reason"] for line in run.ledger()] == ["too long"] * 12


def test_error_names_the_row(attempt, data):
    run = attempt(data, length=300, shuffle=False, options={"overflow": "error"})
    assert run.status
    assert f"{data} row 1 (line 2): it has " in run.log


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "internvl"])
def test_a_long_clip_is_thinned(train, tmp_path, family):
    data = write(tmp_path / "a.jsonl", [chat("a-0", videos=[clip(tmp_path / "a.mp4", 30, (320, 240), rate=4)])])
    run = train(data, family=family, length=800, step_seconds=None)
    assert run.tags() == ["a-0"]
    assert 500 < run.batches()[0]["lengths"][0] <= 800


def test_pixel_coordinates_keep_their_image_whole_unless_overruled(train, tmp_path):
    boxed = dialogue("<image>Where?", "a-0: [10, 20, 300, 400]", images=[photo(tmp_path / "a.jpg", (760, 760))])
    data = write(tmp_path / "a.jsonl", [boxed, chat("a-1")])
    (line,) = train(data, length=300).ledger()
    assert (line["action"], line["reason"]) == ("skipped", "cannot be fitted")
    assert "pixel coordinates" in line["detail"]
    assert sorted(train(data, length=300, options={"coordinates": "relative"}).tags()) == ["a-0", "a-1"]
