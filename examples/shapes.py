"""Writes a small dataset of coloured shapes, which both hosts read.

python examples/shapes.py OUT_DIR [WRONG]

WRONG is the number of rows that get the answer of another shape and colour, for `vlm-stream report` to find.
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ["red", "green", "blue", "orange"]
SHAPES = {"triangle": 3, "square": 4, "hexagon": 6}


def main(out: Path, wrong: int = 0, rows: int = 200) -> None:
    (out / "images").mkdir(parents=True, exist_ok=True)
    chance, wrong_rows = random.Random(0), random.Random(1).sample(range(rows), wrong)
    with (out / "shapes.jsonl").open("w") as file:
        for number in range(rows):
            colour, shape = chance.choice(COLOURS), chance.choice(list(SHAPES))
            side = chance.choice([224, 224, 224, 336, 336, 1400])
            image, path = Image.new("RGB", (side, side), "white"), out.absolute() / "images" / f"{number}.png"
            ImageDraw.Draw(image).regular_polygon((side / 2, side / 2, side / 3), SHAPES[shape], fill=colour)
            image.save(path)
            if number in wrong_rows:
                colour, shape = COLOURS[COLOURS.index(colour) - 1], list(SHAPES)[list(SHAPES).index(shape) - 1]
            messages = [
                {"role": "user", "content": "<image>Name it."},
                {"role": "assistant", "content": f"shape={shape}; colour={colour}"},
            ]
            file.write(json.dumps({"messages": messages, "images": [str(path)]}) + "\n")
    entry = {
        "file_name": "shapes.jsonl",
        "formatting": "sharegpt",
        "columns": {"messages": "messages", "images": "images"},
        "tags": {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"},
    }
    (out / "dataset_info.json").write_text(json.dumps({"shapes": entry}, indent=2))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
