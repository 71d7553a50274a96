"""A fitted video has every frame that the host would have shown, the same way up and at its true time."""

import re
from importlib.util import find_spec
from typing import NamedTuple

import av
import pytest
import torch

from tests.support.data import chat, cut_by_stream_copy, flag, flag_frames, flag_video, photo, still_video, tags, write
from tests.support.encoders import load, parts
from tests.support.jobs import FAMILIES, HOST, IS_SWIFT_3
from tests.support.pages import page, prose
from vlm_data_plugin.errors import BadRow, OverlongRow

NO_LIMIT = 10**6
PATCH = {"qwen2_5_vl": 14, "qwen3_vl": 16}

row_settings = pytest.mark.skipif(HOST != "swift" or IS_SWIFT_3, reason="only ms-swift 4 has settings for one row")


class Seen(NamedTuple):
    sides: tuple  # of the red bar and of the blue one
    proportions: float
    times: list  # of each frame, by its green
    pixels: int  # of a frame


def seen(batch, family):
    """Puts the patches of each of Qwen-VL's videos back together."""
    patch, grids = PATCH[family], batch["video_grid_thw"]
    for (pairs, rows, columns), values in zip(
        grids.tolist(), batch["pixel_values_videos"].split(grids.prod(-1).tolist()), strict=True
    ):
        video = values.view(pairs, rows // 2, columns // 2, 2, 2, 3, 2, patch, patch).permute(5, 0, 6, 1, 3, 7, 2, 4, 8)
        red, green, blue = video.reshape(3, 2 * pairs, rows * patch, columns * patch)
        spread, mean = (0.5, 0.5) if family == "qwen3_vl" else (0.2613, 0.4578)
        times = (green.flatten(1).median(-1).values * spread + mean) * 255 / 250
        yield Seen((side_of(red), side_of(blue)), columns / rows, times.tolist(), rows * columns * patch**2)


def side_of(bar):
    edges = {"top": bar[:, 0], "bottom": bar[:, -1], "left": bar[:, :, 0], "right": bar[:, :, -1]}
    return max(edges, key=lambda name: edges[name].mean())


def timestamps(host, batch):
    return [float(time) for time in re.findall(r"<([\d.]+) seconds>", host.tokenizer.decode(batch["input_ids"][0]))]


def assert_same_view(ours, theirs):
    assert ours.sides == theirs.sides
    assert ours.proportions == pytest.approx(theirs.proportions, rel=0.6)  # a side may be only two patches
    assert ours.times == pytest.approx(theirs.times, abs=0.01)
    assert ours.pixels < theirs.pixels


def fitted_and_whole(host, record, limit):
    sample, batch = load(host, record, limit)
    assert sample.changes == ["media shrunk"]
    assert limit * 0.55 < sample.tokens <= limit
    return sample, batch, load(host, record, NO_LIMIT)[1]


@pytest.mark.parametrize(
    ("name", "size", "quarter_turns"),
    [
        ("phone.mp4", (320, 180), 1),
        ("upside down.mp4", (192, 288), 2),
        ("phone.mkv", (320, 180), 3),
        ("square.mp4", (224, 224), 0),
        ("strip.mp4", (640, 96), 0),
    ],
)
def test_any_size_is_fitted_the_same_way_up(models, tmp_path, name, size, quarter_turns):
    record = chat("a-0", videos=[flag_video(tmp_path / name, 8, size, quarter_turns, rate=2)])
    _, *batches = fitted_and_whole(parts(models, "qwen2_5_vl"), record, 400)
    (ours,), (theirs,) = (seen(batch, "qwen2_5_vl") for batch in batches)
    assert_same_view(ours, theirs)


@pytest.mark.parametrize("size", [(640, 128), (96, 900)])
def test_a_strip_is_fitted_though_its_smallest_sizes_are_refused(models, tmp_path, size):
    record = chat("a-0", videos=[flag_video(tmp_path / "a.mp4", 12, size, rate=2)])
    _, *batches = fitted_and_whole(parts(models, "qwen3_vl"), record, 700)
    (ours,), (theirs,) = (seen(batch, "qwen3_vl") for batch in batches)
    assert_same_view(ours, theirs)


@pytest.mark.parametrize("header", [{"start": 10}, {"muxing": {"live": "1"}}], ids=["starts late", "has no length"])
def test_a_header_that_does_not_tell_the_length_never_shortens_the_span(models, tmp_path, header):
    record = chat("a-0", videos=[flag_video(tmp_path / "a.mkv", 20, (224, 224), rate=2, **header)])
    try:
        (ours,) = seen(load(parts(models, "qwen2_5_vl"), record, 600)[1], "qwen2_5_vl")
    except BadRow:
        assert (HOST, header.keys()) == ("swift", {"muxing"})  # which its reader cannot open
    else:
        assert [ours.times[0], ours.times[-1]] == pytest.approx([0, 0.975], abs=0.03)


def test_a_video_with_coordinates_keeps_its_size_or_is_skipped(models, tmp_path):
    record = chat("a-0", videos=[flag_video(tmp_path / "a.mp4", 8, (560, 336), rate=2)])
    record["messages"][1]["content"] = "At (400, 300)."
    with pytest.raises(OverlongRow, match="pixel coordinates such as 400, 300"):
        load(parts(models, "qwen2_5_vl"), record, 400)


def test_a_pair_of_frames_goes_down_to_a_quarter_of_min_image_tokens(models, tmp_path):
    host, record = parts(models, "qwen2_5_vl"), chat("a-0", videos=[flag_video(tmp_path / "a.mp4", 20, (448, 448))])
    assert load(host, record, 400)[1]["video_grid_thw"].tolist() == [[20, 8, 8]]
    with pytest.raises(OverlongRow):
        load(host, record, 400, min_image_tokens=100)


@pytest.mark.parametrize("is_list", [False, True], ids=["file", "list of frames"])
def test_timestamps_are_those_of_the_whole_video(models, tmp_path, is_list):
    video = flag_frames(tmp_path, 40, (320, 256)) if is_list else flag_video(tmp_path / "a.mp4", 20, (320, 256))
    host = parts(models, "qwen3_vl")
    _, batch, whole = fitted_and_whole(host, chat("a-0", videos=[video]), 900)
    assert_same_view(*seen(batch, "qwen3_vl"), *seen(whole, "qwen3_vl"))
    assert timestamps(host, batch) == timestamps(host, whole)


def test_a_fitted_video_leaves_the_others_of_its_batch_as_they_are(models, tmp_path):
    host = parts(models, "qwen2_5_vl")
    records = [chat("a-0", videos=[flag_video(tmp_path / f"{span}.mp4", span, (224, 168))]) for span in (2, 12)]
    (small, alone), (fitted, shrunk) = (load(host, record, 400) for record in records)
    assert (small.changes, fitted.changes) == ([], ["media shrunk"])
    batch = host.collate([dict(small.features), dict(fitted.features)])
    for name in "video_grid_thw", "pixel_values_videos":
        assert batch[name].equal(torch.cat([alone[name], shrunk[name]]))


def test_a_screen_recording_stays_legible(models, tmp_path):
    host, screen = parts(models, "qwen2_5_vl"), page(prose(60), (336, 192), font_size=12)
    recording, clip = still_video(tmp_path / "a.mp4", screen, 8), flag_video(tmp_path / "b.mp4", 8, screen.size)
    assert load(host, chat("a-0", videos=[clip]), 300)[0].changes == ["media shrunk"]
    with pytest.raises(OverlongRow, match="print that would blur"):
        load(host, chat("a-0", videos=[recording]), 300)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "internvl", *["gemma4"] * ("gemma4" in FAMILIES)])
def test_a_video_that_cannot_fit_is_skipped_with_a_frame_limit_that_keeps_it(models, tmp_path, family):
    host, video = parts(models, family), flag_video(tmp_path / "a.mp4", 70, (224, 224), rate=2)
    if family == "gemma4" and not find_spec("torchcodec"):  # its processor reads files with nothing else
        video = flag_frames(tmp_path, 40, (224, 224))
    record = chat("a-0", videos=[video])
    with pytest.raises(OverlongRow) as skipped:
        load(host, record, 1000)
    suggestion = re.search(r"Setting (\w+) to (\d+) would keep it", skipped.value.detail)
    if HOST == "swift" and family != "qwen2_5_vl":  # these templates have no such limit
        assert not suggestion
        return
    assert suggestion[1] == ("FPS_MAX_FRAMES" if HOST == "swift" else "video_maxlen")
    with host.encoder.showing_at_most(int(suggestion[2])):
        assert load(host, record, 1000)[0].tokens <= 1000


@pytest.mark.skipif(HOST != "swift" or "qwen2_5_omni" not in FAMILIES, reason="only ms-swift 4 hears videos")
def test_a_fitted_video_keeps_its_audio(models, tmp_path, monkeypatch):
    monkeypatch.setenv("USE_AUDIO_IN_VIDEO", "1")
    monkeypatch.setenv("SWIFT_AUDIO_LOAD_BACKEND", "soundfile_pyav")
    record = chat("a-0", videos=[still_video(tmp_path / "a.mp4", flag((448, 336)), 6, has_audio=True)])
    _, batch, whole = fitted_and_whole(parts(models, "qwen2_5_omni"), record, 500)
    assert batch["video_grid_thw"][0, 0] == whole["video_grid_thw"][0, 0]
    assert batch["input_features"].equal(whole["input_features"])
    assert batch["input_features"].std() > 0


@row_settings
@pytest.mark.parametrize(
    "settings", [{"nframes": 16}, {"video_start": 4, "video_end": 15}, {"video_start": 7.3, "nframes": 12}], ids=str
)
def test_a_rows_own_settings_hold_for_each_of_its_videos(models, tmp_path, settings):
    videos = [flag_video(tmp_path / "a.mp4", 20, (480, 270)), flag_video(tmp_path / "b.mp4", 20, (200, 300))]
    host, record = parts(models, "qwen3_vl"), chat("a-0", videos=videos) | {"chat_template_kwargs": settings}
    _, batch, whole = fitted_and_whole(host, record, 1000)
    times = []
    for ours, theirs in zip(seen(batch, "qwen3_vl"), seen(whole, "qwen3_vl"), strict=True):
        assert_same_view(ours, theirs)
        times += [(first + second) / 2 * 20 for first, second in zip(ours.times[::2], ours.times[1::2], strict=True)]
    assert timestamps(host, batch) == pytest.approx(times, abs=0.5)


@row_settings
def test_a_template_that_ignores_a_segment_still_gets_the_whole_video(models, tmp_path):
    record = chat("a-0", videos=[flag_video(tmp_path / "a.mp4", 20, (96, 64))])
    host, bounded = parts(models, "internvl", "internvl2_5"), record | {"chat_template_kwargs": {"video_end": 3}}
    assert load(host, bounded, NO_LIMIT)[1]["pixel_values"].equal(load(host, record, NO_LIMIT)[1]["pixel_values"])
    with pytest.raises(OverlongRow, match="Setting VIDEO_SEGMENTS to 4 would keep it"):
        load(host, bounded, 1300)


def test_a_video_and_an_image_keep_half_of_the_limit_beside_a_long_answer(models, tmp_path):
    record = chat("a-0", images=[photo(tmp_path / "a.jpg", (700, 700))])
    record |= {"videos": [flag_video(tmp_path / "a.mp4", 20, (320, 180), rate=2)]}
    record["messages"][0]["content"] += "<video>"
    record["messages"][1]["content"] += " and more" * 900
    sample, batch = load(parts(models, "qwen2_5_vl"), record, 1000)
    assert sample.tokens == 1000
    assert 500 <= (batch["image_grid_thw"].prod() + batch["video_grid_thw"].prod()) / 4 < 650


@pytest.mark.slow_in_swift
def test_all_kinds_train(train, models, tmp_path):
    wide = flag_video(tmp_path / "wide.mp4", 8, (640, 360))
    videos = [flag_video(tmp_path / "square.mp4", 20, (224, 224)), flag_video(tmp_path / "phone.mp4", 8, (640, 360), 1)]
    videos += [flag_frames(tmp_path, 40, (224, 168)), wide, wide]
    rows = [chat(tag, videos=[video]) for tag, video in zip(tags("a", 5), videos, strict=True)]
    rows[3]["chat_template_kwargs"] = {"nframes": 16}
    rows[4]["chat_template_kwargs"] = {"video_start": 2, "video_end": 7}
    shared = {"shuffle": False, "env": {"PROBE_KEEP": "1"}}
    run = train(write(tmp_path / "a.jsonl", rows), length=600, step_seconds=None, **shared)
    assert run.tags() == tags("a", 5)
    assert [(line["action"], line["reason"]) for line in run.ledger()] == [("fitted", "media shrunk")] * 5
    for number, row in enumerate(rows):
        whole = load(parts(models, "qwen2_5_vl"), row, NO_LIMIT)[1]
        (ours,) = seen(torch.load(run.out / f"batch{number}.pt", weights_only=False), "qwen2_5_vl")
        assert_same_view(ours, *seen(whole, "qwen2_5_vl"))


def odd_container(folder, name):
    """Seconds 3 to 9 of a flag video of 12 seconds."""
    if name == "cut.mp4":
        return cut_by_stream_copy(flag_video(folder / "whole.mp4", 12, (96, 64), rate=25), folder / name, 3, 9)
    codec = {"a.wmv": "wmv2", "a.mpg": "mpeg2video"}.get(name, "libx264")
    muxing = {"fragments.mp4": "frag_keyframe", "live.mp4": "frag_keyframe+empty_moov"}
    with av.open(str(folder / name), "w", options={"movflags": muxing[name]} if name in muxing else {}) as container:
        stream = container.add_stream(codec, 25, {"g": "25"})
        stream.width, stream.height = 96, 64
        for number in range(75, 225):
            container.mux(stream.encode(av.VideoFrame.from_image(flag((96, 64), number / 300))))
        container.mux(stream.encode())
    return str(folder / name)


@pytest.mark.parametrize("name", ["cut.mp4", "fragments.mp4", "live.mp4", "a.ts", "a.wmv", "a.mpg"])
@pytest.mark.parametrize(
    "family",
    ["qwen3_vl", *(pytest.param(name, marks=pytest.mark.slow_in_swift) for name in ("qwen2_5_vl", "internvl"))],
)
def test_a_container_with_no_true_frame_count_is_shown_like_a_plain_one(models, tmp_path, family, name):
    host = parts(models, family)
    odd, plain = (
        load(host, chat("a-0", videos=[odd_container(tmp_path, each)]), NO_LIMIT)[1] for each in (name, "plain.mp4")
    )
    assert odd["input_ids"].equal(plain["input_ids"])
    if family in PATCH:
        assert next(seen(odd, family)).times == pytest.approx(next(seen(plain, family)).times, abs=0.02)


@row_settings
def test_asking_for_more_frames_than_there_are_is_named(models, tmp_path):
    record = chat("a-0", videos=[flag_video(tmp_path / "a.mp4", 2, (96, 64))])
    with pytest.raises(BadRow, match=r"nframes is 32, but .*a\.mp4 has only 10 frames"):
        load(parts(models, "qwen2_5_vl"), record | {"chat_template_kwargs": {"nframes": 32}}, NO_LIMIT)
