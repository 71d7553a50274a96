"""A video is decoded once, and what comes from the frame cache is what the host would have made."""

import copy
import os
import random
import shutil
from pathlib import Path

import av
import pytest
from PIL import ImageOps

from tests.hosts.test_packing import PACKING
from tests.support.data import chat, colourful_clip, flag_video, tags, write
from tests.support.encoders import load, parts
from tests.support.jobs import HOST, IS_SWIFT_3
from tests.support.probe.trainer_probe import digest
from vlm_data_plugin.media.frame_cache import NO_FRAME_CACHE, FrameCache
from vlm_data_plugin.media.video_reader import FrameReader
from vlm_data_plugin.storage.cache import Cache

NO_LIMIT = 10**6
IS_SWIFT = HOST == "swift"
QWEN = ("qwen2_5_vl",)
INTERNVL = ("internvl", "internvl2_5") if IS_SWIFT else ("internvl",)

swift_only = pytest.mark.skipif(not IS_SWIFT, reason="about ms-swift's readers")


class Rig:
    """Loads rows as the host would and as we do, and notes which library decodes a row's own files."""

    def __init__(self, models, folder, monkeypatch):
        self.models, self.folder, self.patch = models, folder, monkeypatch
        self.cache, self.decoders = FrameCache(Cache(str(folder / "cache"))), []
        self._note("pyav", FrameReader, "skim", lambda reader: str(folder) in reader._source)
        if IS_SWIFT:
            from decord.video_reader import VideoReader

            self._note("decord", VideoReader, "get_batch", lambda reader: True)

    def _note(self, library, owner, name, counts):
        def noting(reader, *args):
            self.decoders += [library] * counts(reader)
            return stock(reader, *args)

        stock = getattr(owner, name)
        self.patch.setattr(owner, name, noting)

    def batch(self, host, record, how="exact", limit=NO_LIMIT):
        self.patch.setattr(host.encoder, "decoding", how)
        self.patch.setattr(host.encoder, "untried_kinds", frozenset())
        self.patch.setattr(host.encoder if IS_SWIFT else host.encoder._decoder, "_frame_cache", self.cache)
        self.decoders.clear()
        with host.encoder.shortcuts():
            return digest(dict(load(host, record, limit)[1]))

    def as_stock(self, host, record):
        """The batch, and who decoded for it the first time. The second time, nobody does."""
        expected = self.batch(host, record, "host")
        assert self.batch(host, record) == expected
        decoders = list(self.decoders)
        assert self.batch(host, record) == expected
        assert self.decoders == []
        return expected, decoders

    def pixel_entries(self):
        return [path for path in self.folder.glob("cache/frames/*") if path.stat().st_size > 1000]


@pytest.fixture
def rig(models, tmp_path, monkeypatch):
    return Rig(models, tmp_path, monkeypatch)


@pytest.fixture
def row(tmp_path):
    return chat("a-0", videos=[colourful_clip(tmp_path / "a.mp4", 2, (352, 208))])


@pytest.mark.parametrize(
    "family", [QWEN, ("qwen3_vl",), pytest.param(INTERNVL, marks=pytest.mark.slow_in_swift)], ids=str
)
def test_a_cold_and_a_warm_cache_give_the_hosts_batch(rig, row, family):
    assert rig.as_stock(parts(rig.models, *family), row)[1] == ["pyav"]


def test_a_fitted_video_is_the_same_from_the_cache_and_no_blank_is_kept(rig, tmp_path):
    host, record = parts(rig.models, *QWEN), chat("a-0", videos=[colourful_clip(tmp_path / "a.mp4", 4, (352, 208))])
    expected, cold, warm = (rig.batch(host, record, how, limit=300) for how in ("host", "exact", "exact"))
    assert expected == cold == warm
    assert "pyav" not in rig.decoders  # decord still reads the header
    assert 1 <= len(rig.pixel_entries()) <= 2  # the fitted frames, and the whole if that was encoded to measure it


def test_a_replaced_file_is_decoded_again(rig, row, tmp_path):
    host, (path,) = parts(rig.models, *QWEN), row["videos"]
    other = colourful_clip(tmp_path / "b.mp4", 2, (352, 208), seed=1)
    for each in path, other:
        os.truncate(each, 2**19)
        os.utime(each, (0, 0))
    before, _ = rig.as_stock(host, row)
    shutil.copy2(other, path)
    assert rig.as_stock(host, row)[0] != before


def test_a_changed_setting_gets_its_own_frames(rig, row, monkeypatch):
    host = parts(rig.models, *QWEN)
    if IS_SWIFT:  # where it puts what the environment says
        from qwen_vl_utils import vision_process as owner

        changes = {"FPS": 3.0, "FPS_MAX_FRAMES": 2, "VIDEO_MIN_TOKEN_NUM": 16}
    else:
        owner, changes = host.encoder._processor, {"video_fps": 3.0, "video_maxlen": 2, "video_max_pixels": 9000}
    batches = [rig.as_stock(host, row)[0]]
    for name, value in changes.items():
        monkeypatch.setattr(owner, name, value)
        batches.append(rig.as_stock(host, row)[0])
    if IS_SWIFT and not IS_SWIFT_3:
        for settings in {"nframes": 4}, {"video_start": 1}, {"max_pixels": 20_000}:
            batches.append(rig.as_stock(host, row | {"chat_template_kwargs": settings})[0])
    assert len({batch["pixel_values_videos"] for batch in batches}) == len(batches)


def edit_host(monkeypatch, choice=None, pixels=None):
    """As a user's plugin might: changes how many frames are chosen, or what is done to them."""
    if IS_SWIFT:
        from qwen_vl_utils import vision_process

        if choice:
            monkeypatch.setattr(vision_process, "smart_nframes", lambda *args, **kwargs: choice())
        read = vision_process.VIDEO_READER_BACKENDS["decord"]

        def mirrored(settings):
            frames, *rest = read(settings)
            return frames.flip(-1), *rest

        if pixels:
            monkeypatch.setitem(vision_process.VIDEO_READER_BACKENDS, "decord", mirrored)
        return
    from llamafactory.data.mm_plugin import MMPluginMixin as Plugin

    if choice:
        monkeypatch.setattr(
            Plugin, "_get_video_sample_indices", lambda *args, **kwargs: sorted([0, 3, 6, 7 + choice()])
        )
    if pixels:
        monkeypatch.setattr(Plugin, "_preprocess_image", lambda self, image, **kwargs: ImageOps.mirror(image))


@pytest.mark.parametrize("changes_pixels", [False, True])
def test_what_is_drawn_at_random_is_the_hosts_draw_and_is_not_kept(rig, row, monkeypatch, changes_pixels):
    host = parts(rig.models, *(QWEN if IS_SWIFT else INTERNVL))
    edit_host(monkeypatch, lambda: 2 * random.randint(1, 6), changes_pixels)
    assert rig.batch(host, row) == rig.batch(host, row, "host")
    assert rig.pixel_entries() == []


def test_a_plugin_that_changes_pixels_is_not_served_the_plain_ones(rig, row, monkeypatch):
    host = parts(rig.models, *(QWEN if IS_SWIFT else INTERNVL))
    plain, _ = rig.as_stock(host, row)
    edit_host(monkeypatch, pixels=True)
    assert rig.batch(host, row) == rig.batch(host, row, "host") != plain


@swift_only
@pytest.mark.parametrize(
    "family", [QWEN, *(pytest.param(each, marks=pytest.mark.slow) for each in [("qwen3_vl",), INTERNVL])], ids=str
)
def test_both_sides_of_a_pair_share_one_decoding(rig, row, family):
    host, record = parts(rig.models, *family, pairs=True), row | {"rejected_response": "No."}
    rig.cache = NO_FRAME_CACHE
    assert rig.batch(host, record, "host") == rig.batch(host, record)
    assert rig.decoders == ["pyav"]


@swift_only
@pytest.mark.slow
def test_a_template_that_takes_every_frame_decodes_a_pair_once_and_keeps_nothing(rig, tmp_path, monkeypatch):
    from transformers import video_utils

    host, calls, stock = parts(rig.models, "internvl", pairs=True), [], video_utils.load_video
    record = chat("a-0", videos=[colourful_clip(tmp_path / "a.mp4", 1, rate=4)]) | {"rejected_response": "No."}
    expected = rig.batch(host, record, "host")
    monkeypatch.setattr(video_utils, "load_video", lambda *args, **kwargs: calls.append(1) or stock(*args, **kwargs))
    assert rig.batch(host, record) == expected
    assert (calls, rig.pixel_entries()) == ([1], [])


def damaged(path):
    content = bytearray(Path(colourful_clip(path)).read_bytes())
    with av.open(str(path)) as container:
        packet = list(container.demux(video=0))[12]
        content[packet.pos + packet.size // 2 : packet.pos + packet.size] = bytes(packet.size - packet.size // 2)
    path.write_bytes(content)
    return str(path)


BT709 = {"colorspace": 1, "color_primaries": 1, "color_trc": 1}
ODD_VIDEOS = {
    "BT.709": lambda path: colourful_clip(path, **BT709),
    "BT.2020": lambda path: colourful_clip(path, colorspace=9, color_primaries=9, color_trc=16),
    "full range": lambda path: colourful_clip(path, pix_fmt="yuvj420p", color_range=2),
    "narrow": lambda path: colourful_clip(path, size=(94, 62)),
    "4:4:4": lambda path: colourful_clip(path, pix_fmt="yuv444p"),
    "10 bits": lambda path: colourful_clip(path, pix_fmt="yuv420p10le"),
    "interlaced": lambda path: colourful_clip(path, options={"x264-params": "interlaced=1"}),
    "open GOP": lambda path: colourful_clip(path, options={"x264-params": "open-gop=1:b-adapt=0:scenecut=0"}),
    "HEVC": lambda path: colourful_clip(path, codec="libx265", options={"x265-params": "open-gop=0:log-level=none"}),
    "VP9": lambda path: colourful_clip(path, codec="libvpx-vp9"),
    "Matroska": lambda path: colourful_clip(path.with_suffix(".mkv")),
    "no index": lambda path: colourful_clip(path.with_suffix(".ts")),
    "turned": lambda path: flag_video(path, 3, (96, 64), 1),
    "upside down": lambda path: flag_video(path, 3, (96, 64), 2),
    "damaged": damaged,
}


QUICK = "BT.709", "open GOP", "no index", "upside down", "damaged"


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in ODD_VIDEOS]
)
def test_any_kind_of_video_gives_the_hosts_frames(rig, tmp_path, name):
    record = chat("a-0", videos=[ODD_VIDEOS[name](tmp_path / "a.mp4")])
    record |= {"chat_template_kwargs": {"min_pixels": 6000}} if IS_SWIFT else {}
    rig.as_stock(parts(rig.models, *QWEN), record)


@swift_only
@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 60))])
def test_frames_read_in_place_of_decord_are_its_frames(tmp_path, seed):
    import decord

    from vlm_data_plugin.hosts.swift.decord_video import DecordVideo

    chance = random.Random(seed)
    size, rate = (2 * chance.randint(24, 160), 2 * chance.randint(24, 90)), chance.choice([5, 24, 30])
    x264 = f"keyint={chance.randint(2, 40)}:bframes={chance.randint(0, 5)}:b-adapt=0:ref={chance.randint(1, 4)}"
    colours = chance.choice([{}, BT709, {"colorspace": 6}, {"pix_fmt": "yuvj420p"}])
    path = colourful_clip(tmp_path / "a.mp4", 3, size, rate, options={"x264-params": x264}, seed=seed, **colours)
    numbers = sorted(chance.choices(range(3 * rate), k=chance.randint(1, 12)))
    video = DecordVideo(path, path, NO_FRAME_CACHE)
    video.get_batch(numbers)
    expected = decord.VideoReader(path).get_batch(numbers).asnumpy()
    assert (NO_FRAME_CACHE.run_plan(path, lambda: video.plan(copy.copy, (), copy.copy)) == expected).all()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "internvl"])
def test_two_epochs_reach_the_model_as_in_stock(train, tmp_path, family):
    videos = [colourful_clip(tmp_path / f"{seed}.mp4", 2, (352, 208), 3, seed=seed) for seed in range(3)]
    data = write(tmp_path / "a.jsonl", [chat(tag, videos=[videos[n]]) for n, tag in enumerate(tags("a", 3))])
    shared = {"family": family, "shuffle": False, "settings": {"num_train_epochs": 2}}
    stock = train(data, plugin=False, workers=0, **shared)  # its workers can hang in PyAV's threads after the fork
    ours = train(data, **shared)
    assert "does not match" not in ours.log
    assert ours.tensors() == stock.tensors()
    assert bool(list(ours.out.glob("cache/frames/*"))) == ((HOST, family) != ("swift", "internvl"))


@pytest.mark.slow
@pytest.mark.parametrize("cache_frames", [True, False])
def test_packing_finds_what_it_measured_in_the_cache(train, tmp_path, cache_frames):
    videos = [colourful_clip(tmp_path / f"{seed}.mp4", 1, seed=seed) for seed in range(3)]
    data = write(tmp_path / "a.jsonl", [chat(tag, videos=[videos[n]]) for n, tag in enumerate(tags("a", 3))])
    options = {"cache_frames": cache_frames, "log_level": "debug"}
    run = train(data, family=(QWEN if IS_SWIFT else INTERNVL)[0], settings=PACKING, options=options)
    assert sorted(run.tags()) == tags("a", 3)
    assert [f"Cache hit for the frames of {video}" in run.log for video in videos] == [cache_frames] * 3
