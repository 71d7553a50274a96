"""The model hears all the audio that an answer is about. The tests that need FFmpeg count as slow."""

import base64
import os
import subprocess
import zipfile

import pytest

from tests.support.data import chat, flag, photo, sound, still_video, write
from tests.support.jobs import FAMILIES, HOST

FULL = {"tuner_type": "full"} if HOST == "swift" else {}
with_omni = pytest.mark.skipif("qwen2_5_omni" not in FAMILIES, reason="this version of the host is not run with it")
in_swift = pytest.mark.skipif(HOST != "swift", reason="only ms-swift takes audio from a video")
slow_in_llamafactory = pytest.mark.slow if HOST == "llamafactory" else lambda test: test


def ffmpeg(*arguments):
    subprocess.run(["ffmpeg", "-loglevel", "error", *map(str, arguments)], check=True)
    return str(arguments[-1])


def packed(folder, path):
    with zipfile.ZipFile(folder / "media.zip", "w") as archive:
        archive.write(path, "member")
    return "media.zip/member"


def heard(run):
    """Returns the seconds and the loudest feature of the audio in each batch."""
    import torch

    batches = [torch.load(run.out / f"batch{step}.pt", weights_only=False) for step in range(len(run.batches()))]
    return [(int(each["feature_attention_mask"].sum()) / 100, float(each["input_features"].max())) for each in batches]


@slow_in_llamafactory
def test_audio_is_heard_whole_or_its_row_is_skipped(train, tmp_path):
    lengths = 5, 30, 45, 0.015, 0
    rows = [
        chat(f"a-{number}", audios=[sound(tmp_path / f"{number}.wav", each)]) for number, each in enumerate(lengths)
    ]
    data, shared = write(tmp_path / "a.jsonl", rows), {"family": "qwen2_audio", "shuffle": False, "settings": FULL}
    run = train(data, step_seconds=None, **shared)
    assert set(run.tags()) == {"a-0", "a-1"}
    assert [line["reason"] for line in run.ledger()] == ["too long", "empty audio", "empty audio"]
    assert "set cut_audio to true" in run.log
    cut = train(data, options={"cut_audio": True}, **shared)
    assert cut.tags()[2] == "a-2"
    assert (cut.ledger()[0]["action"], cut.ledger()[0]["reason"]) == ("fitted", "audio cut")


@pytest.mark.slow
def test_audio_in_an_archive_or_in_the_row_is_that_of_the_file(train, tmp_path):
    file = tmp_path / "a.m4a"
    ffmpeg("-i", sound(tmp_path / "a.wav", 2), file)
    sources = [
        str(file),
        packed(tmp_path, file),
        f"data:audio/mp4;base64,{base64.b64encode(file.read_bytes()).decode()}",
    ]
    run = train(
        write(tmp_path / "a.jsonl", [chat("a-0", audios=[each]) for each in sources]),
        family="qwen2_audio",
        settings=FULL,
    )
    assert run.ledger() == []
    assert run.tensors() == run.tensors()[:1] * 3


@pytest.mark.slow
def test_audio_has_its_true_length_or_is_known_to_be_cut_off(train, tmp_path):
    whole = sound(tmp_path / "a.wav", 10)
    quiet_end = "-af", "volume=enable='gt(t,1)':volume=0"
    files = [ffmpeg("-i", whole, *quiet_end, "-q:a", 2, "-write_xing", 0, tmp_path / "variable.mp3")]
    for suffix in "wav", "mp3", "flac":
        files.append(ffmpeg("-i", whole, tmp_path / f"cut.{suffix}"))
        os.truncate(files[-1], os.path.getsize(files[-1]) // 2)
    rows = [chat("a-0", audios=[file]) for file in files]
    rows.insert(1, chat("a-1", audios=[{"array": [0.1, -0.1] * 8000, "sampling_rate": 8000, "path": "gone.wav"}]))
    run = train(
        write(tmp_path / "a.jsonl", rows), family="qwen2_audio", shuffle=False, settings=FULL, env={"PROBE_KEEP": "1"}
    )
    assert [seconds for seconds, _ in heard(run)[:2]] == pytest.approx([10, 2], abs=0.15)
    assert [line["reason"] for line in run.ledger()] == ["truncated media"] * 3


@pytest.mark.slow
@in_swift
@with_omni
@pytest.mark.parametrize("backend", ["librosa", "soundfile_pyav"])
def test_a_video_is_heard_as_far_as_it_is_seen(train, tmp_path, backend):
    plain = still_video(tmp_path / "a.mp4", flag((112, 112)), 3, has_audio=True, rate=10)
    seconds = {
        plain: 3,
        packed(tmp_path, plain): 3,
        ffmpeg("-i", plain, "-c", "copy", tmp_path / "a.ts"): 3,
        ffmpeg("-ss", 1, "-i", plain, "-c", "copy", tmp_path / "cut.mp4"): 2,
        ffmpeg(
            "-i", plain, "-c:v", "copy", "-c:a", "pcm_s16le", "-af", "pan=stereo|c0=c0|c1=c0", tmp_path / "raw.mov"
        ): 3,
        ffmpeg(
            "-i", plain, "-itsoffset", 1, "-i", plain, "-map", "0:v", "-map", "1:a", "-c", "copy", tmp_path / "late.mkv"
        ): 4,
        still_video(tmp_path / "long.mp4", flag((448, 336)), 12, has_audio=True): 12,
    }
    rows = [chat("a-0", videos=[video]) for video in seconds]
    rows.append(rows[0] | {"chat_template_kwargs": {"video_start": 1, "video_end": 2.5}})
    rows.append(chat("a-1", videos=[still_video(tmp_path / "mute.mp4", flag((112, 112)), 3)]))
    env = {"USE_AUDIO_IN_VIDEO": "true", "SWIFT_AUDIO_LOAD_BACKEND": backend, "PROBE_KEEP": "1"}
    run = train(write(tmp_path / "a.jsonl", rows), family="qwen2_5_omni", length=2000, shuffle=False, env=env)
    lengths, levels = zip(*heard(run)[:-1], strict=True)
    assert lengths == pytest.approx([*seconds.values(), 1.5], abs=0.15)
    assert levels == pytest.approx([levels[0]] * len(levels), abs=0.1)
    own_lines = [line for line in run.ledger() if "substitute_for" not in line]
    assert [(line["row"], line["reason"]) for line in own_lines] == [(6, "media shrunk"), (8, "empty audio")]


@pytest.mark.slow
@with_omni
def test_omni_trains_on_audio_as_stock_does(train, tmp_path):
    one, two = sound(tmp_path / "one.wav", 2), sound(tmp_path / "two.wav", 40, 8000)
    rows = [
        chat("a-0", audios=[one]),
        chat("a-1", audios=[two, one]),
        chat("a-2", images=[photo(tmp_path / "a.jpg")], audios=[one]),
    ]
    rows = [{"images": []} | row for row in [*rows, chat("a-3", audios=[])]]
    data = write(tmp_path / "a.jsonl", rows)
    shared = {
        "family": "qwen2_5_omni",
        "shuffle": False,
        "step_seconds": None,
        "batch": 2,
        "options": {"balance": "none"},
    }
    ours, stock = train(data, command_line=True, **shared), train(data, plugin=False, **shared)
    assert ours.tags() == ["a-0", "a-1", "a-2", "a-3"]
    assert all("input_features" in batch for batch in ours.tensors())
    assert ours.tensors() == stock.tensors()
    assert ours.logged("loss") == pytest.approx(stock.logged("loss"), rel=1e-6)
    assert all(norm > 0 for norm in ours.logged("grad_norm"))
