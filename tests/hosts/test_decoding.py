"""The faster media paths, as they reach the model."""

import logging
import multiprocessing

import av
import pytest

from tests.support.data import chat, clip, photo, write
from tests.support.encoders import load, parts
from tests.support.jobs import HOST, IS_SWIFT_3
from vlm_data_plugin.config import Config
from vlm_data_plugin.hosts import normalising
from vlm_data_plugin.loader.selfcheck import choose_decoding
from vlm_data_plugin.loader.work import LoadTask, RowWork
from vlm_data_plugin.log import logger
from vlm_data_plugin.media import patches
from vlm_data_plugin.media.images import open_image
from vlm_data_plugin.media.lazy_image import LazyImage
from vlm_data_plugin.media.video_reader import open_video
from vlm_data_plugin.plan.planner import MicroBatch
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.decoding_check import DecodingCheck
from vlm_data_plugin.sampling.subset import Subset
from vlm_data_plugin.sources.files import Files
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.types import Draw
from vlm_data_plugin.workers.task import Progress


def test_fast_changes_pixels_and_nothing_else(train, tmp_path):
    rows = [
        chat("a-0", images=[photo(tmp_path / "a.jpg", (2200, 2000))]),
        chat("a-1", videos=[clip(tmp_path / "a.mp4")]),
    ]
    data, limits = write(tmp_path / "a.jsonl", rows), {"max_pixels": 500_000} if HOST == "swift" else {}
    exact, fast = (train(data, shuffle=False, settings=limits, options={"decode": how}) for how in ("exact", "fast"))
    assert "does not match" not in exact.log + fast.log
    assert exact.tensors()[0]["pixel_values"] != fast.tensors()[0]["pixel_values"]
    for one, other in zip(exact.tensors(), fast.tensors(), strict=True):
        without_digest = {key: value[:-16] for key, value in one.items() if key.startswith("pixel_values")}
        assert one | without_digest == other | {key: other[key][:-16] for key in without_digest}


@pytest.mark.skipif(IS_SWIFT_3, reason="its image processors have no faster path to break")
@pytest.mark.parametrize("is_broken", [False, True])
def test_a_path_that_does_not_match_steps_aside_and_says_so(models, tmp_path, monkeypatch, caplog, is_broken):
    host, data = (
        parts(models, "internvl"),
        write(tmp_path / "a.jsonl", [chat("a-0", images=[photo(tmp_path / "a.jpg")])]),
    )
    monkeypatch.setattr(host.encoder, "decoding", None)
    monkeypatch.setattr(host.encoder, "untried_kinds", frozenset())
    monkeypatch.setattr(host.encoder, "limit", 10**6)
    monkeypatch.setattr(logger, "propagate", True)
    if is_broken:
        monkeypatch.setattr(normalising, "write_tiles", lambda images, tables, target: target.fill(0))
    part = MixtureComponent("a", Files([str(data)], Cache(str(tmp_path))), host.read, Subset.of(1))
    with caplog.at_level(logging.INFO, logger.name):
        choose_decoding(LazyDataset([part], host.encoder, Config(decode="fast"), seed=0), host.collate)
    assert host.encoder.decoding == ("host" if is_broken else "fast")
    assert (f"does not match the host on {data} row 0" in caplog.text) == is_broken


@pytest.mark.skipif(IS_SWIFT_3, reason="its image processors have no faster path to break")
def test_a_kind_that_the_trial_does_not_meet_gets_no_shortcut(models, tmp_path, monkeypatch):
    host, picture = parts(models, "internvl"), chat("a-0", images=[photo(tmp_path / "a.jpg")])
    expected = load(host, picture, 10**6)[1]["pixel_values"]
    monkeypatch.setattr(host.encoder, "decoding", None)
    monkeypatch.setattr(host.encoder, "untried_kinds", frozenset())
    monkeypatch.setattr(normalising, "write_tiles", lambda images, tables, target: target.fill(0))
    data = write(tmp_path / "a.jsonl", [chat("a-1")] * 70 + [picture])
    part = MixtureComponent("a", Files([str(data)], Cache(str(tmp_path))), host.read, Subset.of(71))
    builder = RowWork(LazyDataset([part], host.encoder, Config(decode="fast"), seed=0), host.collate)
    choose_decoding(builder.dataset, host.collate)
    assert builder(LoadTask(MicroBatch([Draw(0, 70)])), Progress()).batch["pixel_values"].equal(expected)


def test_the_self_check_reads_only_the_beginning_of_a_long_video(models, tmp_path, monkeypatch):
    host, seconds = parts(models, "qwen2_5_vl"), []
    monkeypatch.setattr(host.encoder, "decoding", None)
    monkeypatch.setattr(host.encoder, "untried_kinds", frozenset())
    monkeypatch.setattr(host.encoder, "limit", 10**6)
    encode = host.encoder.encode

    def noting(row, *args, **kwargs):
        for media in (each for each in row.media if not each.blank):
            with open_video(media.source) as container:
                seconds.append(container.duration / av.time_base)
        return encode(row, *args, **kwargs)

    monkeypatch.setattr(host.encoder, "encode", noting)
    data = write(tmp_path / "a.jsonl", [chat("a-0", videos=[clip(tmp_path / "a.mp4", seconds=60)])])
    part = MixtureComponent("a", Files([str(data)], Cache(str(tmp_path))), host.read, Subset.of(1))
    choice = DecodingCheck(LazyDataset([part], host.encoder, Config(), seed=0), host.collate)("exact", Progress())
    assert "video" not in choice.untried_kinds
    assert choice.decoding == "exact"
    assert 2 < min(seconds) <= max(seconds) < 4


def test_a_screenshot_with_an_opaque_alpha_channel_gets_the_kernel_and_stocks_pixels(train, tmp_path):
    shots = [photo(tmp_path / f"{size[0]}.png", size, "RGBA") for size in [(1366, 768), (333, 721)]]
    assert isinstance(open_image(shots[0], "exact"), LazyImage)
    data = write(tmp_path / "a.jsonl", [chat(f"a-{number}", images=[shot]) for number, shot in enumerate(shots)])
    settings = {"max_pixels" if HOST == "swift" else "image_max_pixels": 100_000}
    ours, stock = (train(data, shuffle=False, settings=settings, plugin=plugin) for plugin in (True, False))
    assert "does not match" not in ours.log
    assert ours.tensors() == stock.tensors()


def test_a_fork_converts_frames_after_its_parent_has():
    def convert(width):
        av.VideoFrame(width, 480, "yuv420p").to_image()

    patches.install()
    convert(640)
    (child := multiprocessing.get_context("fork").Process(target=convert, args=[320], daemon=True)).start()
    child.join(20)
    child.kill()
    assert child.exitcode == 0
