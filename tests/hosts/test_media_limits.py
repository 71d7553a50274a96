"""Limits of pixels and frames for one dataset of a mix."""

from pathlib import Path

import pytest

from tests.support.data import chat, colourful_clip, flag_frames, photo, write
from tests.support.jobs import HOST

SWIFT = HOST == "swift"
# Ours, and the host's own name for the whole run.
NAMES = {
    "image_max_pixels": "MAX_PIXELS" if SWIFT else "image_max_pixels",
    "video_max_pixels": "VIDEO_MAX_PIXELS" if SWIFT else "video_max_pixels",
    "video_fps": "FPS" if SWIFT else "video_fps",
    "video_max_frames": "FPS_MAX_FRAMES" if SWIFT else "video_maxlen",
}
LOW = {"image_max_pixels": 40_000, "video_max_pixels": 140_000, "video_fps": 1, "video_max_frames": 4}
HIGH = {"image_max_pixels": 300_000, "video_max_pixels": 200_000, "video_fps": 3, "video_max_frames": 8}


def for_the_run(family, limits):
    if SWIFT and family == "internvl":
        return {"settings": {"max_pixels": limits["image_max_pixels"]}}
    given = {NAMES[name]: value for name, value in limits.items()}
    return {"env": {name: str(value) for name, value in given.items()}} if SWIFT else {"settings": given}


def own(path, limits):
    return {"per_dataset": {str(path) if SWIFT else path.stem: limits}}


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("qwen2_5_vl", marks=pytest.mark.slow_in_swift),
        *(pytest.param(family, marks=pytest.mark.slow) for family in ("qwen3_vl", "internvl")),
    ],
)
def test_each_dataset_gets_the_tensors_of_stock_at_its_limits(train, tmp_path, family):
    media = [{"images": [photo(tmp_path / "a.jpg", (900, 600))]}]
    has_video = not (SWIFT and family == "internvl")
    if has_video:
        media += [{"videos": [colourful_clip(tmp_path / f"{seconds}.mp4", seconds, (640, 360))]} for seconds in (2, 6)]
        media += [{"videos": [flag_frames(tmp_path, 4, (640, 360))]}]
    a, b = (write(tmp_path / f"{name}.jsonl", [chat(f"{name}-0", **each) for each in media]) for name in "ab")
    high = HIGH if has_video else {"image_max_pixels": HIGH["image_max_pixels"]}

    def stock(path, limits):
        """One at a time, since its table cannot hold both a path and a list of frames."""
        parts = [media[:-1], media[-1:]] if has_video else [media]
        files = [
            write(tmp_path / f"part{number}.jsonl", [chat(f"{path.stem}-0", **each) for each in part])
            for number, part in enumerate(parts)
        ]
        fields = {"plugin": False, "workers": 0, **shared, **for_the_run(family, limits)}
        return [batch for file in files for batch in train(file, **fields).tensors()]

    shared = {"family": family, "shuffle": False, "length": 8192}
    ours = train(a, b, options=own(Path(b), high), workers=1, **shared, **for_the_run(family, LOW))
    found, expected = ours.tensors(), stock(Path(a), LOW) + stock(Path(b), high)
    for batch in found + expected:
        batch.pop("video_metadata", None)  # no tensor, and the model does not read it
    assert found == expected
    assert ours.ledger() == []
    assert "does not match" not in ours.log


@pytest.mark.slow
@pytest.mark.skipif(not SWIFT, reason="LLaMA-Factory has these settings for every template")
def test_a_limit_that_the_template_does_not_have_is_refused(attempt, tmp_path):
    data = write(tmp_path / "a.jsonl", [chat("a-0")])
    run = attempt(data, family="internvl", options=own(Path(data), {"video_fps": 1}))
    assert run.status
    assert "has no setting for the size, the rate or the frames of a video" in run.log
