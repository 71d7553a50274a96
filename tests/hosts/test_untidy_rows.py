"""Untidy records and odd media give the batch that a clean row gives."""

import base64
import os
import struct
import zlib
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from tests.support.data import chat, clip, dialogue, flag, photo, sound, turned, write
from tests.support.encoders import load, parts
from tests.support.jobs import HOST
from vlm_data_plugin.errors import BadRow


@pytest.fixture(params=["qwen3_vl"])
def batch_of(models, request, tmp_path):
    host = parts(models, request.param)

    def make(record, **options):
        batch = load(host, record, 10**5, home=str(tmp_path), **options)[1]
        return {key: value.tolist() for key, value in batch.items() if hasattr(value, "tolist")}

    make.tokenizer = host.tokenizer
    return make


def asking(*parts):
    return dialogue([*parts, {"type": "text", "text": "What is this?"}], "a-0: a test")


def test_every_way_of_naming_an_image(batch_of, tmp_path):
    (tmp_path / "图 片").mkdir()
    path = photo(tmp_path / "图 片" / "猫 1.jpg")
    clean, data = chat("a-0", images=[path]), Path(path).read_bytes()
    uri = f"data:image/jpeg;base64,{base64.b64encode(data).decode()}"
    names = [
        path,
        ["图 片/猫 1.jpg"],
        ["图 片\\猫 1.jpg"],
        [uri],
        [{"bytes": data, "path": "x"}],
        [{"path": path}, None],
    ]
    records = [clean | {"images": name, "videos": None, "audios": float("nan"), "id": [1]} for name in names]
    records += [asking({"type": "image_url", "image_url": {"url": uri}}), asking({"type": "image", "image": path})]
    records += [asking({"type": "image"}) | {"images": [path]}]
    expected = batch_of(clean)
    for record in records:
        assert batch_of(record) == expected, record


@pytest.mark.parametrize("nothing", [None, float("nan"), [], "", [None]])
def test_an_empty_media_column_is_no_media(batch_of, nothing):
    assert batch_of(dialogue("Sum?", 42, images=nothing)) == batch_of(dialogue("Sum?", "42"))


def test_a_placeholder_in_an_answer_stays_text(batch_of, tmp_path):
    batch = batch_of(dialogue("<image>Which tag?", "Use <image> here.", images=[photo(tmp_path / "a.jpg")]))
    assert "Use <image> here." in batch_of.tokenizer.decode([label for label in batch["labels"][0] if label >= 0])


def test_rows_of_every_kind_and_changing_types_in_one_file(train, tmp_path):
    picture = photo(tmp_path / "a.jpg")
    rows = [chat("a-0") | {"id": 1}, chat("a-1", images=[picture]) | {"id": "b", "images": "a.jpg"}]
    rows += [chat("a-2", videos=[clip(tmp_path / "a.mp4")]) | {"id": {"c": float("nan")}, "images": None}]
    run = train(write(tmp_path / "a.jsonl", rows), shuffle=False)
    assert (run.tags(), run.ledger()) == (["a-0", "a-1", "a-2"], [])


def with_metadata():
    info = PngImagePlugin.PngInfo()
    info.add_text("workflow", "node " * 10**6, zip=True)
    return info


ODD_IMAGES = {
    "CMYK": ("CMYK", "JPEG", {}),
    "progressive": ("RGB", "JPEG", {"progressive": True}),
    "grey": ("L", "JPEG", {}),
    "palette": ("P", "PNG", {}),
    "alpha": ("RGBA", "PNG", {}),
    "animated": ("RGB", "GIF", {"save_all": True, "append_images": [Image.new("RGB", (96, 64))]}),
    "WebP named .jpg": ("RGB", "WEBP", {}),
    "broken EXIF": ("RGB", "JPEG", {"exif": b"Exif\0\0II*\0\xff\xff\xff\xffbroken"}),
    "megabytes of metadata": ("RGB", "PNG", {"pnginfo": with_metadata()}),
}


@pytest.mark.parametrize("name", ODD_IMAGES)
def test_an_odd_image_is_its_pixels(batch_of, tmp_path, name):
    mode, kind, options = ODD_IMAGES[name]
    Image.open(photo(tmp_path / "a.png", mode="RGB")).convert(mode).save(tmp_path / "odd.jpg", kind, **options)
    Image.open(tmp_path / "odd.jpg").convert("RGB").save(tmp_path / "a.png")
    expected = batch_of(chat("a-0", images=["a.png"]))
    for rotation in "host", "apply":
        assert batch_of(chat("a-0", images=["odd.jpg"]), exif_rotation=rotation) == expected


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_sixteen_bits_are_scaled_and_not_clipped(batch_of, tmp_path, bits):
    grey = np.asarray(Image.open(photo(tmp_path / "a.png", mode="L")))
    Image.fromarray(grey.astype(np.uint16) << (bits - 8)).save(tmp_path / "deep.png")
    deep, expected = chat("a-0", images=["deep.png"]), batch_of(chat("a-0", images=["a.png"]))
    assert batch_of(deep, image_bits=bits) == expected
    if bits == 16:
        assert batch_of(deep) == expected
    with pytest.raises(BadRow, match="image_bits"):
        batch_of(deep, image_bits=12 if bits == 16 else None)


def test_the_scale_of_a_deep_image_does_not_depend_on_its_pixels(batch_of, tmp_path):
    for level, speck in (1000, 1000), (1100, 1100), (1000, 4095):
        scan, plain = Image.new("I;16", (112, 112), level), Image.new("L", (112, 112), level // 16)
        scan.putpixel((0, 0), speck), plain.putpixel((0, 0), speck // 16)
        scan.save(tmp_path / "deep.png"), plain.save(tmp_path / "a.png")
        scan.save(tmp_path / "declared.tif", tiffinfo={281: 4095})
        expected = batch_of(chat("a-0", images=["a.png"]))
        assert batch_of(chat("a-0", images=["deep.png"]), image_bits=12) == expected
        assert batch_of(chat("a-0", images=["declared.tif"])) == expected


def test_a_signed_scan_has_zero_in_the_middle(batch_of, tmp_path):
    grey = np.tile(np.arange(256, dtype=np.uint8), (64, 1))
    Image.fromarray(grey).save(tmp_path / "a.png")
    Image.fromarray((grey.astype(np.int16) * 16 - 2048).view(np.uint16)).save(tmp_path / "ct.tif", tiffinfo={339: 2})
    assert batch_of(chat("a-0", images=["ct.tif"]), image_bits=12) == batch_of(chat("a-0", images=["a.png"]))


@pytest.mark.parametrize("decoding", ["host", "exact"])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "RGB"])
def test_a_transparent_image_is_put_on_white(batch_of, models, monkeypatch, tmp_path, mode, decoding):
    monkeypatch.setattr(parts(models, "qwen3_vl").encoder, "decoding", decoding)
    ink, on_white = Image.new("RGBA", (96, 64), (9, 9, 9, 0)), Image.new("RGB", (96, 64), "white")
    ink.paste((0, 0, 0, 255), (10, 10, 50, 30)), on_white.paste("black", (10, 10, 50, 30))
    keyed = {"transparency": (9, 9, 9)} if mode == "RGB" else {}
    (ink.quantize(4) if mode == "P" else ink.convert(mode)).save(tmp_path / "ink.png", **keyed)
    on_white.save(tmp_path / "a.png")
    assert batch_of(chat("a-0", images=["ink.png"])) == batch_of(chat("a-0", images=["a.png"]))


def test_a_transparent_image_is_never_left_blank(batch_of, tmp_path):
    chalk, unfilled = Image.new("RGBA", (96, 64)), flag((96, 64))
    chalk.paste((240, 240, 240, 255), (10, 10, 50, 30)), chalk.paste("red", (60, 10, 70, 20))
    unfilled.putalpha(0)
    for image in chalk, unfilled:
        image.save(tmp_path / "given.png"), image.convert("RGB").save(tmp_path / "a.png")
        assert batch_of(chat("a-0", images=["given.png"])) == batch_of(chat("a-0", images=["a.png"]))


def test_exif_rotation_is_applied_only_when_asked(batch_of, tmp_path):
    image, exif = Image.open(photo(tmp_path / "lying.png")), Image.Exif()
    exif[0x0112] = 6
    image.save(tmp_path / "marked.png", exif=exif)
    image.transpose(Image.Transpose.ROTATE_270).save(tmp_path / "upright.png")
    marked = chat("a-0", images=["marked.png"])
    assert batch_of(marked) == batch_of(chat("a-0", images=["lying.png"]))
    assert batch_of(marked, exif_rotation="apply") == batch_of(chat("a-0", images=["upright.png"]))


@pytest.mark.parametrize("size", [(224, 168), (1400, 1120)])
@pytest.mark.parametrize("decoding", ["host", "exact"])
def test_a_tiff_is_turned_once(batch_of, models, monkeypatch, tmp_path, size, decoding):
    monkeypatch.setattr(parts(models, "qwen3_vl").encoder, "decoding", decoding)
    flag(size).transpose(Image.Transpose.ROTATE_270).save(tmp_path / "upright.png")
    expected, record = batch_of(chat("a-0", images=["upright.png"])), chat("a-0", images=["a.tif"])
    turned(tmp_path / "a.tif", 6, size)
    assert batch_of(record) == batch_of(record, exif_rotation="apply") == expected


def test_a_heic_photo_is_named(batch_of, tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(200))
    with pytest.raises(BadRow, match=r"a\.jpg is a HEIC image.*Convert it to JPEG"):
        batch_of(chat("a-0", images=["a.jpg"]))


@pytest.mark.skipif(HOST != "swift", reason="only ms-swift runs the program")
def test_m4a_audio_needs_no_ffmpeg(models, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("audioread.BACKENDS", [])
    with av.open(sound(tmp_path / "a.wav")) as wave, av.open(str(tmp_path / "a.m4a"), "w") as out:
        stream = out.add_stream("aac", 16000)
        for frame in [*wave.decode(audio=0), None]:
            out.mux(stream.encode(frame))
    _, batch = load(parts(models, "qwen2_audio"), chat("a-0", audios=[str(tmp_path / "a.m4a")]), 10**5)
    assert int(batch["feature_attention_mask"].sum()) == pytest.approx(100, abs=10)


@pytest.mark.skipif(HOST != "swift", reason="it is about ms-swift")
def test_a_surplus_placeholder_is_a_bad_row_unless_it_may_be_html(batch_of, tmp_path):
    assert "<video>" in batch_of.tokenizer.decode(batch_of(dialogue("What is <video>?", "A tag."))["input_ids"][0])
    for record in dialogue("<image>What?", "So."), dialogue("<video><video>", "So.", videos=[clip(tmp_path / "a.mp4")]):
        with pytest.raises(BadRow) as caught:
            batch_of(record)
        assert caught.value.reason == "placeholder mismatch"


@pytest.mark.skipif(HOST != "swift", reason="it is about ms-swift")
def test_another_column_does_not_stand_in_for_a_null_answer(batch_of):
    with pytest.raises(BadRow):
        batch_of({"query": "Sum it up.", "response": None, "text": "The document."})


@pytest.mark.parametrize("batch_of", ["qwen2_5_vl", "qwen3_vl", "internvl", "pixtral"], indirect=True)
@pytest.mark.parametrize("size", [(1, 1), (3, 900), (900, 1)])
def test_specks_and_slivers_train(batch_of, tmp_path, size):
    batch = batch_of(chat("a-0", images=[photo(tmp_path / "a.png", size)]))
    assert len(batch["pixel_values"]) > 0


def test_a_header_that_claims_billions_of_pixels_is_refused(batch_of, tmp_path):
    data = bytearray(Path(photo(tmp_path / "a.png")).read_bytes())
    data[16:24] = struct.pack(">II", 60_000, 60_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(BadRow) as caught:
        batch_of(chat("a-0", images=["a.png"]))
    assert caught.value.reason == "too large"


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "libx264"), ("a.webm", "libvpx-vp9")])
def test_a_clip_with_no_frame_count_is_sampled_to_its_end(batch_of, tmp_path, name, codec):
    clips = clip(tmp_path / name, 6, codec=codec), clip(tmp_path / "a.mp4", 6)
    odd, usual = (batch_of(chat("a-0", videos=[path])) for path in clips)
    assert odd["input_ids"] == usual["input_ids"]
    assert np.mean(odd["pixel_values_videos"][-1]) == pytest.approx(np.mean(usual["pixel_values_videos"][-1]), abs=0.05)


@pytest.mark.parametrize("batch_of", ["qwen2_5_vl", "qwen3_vl"], indirect=True)
def test_one_frame_and_lists_of_frames(batch_of, tmp_path):
    frames = [photo(tmp_path / f"{number}.jpg") for number in range(4)]
    for video, pairs in (clip(tmp_path / "a.mp4", 0.1), 1), (frames, 2):
        assert batch_of(chat("a-0", videos=[video]))["video_grid_thw"][0][0] == pairs


def test_a_clip_that_lost_its_tail_is_named(batch_of, tmp_path):
    path = clip(tmp_path / "a.mp4", 20, muxing={"movflags": "faststart"})
    os.truncate(path, os.path.getsize(path) * 2 // 3)
    with pytest.raises(BadRow, match=r"a\.mp4 is cut off") as caught:
        batch_of(chat("a-0", videos=[path]))
    assert caught.value.reason == "truncated media"


def test_two_clips_of_different_lengths_each_keep_their_own_tokens(batch_of, tmp_path):
    clips = [clip(tmp_path / "short.mp4", 2), clip(tmp_path / "long.mp4", 5)]
    token = batch_of.tokenizer.convert_tokens_to_ids("<|video_pad|>")
    both, *alone = (batch_of(chat("a-0", videos=some)) for some in (clips, clips[:1], clips[1:]))
    assert both["input_ids"][0].count(token) == sum(batch["input_ids"][0].count(token) for batch in alone)
    assert both["video_grid_thw"] == [batch["video_grid_thw"][0] for batch in alone]
