"""Write the reference workloads: datasets shaped like the ones users report trouble with.

    python -m tests.support.workloads OUT_DIR NAME[:ROWS] ...        (needs scikit-image for its bundled photos)

| name  | rows      | shape                                                          |
| ocr   | 947       | one scan, 8,000 to 12,500 Qwen3-VL tokens uncapped; a table    |
| qa    | 78,170    | one photo of mixed size, one-word answer; indented JSON array  |
| big   | 30,000    | one 2048x2048 photo; indented JSON array                       |
| video | 150,000   | one 720p H.264 clip of 20 or 60 s                              |
| multi | 3,000,000 | 16 photos of 800x600                                           |
| mixed | 20,000    | 0 to 6 photos of any size, 1 to 4 turns, long-tailed text      |
| photos | 2,000    | one photo; all sizes differ, from 0.3 to 12 megapixels         |
| shots | 2,000     | one PNG screenshot with an opaque alpha channel; sizes differ  |
| small | 20,000    | one photo of 640x480                                           |
| text  | 20,000    | no media                                                       |

Each is OUT_DIR/NAME.json[l] with `messages` and `images` or `videos`, which both trainers
read, and is listed in OUT_DIR/dataset_info.json. Every last answer starts with "NAME-ROW:",
so a batch shows which rows it holds. Media paths are hard links to a few real files: a result
that gains from that (a cache keyed by inode or content) does not count.
"""

import json
import os
import random
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache
from importlib.resources import files
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import av
from PIL import Image, ImageDraw, ImageFont

PHOTOS = ["astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg", "ihc.png"]
PHOTO_SIZES = [(500, 375), (640, 480), (800, 600), (768, 1024), (1280, 720), (1920, 1080), (2048, 1536), (4000, 3000)]
PAGE_SIZES = [(2480, 3508), (2550, 3300), (2800, 3960), (3072, 4096)]
WORDS = [word for word in " ".join(topics.values()).split() if word.isalpha()]
VARIANTS = 3  # real files per kind and size
MAX_LINKS = 30_000  # distinct media paths per workload

Row = dict[str, Any]


def prose(rng: random.Random, words: int) -> str:
    start = rng.randrange(len(WORDS) - words)
    return " ".join(WORDS[start : start + words])


@cache
def photo(name: str) -> Image.Image:
    return Image.open(str(files("skimage") / "data" / name)).convert("RGB")


def mosaic(size: tuple[int, int], rng: random.Random) -> Image.Image:
    """Photos tiled at their own resolution, so that detail per pixel is a camera's."""
    canvas = Image.new("RGB", size)
    for top in range(0, size[1], 300):
        for left in range(0, size[0], 450):
            canvas.paste(photo(rng.choice(PHOTOS)), (left, top))
    return canvas


def write_photo(path: Path, size: tuple[int, int], rng: random.Random) -> None:
    mosaic(size, rng).save(path, quality=90)


def page_text(rng: random.Random) -> str:
    """Prose with a citation, a date, an amount and a telephone number, and then a table."""
    number = rng.randint
    facts = [
        f"[{number(1, 40)}, {number(41, 80)}]",
        f"on 12 May {number(1990, 2030)}",
        f"{number(1200, 90_000):,} units",
    ]
    facts.append(f"Tel. 555 {number(100, 9999):04}")
    sentences = " ".join(f"{prose(rng, number(12, 55))} {fact}." for fact in facts)
    table = [f"| {prose(rng, 1)} | {number(10, 2500)} | {number(10, 2500)} | {number(10, 99)}% |" for _ in range(4)]
    return "\n".join([sentences, "| Name | 2024 | 2025 | Share |", *table])


def write_page(path: Path, size: tuple[int, int], rng: random.Random) -> None:
    page = Image.new("RGB", size, "white")
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(40)
    for top in range(150, size[1] - 150, 60):
        draw.text((150, top), prose(rng, 20), "black", font)
    page.save(path, quality=90)


def write_screenshot(path: Path, size: tuple[int, int], rng: random.Random) -> None:
    """A window with a side bar, lines of text and a picture, in RGBA as screenshot tools save it."""
    window = Image.new("RGBA", size, "white")
    draw, font = ImageDraw.Draw(window), ImageFont.load_default(16)
    draw.rectangle((0, 0, 220, size[1]), "#e8ecf2")
    for top in range(20, size[1], 26):
        draw.text((16, top), prose(rng, 2), "navy", font)
        draw.text((240, top), prose(rng, rng.randint(3, 20)), "black", font)
    window.paste(photo(rng.choice(PHOTOS)), (size[0] - 520, 60))
    window.save(path)


def write_clip(path: Path, seconds: int, rng: random.Random) -> None:
    scene, frames = mosaic((2560, 1440), rng), 30 * seconds
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast", "g": "250"})
        stream.width, stream.height = 1280, 720
        for i in range(frames):
            left, top = 1280 * i // frames, 720 * i // frames
            container.mux(stream.encode(av.VideoFrame.from_image(scene.crop((left, top, left + 1280, top + 720)))))
        container.mux(stream.encode())


class Media:
    """Hands out distinct paths, each a hard link to one of a few real files."""

    def __init__(self, root: Path, workload: str, rng: random.Random) -> None:
        self.pool, self.links, self.rng = root / "pool", root / workload, rng
        self.paths: list[str] = []
        self.pool.mkdir(parents=True, exist_ok=True)
        self.links.mkdir(exist_ok=True)

    def take(self, write: Callable[[Path, Any, random.Random], None], shape: Any, variants: int = VARIANTS) -> str:
        if len(self.paths) == MAX_LINKS:
            return self.rng.choice(self.paths)
        suffix = {write_clip: ".mp4", write_screenshot: ".png"}.get(write, ".jpg")
        stem = re.sub(r"\W+", "_", f"{write.__name__} {shape}")
        real = self.pool / f"{stem}_{self.rng.randrange(variants)}{suffix}"
        if not real.exists():
            write(real, shape, random.Random(real.name))
        link = self.links / f"{len(self.paths)}{suffix}"
        link.unlink(missing_ok=True)
        os.link(real, link)
        self.paths.append(str(link))
        return str(link)


def chat(*contents: str, **media: list[str]) -> Row:
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
    return {"messages": messages, **media}


def ocr(tag: str, media: Media, rng: random.Random) -> Row:
    page = media.take(write_page, rng.choice(PAGE_SIZES))
    return chat("<image>Transcribe this page.", f"{tag} {page_text(rng)}", images=[page])


def qa(tag: str, media: Media, rng: random.Random) -> Row:
    image = media.take(write_photo, rng.choice(PHOTO_SIZES))
    return chat("<image>\nIs the photo tinted?", f"{tag} {rng.choice(['Yes', 'No'])}", images=[image])


def big(tag: str, media: Media, rng: random.Random) -> Row:
    image = media.take(write_photo, (2048, 2048))
    return chat("<image>Describe the picture.", f"{tag} {prose(rng, rng.randint(20, 80))}", images=[image])


def photos(tag: str, media: Media, rng: random.Random) -> Row:
    pixels, ratio = 300_000 * 40 ** rng.random(), rng.uniform(0.6, 1.8)
    image = media.take(write_photo, (round((pixels * ratio) ** 0.5), round((pixels / ratio) ** 0.5)), variants=1)
    return chat("<image>Describe the picture.", f"{tag} {prose(rng, rng.randint(20, 80))}", images=[image])


def shots(tag: str, media: Media, rng: random.Random) -> Row:
    image = media.take(write_screenshot, (rng.randint(1100, 2560), rng.randint(700, 1440)), variants=1)
    return chat("<image>What does the window show?", f"{tag} {prose(rng, rng.randint(20, 80))}", images=[image])


def small(tag: str, media: Media, rng: random.Random) -> Row:
    image = media.take(write_photo, (640, 480))
    return chat("<image>Describe the picture.", f"{tag} {prose(rng, rng.randint(20, 80))}", images=[image])


def video(tag: str, media: Media, rng: random.Random) -> Row:
    clip = media.take(write_clip, rng.choice([20, 60]), variants=1)
    return chat("<video>What happens?", f"{tag} {prose(rng, rng.randint(20, 80))}", videos=[clip])


def multi(tag: str, media: Media, rng: random.Random) -> Row:
    images = [media.take(write_photo, (800, 600)) for _ in range(16)]
    return chat("<image>" * 16 + "Caption these frames.", f"{tag} {prose(rng, 30)}", images=images)


def mixed(tag: str, media: Media, rng: random.Random) -> Row:
    count = rng.choices([0, 1, 2, 3, 6], [15, 60, 15, 7, 3])[0]
    images = [media.take(write_photo, rng.choice(PHOTO_SIZES[:6])) for _ in range(count)]
    turns = [prose(rng, min(1500, int(rng.lognormvariate(3.2, 1)) + 1)) for _ in range(2 * rng.randint(1, 4))]
    turns[0], turns[-1] = "<image>" * count + turns[0], f"{tag} {turns[-1]}"
    return chat(*turns, images=images)


def text(tag: str, media: Media, rng: random.Random) -> Row:
    return chat(prose(rng, rng.randint(5, 60)), f"{tag} {prose(rng, rng.randint(5, 200))}")


WORKLOADS: dict[str, tuple[Callable[[str, Media, random.Random], Row], int, str, str | None]] = {
    "ocr": (ocr, 947, "jsonl", "images"),
    "qa": (qa, 78_170, "json", "images"),
    "big": (big, 30_000, "json", "images"),
    "video": (video, 150_000, "jsonl", "videos"),
    "multi": (multi, 3_000_000, "jsonl", "images"),
    "mixed": (mixed, 20_000, "jsonl", "images"),
    "photos": (photos, 2000, "jsonl", "images"),
    "shots": (shots, 2000, "jsonl", "images"),
    "small": (small, 20_000, "jsonl", "images"),
    "text": (text, 20_000, "jsonl", None),
}


def write_rows(path: Path, rows: Iterator[Row]) -> None:
    with path.open("w") as out:
        if path.suffix == ".json":
            json.dump(list(rows), out, indent=2)
        else:
            out.writelines(json.dumps(row) + "\n" for row in rows)


def register(root: Path, name: str, file_name: str, media_column: str | None) -> None:
    path = root / "dataset_info.json"
    info = json.loads(path.read_text()) if path.exists() else {}
    info[name] = {
        "file_name": file_name,
        "formatting": "sharegpt",
        "columns": {"messages": "messages"} | ({media_column: media_column} if media_column else {}),
        "tags": {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"},
    }
    path.write_text(json.dumps(info, indent=2))


def main(out: str, *specs: str) -> None:
    root = Path(out).resolve()
    for spec in specs:
        name, _, count = spec.partition(":")
        make_row, default_count, extension, media_column = WORKLOADS[name]
        rng = random.Random(name)
        media = Media(root / "media", name, rng)
        path = root / f"{name}.{extension}"
        write_rows(path, (make_row(f"{name}-{i}:", media, rng) for i in range(int(count or default_count))))
        register(root, name, path.name, media_column)
        print(path)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
