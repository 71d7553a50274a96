"""Small datasets. The last answer of a row starts with a tag such as `a-3:`, which shows up in its batch."""

import io
import json
import struct
import tarfile
import wave
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from vlm_data_plugin.media.video_writer import add_stream_like


def photo(path, size=(96, 64), mode="RGB"):
    noise = np.random.default_rng(list(path.name.encode())).integers(0, 256, (12, 16, 3), np.uint8)
    Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC).convert(mode).save(path)
    return str(path)


def clip(path, seconds=2, size=(96, 64), rate=10, codec="libx264", options=None, muxing=None):
    """Its brightness rises with time, so that a frame tells where it came from."""
    frames = round(seconds * rate)
    with av.open(str(path), "w", options=muxing or {}) as container:
        stream = container.add_stream(codec, rate, options=options or {})
        stream.width, stream.height = size
        for number in range(frames):
            pixels = np.full((size[1], size[0], 3), 255 * number // max(frames - 1, 1), np.uint8)
            pixels[: size[1] // 4, number % size[0]] = 255 - pixels[0, 0]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return str(path)


def colourful_clip(path, seconds=3, size=(96, 64), rate=10, codec="libx264", options=None, seed=0, **stream_settings):
    """Moving blocks of every colour, in which a wrong frame or a wrong conversion shows."""
    blocks = np.random.default_rng(seed).integers(0, 256, (size[1] // 4, size[0] // 4, 3), np.uint8)
    scene = np.asarray(Image.fromarray(blocks).resize(size))
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, options={"g": "12"} | (options or {}))
        stream.width, stream.height = size
        for name, value in stream_settings.items():
            setattr(stream.codec_context, name, value)
        for number in range(seconds * rate):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(scene, number, 1), "rgb24")))
        container.mux(stream.encode())
    return str(path)


def cut_by_stream_copy(source, path, start, end):
    """As `ffmpeg -ss START -to END -c copy` does: an edit list hides the frames since the last key frame."""
    with av.open(source) as whole, av.open(str(path), "w") as part:
        stream = whole.streams.video[0]
        copy, shift = add_stream_like(part, stream), int(start / stream.time_base)
        for packet in whole.demux(stream):
            if packet.dts is not None and packet.dts * stream.time_base < end:
                packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, copy
                part.mux(packet)
    return str(path)


def turned(path, orientation=6, size=(224, 168)):
    """A flag, with an orientation that says to turn it."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    flag(size).save(path, exif=exif)
    return str(path)


def flag(size, time=0.5):
    """A red bar on top and a blue one on the left show which way is up. Green shows the time, from 0 to 1."""
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    pixels[..., 1] = round(250 * time)
    pixels[: size[1] // 4, :, 0] = pixels[:, : size[0] // 4, 2] = 255
    return Image.fromarray(pixels)


def flag_video(path, seconds, size, quarter_turns=0, rate=5, start=0, muxing=None):
    """With `quarter_turns`, its display matrix is set as a phone sets it. In Matroska, a tag is."""
    with av.open(str(path), "w", options=muxing or {}) as container:
        stream = container.add_stream("libx264", rate, options={"preset": "ultrafast"})
        stream.width, stream.height = size
        stream.metadata["rotate"] = str(90 * quarter_turns)
        for number in range(seconds * rate):
            frame = av.VideoFrame.from_image(flag(size, number / (seconds * rate)))
            frame.pts = start * rate + number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    if quarter_turns and path.suffix == ".mp4":
        data, turn = bytearray(path.read_bytes()), 1j**quarter_turns * 2**16
        cosine, sine = round(turn.real), round(turn.imag)
        struct.pack_into(">5i", data, data.rfind(b"tkhd") + 44, cosine, sine, 0, -sine, cosine)
        path.write_bytes(data)
    return str(path)


def still_video(path, image, seconds, has_audio=False, rate=2):
    """Shows one image, and may play a tone."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate, options={"preset": "ultrafast"})
        stream.width, stream.height = image.size
        audio = container.add_stream("aac", 16000, layout="mono") if has_audio else None
        for _ in range(seconds * rate):
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
        if audio:
            tone = av.AudioFrame.from_ndarray(np.sin(np.arange(16000 * seconds, dtype="f")[None] / 9), "fltp", "mono")
            tone.sample_rate = 16000
            container.mux([*audio.encode(tone), *audio.encode()])
    return str(path)


def flag_frames(folder, count, size):
    paths = [str(folder / f"frame{number}.jpg") for number in range(count)]
    for number, path in enumerate(paths):
        flag(size, number / count).save(path)
    return paths


def sound(path, seconds=1.0, rate=16000):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((np.sin(np.arange(int(seconds * rate)) / 9) * 9000).astype("<i2").tobytes())
    return str(path)


def dialogue(*contents, **columns):
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
    return {"messages": messages, **columns}


def chat(tag, **media):
    placeholders = "".join(f"<{column[:-1]}>" * len(items) for column, items in media.items())
    return dialogue(f"{placeholders}What is this?", f"{tag}: a test", **media)


def write(path, rows):
    """A row that is a string is written as it is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=2))
    else:
        path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def write_parquet(path, rows, **options):
    """With the images embedded."""
    rows = [{**row, "images": [{"bytes": Path(x).read_bytes(), "path": None} for x in row["images"]]} for row in rows]
    pq.write_table(pa.Table.from_pylist(rows), path, **options)
    return path


def write_featured_parquet(path, rows, **features):
    """As `datasets` writes it, with `images` embedded as a list of its Image feature unless told otherwise."""
    import datasets

    def embedded(images):
        return list(map(embedded, images)) if isinstance(images, list) else {"bytes": Path(images).read_bytes()}

    columns = {name: [row[name] for row in rows] for name in rows[0]}
    features = datasets.Dataset.from_dict(columns).features | {"images": datasets.Sequence(datasets.Image())} | features
    columns["images"] = embedded(columns["images"])
    datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet(path)
    return path


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def write_shard(path, rows):
    """In the WebDataset layout."""
    members = {}
    for key, row in enumerate(rows):
        members[f"{key:05}.json"] = json.dumps({"messages": row["messages"]}).encode()
        members |= {f"{key:05}.{i}{Path(name).suffix}": Path(name).read_bytes() for i, name in enumerate(row["images"])}
    return write_tar(path, members)


def tags(name, count):
    return [f"{name}-{number}" for number in range(count)]


def texts(folder, name, count):
    return write(folder / f"{name}.jsonl", [chat(tag) for tag in tags(name, count)])
