"""The faster ways of decoding, against the plain ones."""

import copy
import errno
import io
import subprocess
import sys
from pydoc_data.topics import topics

import av
import numpy as np
import pytest
import torch  # noqa: F401  (the fast path uses it only where a host has loaded it)
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from tests.support.data import clip, turned
from tests.support.workloads import photo
from vlm_data_plugin.errors import BadRow
from vlm_data_plugin.media import lazy_image, patches, video_reader
from vlm_data_plugin.media.images import open_image, upright
from vlm_data_plugin.media.video_reader import FrameReader, open_video, probe_video, rotation_of
from vlm_data_plugin.media.video_writer import seekable, set_rotation
from vlm_data_plugin.types import Media

TEXT = " ".join(" ".join(topics.values()).split())


def jpeg(image, **options):
    image.save(file := io.BytesIO(), "JPEG", quality=90, **options)
    return file.getvalue()


def page(font_size, filled=1.0):
    image = Image.new("RGB", (800, 800), "white")
    for line, top in enumerate(range(0, int(800 * filled), int(font_size * 1.4))):
        ImageDraw.Draw(image).text((5, top), TEXT[200 * line :][:200], "black", ImageFont.load_default(font_size))
    return image


IMAGES = {
    "portrait": lambda: jpeg(photo("astronaut.png")),
    "odd size, progressive": lambda: jpeg(photo("chelsea.png"), progressive=True),
    "tissue": lambda: jpeg(photo("ihc.png")),
    "small print": lambda: jpeg(page(10)),
    "a few lines of small print": lambda: jpeg(page(10, filled=0.1)),
    "large print": lambda: jpeg(page(40)),
}


@pytest.mark.parametrize("name", IMAGES)
def test_exact_is_exact_and_fast_stays_above_38_decibels(name):
    data = IMAGES[name]()
    plain = open_image(data)
    for shrinking in 0.7, 1, 1.5, 2.1, 2.5, 2.7, 3.2, 4, 5, 8:
        size = int(plain.width / shrinking), int(plain.height / shrinking)
        expected = np.asarray(plain.resize(size), float)
        assert np.array_equal(open_image(data, "exact").resize(size), expected)
        assert np.mean((np.asarray(open_image(data, "fast").resize(size)) - expected) ** 2) < 255**2 / 10**3.8


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}, {"keep_rgb": True}])
def test_a_damaged_jpeg_gives_pillows_pixels_or_its_error(options):
    random, whole = np.random.default_rng(0), jpeg(photo("chelsea.png").resize((150, 99)), **options)

    def pixels(data, how):
        try:
            return open_image(data, how).resize((60, 40)).tobytes()
        except BadRow as error:
            return error.reason

    for _ in range(40):
        data = bytearray(whole)
        data[random.integers(700, len(data))] = random.choice([0, 255, random.integers(256)])
        data = bytes(data[: random.choice([len(data), len(data), len(data) - 2, len(data) // 2])])
        assert pixels(data, "exact") == pixels(data, "host")


def test_a_change_to_one_copy_shows_in_no_other():
    image = open_image(IMAGES["portrait"](), "exact").resize((90, 90))
    before, changed = image.pixels().copy(), image.copy()
    changed.paste("red", (0, 0, 90, 90))
    assert np.array_equal(image.pixels(), before)
    assert changed.pixels()[5, 5, :3].tolist() == [255, 0, 0]


def test_a_photo_is_decoded_at_half_size_and_print_is_not():
    assert lazy_image.at_half_size(IMAGES["portrait"](), (512, 512), (160, 160)).shape == (256, 256, 4)
    assert lazy_image.at_half_size(IMAGES["small print"](), (800, 800), (250, 250)) is None


@pytest.mark.parametrize("how", ["host", "exact", "fast"])
def test_a_cut_file_is_named_on_every_path(tmp_path, how):
    (tmp_path / "a.jpg").write_bytes(IMAGES["portrait"]()[:9000])
    with pytest.raises(BadRow, match=r"a\.jpg is cut off after 9,000 bytes"):
        open_image(str(tmp_path / "a.jpg"), how).resize((100, 100))


def test_a_png_with_much_text_loads():
    patches.install()
    text, file = PngImagePlugin.PngInfo(), io.BytesIO()
    text.add_text("workflow", "x" * 2**21, zip=True)
    Image.new("RGB", (8, 8)).save(file, "PNG", pnginfo=text)
    assert open_image(file.getvalue()).size == (8, 8)


def test_only_install_patches_and_only_once():
    script = """
import os, sys
from vlm_data_plugin.media import patches
assert not {"PIL", "av", "numpy"} & set(sys.modules)

from PIL import PngImagePlugin
limit, handlers = PngImagePlugin.MAX_TEXT_CHUNK, []
os.register_at_fork = lambda **when: handlers.extend(getattr(each, "__module__", "") for each in when.values())
import vlm_data_plugin.media.render
assert PngImagePlugin.MAX_TEXT_CHUNK == limit
assert not any("vlm_data_plugin" in str(module) for module in handlers)

patches.install()
patches.install()
assert PngImagePlugin.MAX_TEXT_CHUNK > limit
assert handlers.count(patches.__name__) == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def uneven_video(path):
    with av.open(str(path), "w") as container, open_video(clip(path.with_name("even.mp4"), 9)) as even:
        stream = container.add_stream("libx264", 30, options={"g": "20"})
        stream.width, stream.height = 96, 64
        for number, frame in enumerate(even.decode(video=0)):
            frame.pts, frame.pict_type = frame.pts + number**2 * 512, 0
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return str(path)


VIDEOS = {
    "closed GOP": lambda path: clip(path, 9, options={"g": "20"}),
    "open GOP": lambda path: clip(path, 9, options={"x264-params": "keyint=18:open-gop=1:b-adapt=0:scenecut=0"}),
    "gradual refresh": lambda path: clip(path, 9, options={"x264-params": "keyint=20:intra-refresh=1"}),
    "variable rate": uneven_video,
    "HEVC": lambda path: clip(path, 9, codec="libx265", options={"x265-params": "keyint=20:log-level=none"}),
    "VP9 in WebM": lambda path: clip(path.with_suffix(".webm"), 9, codec="libvpx-vp9", options={"g": "20"}),
    "no index": lambda path: clip(path.with_suffix(".ts"), 9, options={"g": "20"}),
    "no timestamps": lambda path: clip(path.with_suffix(".h264"), 9, options={"g": "20"}),
    "MPEG-4 in AVI": lambda path: clip(path.with_suffix(".avi"), 9, codec="mpeg4"),
}


@pytest.mark.parametrize("name", VIDEOS)
@pytest.mark.parametrize("held_bytes", [2**26, 1500])
def test_skimming_gives_the_frames_of_a_full_decode(tmp_path, monkeypatch, name, held_bytes):
    monkeypatch.setattr(video_reader, "_MOST_HELD_BYTES", held_bytes)
    path = VIDEOS[name](tmp_path / "a.mp4")
    with open_video(path) as container:
        every = [frame.to_ndarray().tobytes() for frame in container.decode(video=0)]
    chance = np.random.default_rng(0)
    for numbers in [0], [89, 500], range(90), *(chance.choice(90, 5).tolist() for _ in range(12)):
        with open_video(path) as container:
            read = {
                number: frame.to_ndarray().tobytes() for number, frame in FrameReader(path, container).read(numbers)
            }
        assert read == {number: every[number] for number in numbers if number < 90}


COPIES = [copy.deepcopy, copy.copy, lambda image: image.convert("RGB"), lambda image: image.resize(image.size)]
CHANGES = [
    lambda image: ImageDraw.Draw(image).line((0, 0, 9, 9), "white"),
    lambda image: image.load().__setitem__((0, 0), (1, 2, 3)),
    lambda image: image.thumbnail((8, 8)),
]


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("how", ["exact", "fast"])
def test_changing_a_copy_leaves_the_original(duplicate, change, how):
    data = jpeg(Image.new("RGB", (32, 32), "navy"))
    original, plain = open_image(data, how), open_image(data)
    change(changed := duplicate(original))
    assert original.tobytes() == plain.tobytes()
    change(plain)
    assert duplicate(changed).tobytes() == plain.tobytes()
    assert changed.resize((5, 5)).tobytes() == plain.resize((5, 5)).tobytes()


@pytest.mark.parametrize("failing", [(Image, "open"), (Image.Image, "getexif")])
def test_an_io_error_is_not_taken_for_a_photo_that_needs_no_turning(tmp_path, monkeypatch, failing):
    def fail(*args):
        raise OSError(errno.EIO, "Input/output error")

    media = Media("image", turned(tmp_path / "a.jpg"), "<image>")
    monkeypatch.setattr(*failing, fail)
    with pytest.raises(OSError, match=r"Input/output error.*a\.jpg"):
        upright(media)


@pytest.mark.parametrize(("name", "start"), [("a.mp4", -2), ("a.ts", 1)])
def test_a_seekable_copy_keeps_the_sound_and_only_the_frames_that_are_shown(tmp_path, name, start):
    with av.open(str(tmp_path / name), "w") as container:
        video, sound = container.add_stream("libx264", 10), container.add_stream("aac", 8000, layout="mono")
        video.width = video.height = 64
        for number in range(start * 10, start * 10 + 50):
            picture = av.VideoFrame.from_image(Image.new("RGB", (64, 64)))
            hum = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.float32), "fltp", "mono")
            picture.pts, hum.pts, hum.sample_rate = number, number * 800, 8000
            container.mux([*video.encode(picture), *sound.encode(hum)])
        container.mux([*video.encode(), *sound.encode()])
    seconds = 5 + min(start, 0)
    with av.open(path := seekable(str(tmp_path / name), probe_video(str(tmp_path / name)))) as container:
        assert path != str(tmp_path / name)
        assert container.streams.video[0].frames == 10 * seconds
        assert sum(frame.samples for frame in container.decode(audio=0)) / 8000 == pytest.approx(seconds, abs=0.3)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_videos_rotation_is_read(tmp_path, degrees):
    path = clip(tmp_path / "a.mp4")
    with open(path, "r+b") as file:
        set_rotation(file, degrees)
    with av.open(path) as container:
        assert rotation_of(container, next(container.decode(video=0))) % 360 == degrees
