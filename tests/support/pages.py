"""Pictures with print on them."""

import random

from PIL import Image, ImageDraw, ImageFont

WORDS = ["value", "object", "method", "class", "number", "string", "name", "list", "type", "error", "code", "module"]


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def page(text, size=(1240, 1754), font_size=22):
    """Returns black print on white. The defaults are those of A4 at 150 dots an inch, in print of about 11 points."""
    sheet, font = Image.new("RGB", size, "white"), ImageFont.load_default(font_size)
    margin, lines = size[0] // 18, [""]
    for word in text.split():
        if font.getlength(lines[-1] + word) > size[0] - 2 * margin:
            lines.append("")
        lines[-1] += f"{word} "
    ImageDraw.Draw(sheet).multiline_text((margin, margin), "\n".join(lines), "black", font, spacing=font_size // 4)
    return sheet
