"""The frame cache serves what was made for that very file and recipe, and keeps within its room."""

import os
import random
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

from tests.support.data import clip, cut_by_stream_copy
from vlm_data_plugin import BadRow, Config
from vlm_data_plugin.media import video_reader, video_writer
from vlm_data_plugin.media.frame_cache import FrameCache, Frames, RandomStateWatch
from vlm_data_plugin.media.render import as_path
from vlm_data_plugin.media.video_reader import probe_video
from vlm_data_plugin.storage import cache as cache_module
from vlm_data_plugin.storage.cache import Cache


class Maker:
    """Asks a cache for 900 bytes of frames, which differ each time that they are made."""

    def __init__(self, folder, limit=2**30):
        self.folder, self.made = folder / "cache", 0
        self.cache = Cache(str(self.folder), limit)

    def __call__(self, video, *recipe):
        """Which making they came from."""
        pixels, facts = FrameCache(self.cache).frames(video, recipe, self.make)
        assert np.array_equal(pixels, np.random.default_rng(facts["made"]).integers(0, 256, (3, 10, 10, 3), np.uint8))
        return facts["made"]

    def make(self):
        self.made += 1
        return Frames(np.random.default_rng(self.made).integers(0, 256, (3, 10, 10, 3), np.uint8), {"made": self.made})

    def entries(self):
        return sorted(self.folder.glob("frames/*"))


@pytest.fixture
def video(tmp_path):
    (tmp_path / "a.mp4").write_bytes(bytes(300_000))
    return str(tmp_path / "a.mp4")


def test_frames_are_made_once_for_each_file_and_recipe(tmp_path, video, monkeypatch):
    ask = Maker(tmp_path)
    os.link(video, link := f"{video}.link")
    assert [ask(video, 1), ask(video, 2), ask(link, 1), ask(b"a", 1), ask(b"b", 1)] == [1, 2, 3, 4, 5]
    assert [ask(video, 1), ask(video, 2), ask(link, 1), ask(b"a", 1), ask(b"b", 1)] == [1, 2, 3, 4, 5]
    monkeypatch.setattr("vlm_data_plugin.media.frame_cache._MAKERS", "another PyAV")
    assert ask(video, 1) == 6


@pytest.mark.parametrize("is_renamed", [False, True])
def test_a_file_that_is_replaced_with_its_size_and_mtime_is_read_again(tmp_path, video, is_renamed):
    ask, before = Maker(tmp_path), os.stat(video)
    ask(video)
    time.sleep(0.02)  # a tick of the file system's clock
    written = Path(f"{video}.new" if is_renamed else video)
    written.write_bytes(bytes(150_000) + b"1" + bytes(149_999))
    os.utime(written, ns=(before.st_atime_ns, before.st_mtime_ns))
    written.rename(video)
    assert [ask(video), ask(video)] == [2, 2]


def test_frames_of_a_file_that_changed_while_it_was_decoded_are_not_kept(tmp_path, video):
    ask = Maker(tmp_path)
    FrameCache(ask.cache).frames(video, (), lambda: Path(video).write_bytes(b"new") and ask.make())
    assert ask.entries() == []


def test_a_download_is_known_by_its_content(tmp_path):
    ask = Maker(tmp_path)

    def download(content):
        return str(ask.cache.evictable("http://a/a.mp4", ".mp4", lambda path: path.write_bytes(content)))

    assert [ask(download(b"old")), ask(download(b"old"))] == [1, 1]
    os.unlink(download(b"old"))
    assert ask(download(b"new")) == 2


def test_nothing_is_kept_of_a_scratch_file_or_with_the_option_off(tmp_path, video):
    ask = Maker(tmp_path)
    assert [ask(as_path(b"a")), ask(as_path(b"a"))] == [1, 2]
    FrameCache.of(Config(cache_dir=str(ask.folder), cache_frames=False)).frames(video, (), ask.make)
    assert ask.entries() == []
    FrameCache.of(Config(cache_dir=str(ask.folder))).frames(video, (), ask.make)
    assert len(ask.entries()) == 1


def test_a_damaged_entry_is_made_again(tmp_path, video):
    ask, chance = Maker(tmp_path), random.Random(0)
    ask(video, "other")
    (other,) = ask.entries()
    ask(video)
    (entry,) = set(ask.entries()) - {other}
    for number in range(60):
        content, made = bytearray(entry.read_bytes()), ask.made
        place = chance.randrange(len(content))
        flipped = content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]
        entry.write_bytes([flipped, content[:place], b"", content + b"0", other.read_bytes()][number % 5])
        assert [ask(video), ask(video)] == [made + 1] * 2


@pytest.mark.parametrize("limit", [500, 20_000, 150_000])
def test_a_dataset_larger_than_the_cache_keeps_what_is_there(tmp_path, video, limit):
    ask = Maker(tmp_path, limit)
    order = list(range(limit // 700 + 2))
    for number in order:
        ask(video, number)
    kept = ask.entries()
    assert 0.8 * limit - 2000 < sum(entry.stat().st_size for entry in kept) <= limit
    next_run = Maker(tmp_path, limit)
    for number in reversed(order):
        next_run(video, number)
    assert next_run.entries() == kept
    assert next_run.made == len(order) - len(kept)


def test_only_what_was_stale_when_the_run_began_gives_way(tmp_path, video):
    ask = Maker(tmp_path, 4000)
    assert [ask(video, name) for name in "abcabc"] == [1, 2, 3] * 2
    for entry in ask.entries():
        os.utime(entry, (0, time.time() - 2 * 24 * 3600))
    assert [ask(video, name) for name in "adefadef"] == [1, 4, 5, 6, 1, 4, 5, 7]


def test_frames_give_way_to_downloads_and_never_displace_them(tmp_path, video):
    ask = Maker(tmp_path, 4000)
    ask(video, "a"), ask(video, "b")
    download = ask.cache.evictable("a", "", lambda path: path.write_bytes(bytes(2000)))
    ask(video, "c")
    assert download.exists()
    assert len(ask.entries()) == 1


def test_a_disk_that_is_nearly_full_or_fails_only_costs_time(tmp_path, video, monkeypatch):
    ask = Maker(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(cache_module, "_SPARE_DISK_SHARE", 1)
        patch.setattr(cache_module, "_SPARE_DISK_BYTES", 2**62)
        assert [ask(video), ask(video)] == [1, 2]
    shutil.rmtree(ask.folder)
    assert [ask(video), ask(video)] == [3, 3]
    shutil.rmtree(ask.folder / "frames")
    (ask.folder / "frames").touch()
    assert [ask(video), ask(video)] == [4, 5]


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_a_draw_is_seen_and_can_be_undone(draw):
    draws = RandomStateWatch()
    assert not draws.were_made()
    first = draw()
    assert draws.were_made()
    draws.undo()
    assert draw() == first


def test_only_a_whole_plain_mp4_is_passed_without_reading_its_packets(tmp_path, monkeypatch):
    whole = clip(tmp_path / "a.mp4", 9, options={"g": "20"}, muxing={"movflags": "faststart"})
    content, shape = Path(whole).read_bytes(), probe_video(whole)
    odd = [cut_by_stream_copy(whole, tmp_path / "cut.mp4", 3, 7), clip(tmp_path / "a.ts")]
    odd += [clip(tmp_path / "fragments.mp4", 4, options={"g": "10"}, muxing={"movflags": "frag_keyframe"})]
    odd += [content[:end] for end in range(content.index(b"mdat") + 1500, len(content), 150)]
    for source in odd:
        with video_reader.open_video(source) as container:
            assert not video_reader.is_plain_mp4(container)
    with pytest.raises(BadRow, match="cut off"):
        video_writer.seekable(odd[3], shape)
    monkeypatch.delattr(video_writer, "FrameReader")
    assert video_writer.seekable(whole, shape) == whole
