"""Tesseract reads what the model is shown of pages, screenshots and charts.

No picture, font or layout in this file was used to choose the thresholds of `fitting/legibility.py`.
"""

import csv
import io
import random
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

from tests.support.data import dialogue
from tests.support.encoders import load, parts
from tests.support.jobs import HOST
from tests.support.workloads import WORDS, mosaic, prose
from vlm_data_plugin.errors import OverlongRow

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(HOST != "llamafactory", reason="the test for print is the same in both hosts"),
    pytest.mark.skipif(not shutil.which("tesseract"), reason="it needs the program tesseract"),
]

FONTS = ["DejaVuSans", "DejaVuSerif", "DejaVuSansMono", "DejaVuSans-Bold", "STIXGeneral", "cmr10", "cmss10"]
LIMITS = [512, 768, 1024, 1536, 2048, 3072, 4096]
PICTURES_OF_EACH_KIND = 20
MOST_WORDS = 120  # that are read from one picture
LEGIBLE = 0.9  # the share of the words that has to be found


def font_file(chance):
    return Path(matplotlib.get_data_path(), "fonts", "ttf", f"{chance.choice(FONTS)}.ttf")


def write_lines(draw, box, font, colour, chance, spacing=1.4):
    left, top, right, bottom = box
    for line_top in range(top, bottom - font.size, round(font.size * spacing)):
        words = prose(chance, 30).split()
        while words and font.getlength(" ".join(words)) > right - left:
            words.pop()
        draw.text((left, line_top), " ".join(words), colour, font)


def page(chance):
    """A4 at 100 to 300 dots an inch, in one or two columns. Half of the pages look scanned."""
    dpi, columns = chance.choice([100, 150, 200, 300]), chance.choice([1, 2])
    sheet = Image.new("RGB", (round(8.27 * dpi), round(11.69 * dpi)), "white")
    draw, file, points = ImageDraw.Draw(sheet), font_file(chance), chance.choice([9, 10, 11, 12, 14])
    draw.text((dpi, dpi // 2), prose(chance, 4).title(), "black", ImageFont.truetype(file, 20 * dpi // 72))
    width = (sheet.width - 2 * dpi) // columns
    for left in range(dpi, dpi + columns * width, width):
        box = left, dpi, left + width - dpi // 5, chance.randrange(sheet.height // 2, sheet.height - dpi)
        write_lines(draw, box, ImageFont.truetype(file, points * dpi // 72), "black", chance)
    if chance.random() < 0.5:
        return sheet
    sheet = sheet.rotate(chance.uniform(-1, 1), Image.Resampling.BICUBIC, fillcolor="white")
    pixels = np.asarray(sheet.filter(ImageFilter.GaussianBlur(dpi / 300))) * 0.8 + 25
    grain = np.random.default_rng(dpi).normal(0, 6, (*pixels.shape[:2], 1))
    return Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8))


def screenshot(chance):
    """A window with a bar, a menu, a photo and some text, in a light or a dark theme."""
    size, zoom = chance.choice([((1280, 720), 1), ((1920, 1080), 1.25), ((2560, 1600), 2), ((1080, 2340), 2.6)])
    ground, panel, ink = chance.choice([("white", "#e8eaf0", "#202124"), ("#1e1e1e", "#333842", "#d4d4d4")])
    screen, (width, height) = Image.new("RGB", size, ground), size
    draw, font = ImageDraw.Draw(screen), ImageFont.truetype(font_file(chance), round(chance.randint(13, 17) * zoom))
    draw.rectangle((0, 0, width // 4, height), panel)
    draw.rectangle((0, 0, width, 3 * font.size), "#1a5fb4")
    draw.text((font.size, font.size), prose(chance, 5), "white", font)
    write_lines(draw, (font.size, 4 * font.size, width // 4 - 5, height // 2), font, ink, chance, spacing=2.4)
    screen.paste(mosaic((width // 3, height // 3), chance), (width // 2, 4 * font.size))
    write_lines(draw, (width // 4 + 20, height // 2, width - 20, height - chance.randrange(200)), font, ink, chance)
    return screen


def chart(chance):
    figure = Figure((chance.uniform(7, 11), chance.uniform(5, 7)), chance.choice([120, 150, 200]), layout="tight")
    axes, font = figure.subplots(), FontProperties(fname=font_file(chance), size=chance.choice([9, 10, 12]))
    names = [" ".join(chance.sample(WORDS, 3)) for _ in range(chance.randint(6, 12))]
    if chance.random() < 0.5:
        axes.barh(range(len(names)), [chance.uniform(1, 90) for _ in names])
        axes.set_yticks(range(len(names)), names, font=font)
    else:
        for name in names:
            axes.plot(np.cumsum([chance.gauss(0, 1) for _ in range(40)]), label=name)
        axes.legend(prop=font, loc="upper left", bbox_to_anchor=(1, 1))
    axes.set_title(prose(chance, 7), font=font)
    axes.set_xlabel(prose(chance, 4), font=font)
    axes.tick_params(labelsize=font.get_size())
    figure.savefig(file := io.BytesIO(), format="png")
    return Image.open(file).convert("RGB")


def shown_picture(batch):
    """Puts Qwen2.5-VL's patches back together, in grey."""
    ((_, rows, columns),) = batch["image_grid_thw"].tolist()
    patches = batch["pixel_values"].view(rows // 2, columns // 2, 2, 2, 3, 2, 14, 14)[:, :, :, :, 1, 0]
    green = patches.permute(0, 2, 4, 1, 3, 5).reshape(rows * 14, columns * 14) * 0.2613 + 0.4578
    return Image.fromarray((green * 255).round().clamp(0, 255).byte().numpy())


def tesseract(image, layout):
    """Returns the text and the box of each word."""
    image.save(file := io.BytesIO(), "BMP")
    command = ["tesseract", "-", "-", "--psm", str(layout), "tsv"]
    table = subprocess.run(command, input=file.getvalue(), capture_output=True, check=True).stdout.decode()
    words = csv.DictReader(table.splitlines(), delimiter="\t", quoting=csv.QUOTE_NONE)
    return [(word["text"], [int(word[name]) for name in ("left", "top", "width", "height")]) for word in words]


class Reader:
    """Finds the words of the unfitted picture, and then reads the same places of any other version of it.

    The places are pasted on one sheet, since Tesseract's analysis of a layout is noisier than its reading.
    """

    def __init__(self, picture):
        self.size = tuple(side * (2 if max(picture.size) < 2000 else 1) for side in picture.size)
        found = tesseract(picture.resize(self.size, Image.Resampling.BICUBIC), layout=11)
        found = [(text, box) for text, box in found if re.fullmatch("[A-Za-z]{3,}", text) and text in WORDS]
        texts, self.boxes = zip(*random.Random(0).sample(found, min(len(found), MOST_WORDS)), strict=True)
        self.words = Counter(texts) & self._read(picture)

    def is_legible(self, picture):
        return (self.words & self._read(picture)).total() >= LEGIBLE * self.words.total()

    def _read(self, picture):
        picture = picture.resize(self.size, Image.Resampling.BICUBIC)
        width, height = (max(box[side] for box in self.boxes) + 40 for side in (2, 3))
        sheet = Image.new("L", (4 * width, (len(self.boxes) // 4 + 1) * height), "white")
        for number, (left, top, box_width, box_height) in enumerate(self.boxes):
            word = picture.crop((left - 3, top - 4, left + box_width + 3, top + box_height + 4))
            word = ImageOps.autocontrast(word)
            word = ImageOps.invert(word) if np.asarray(word)[[0, -1]].mean() < 128 else word
            sheet.paste(word, (number % 4 * width + 15, number // 4 * height + 15))
        return Counter(text for text, _ in tesseract(sheet, layout=6))


def test_fitted_print_can_be_read_and_rows_that_could_be_read_are_kept(models, tmp_path, monkeypatch, record_property):
    host, counts = parts(models, "qwen2_5_vl"), Counter()
    monkeypatch.setattr(host.encoder._processor, "image_max_pixels", 2**24)
    monkeypatch.setenv("OMP_THREAD_LIMIT", "1")
    for make in page, screenshot, chart:
        for number in range(PICTURES_OF_EACH_KIND):
            make(random.Random(number)).save(path := tmp_path / f"{make.__name__}{number}.jpg", quality=90)
            record = dialogue("<image>What is the first word?", "It is a noun.", images=[str(path)])
            whole, batch = load(host, record, 10**6)
            reader = Reader(shown_picture(batch))
            for limit in (limit for limit in LIMITS if limit < whole.tokens):
                try:
                    batch, outcome = load(host, record, limit)[1], "fitted"
                except OverlongRow:
                    batch, outcome = load(host, record, limit, min_image_scale=0)[1], "skipped"
                counts[outcome, reader.is_legible(shown_picture(batch))] += 1
    record_property("rows", counts)
    assert counts["fitted", True] >= 0.95 * (counts["fitted", True] + counts["fitted", False])
    assert counts["fitted", True] >= 0.9 * (counts["fitted", True] + counts["skipped", True])
    assert counts["skipped", False] >= 10  # or the limits would be too high to test anything
