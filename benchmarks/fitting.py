"""How much of the length limit fitted rows use, with the model really running on them."""

import json
from statistics import mean
from typing import Any

from benchmarks.harness import LLAMAFACTORY, job, main, report

_FULL_RESOLUTION = {"image_max_pixels": 16777216} if LLAMAFACTORY else {"use_logits_to_keep": True}


def fill(name: str, rows: int, family: str, length: int, target: float, **settings: Any) -> None:
    training = job(name, rows, family, family=family, length=length, step_seconds=None, settings=settings)
    batches, text = training.run().ok().batches(), training.datasets[0].read_text()
    records = json.loads(text) if text.startswith("[") else map(json.loads, text.splitlines())
    learnt = "".join(batch["answers"][0] for batch in batches)
    whole = sum(record["messages"][-1]["content"] in learnt for record in records)
    lengths = [batch["lengths"][0] for batch in batches]
    figure = f"{whole} of {rows} answers whole, {mean(lengths) / length:.0%} of the limit used"
    report(f"{name} on {family} at {length}", figure, whole == rows and target * length <= mean(lengths) <= length)


def ocr() -> None:
    fill("ocr", 24, "qwen3_vl", 8192, 0.9, **_FULL_RESOLUTION)


def multi() -> None:
    fill("multi", 48, "pixtral", 2048, 0.75)


def qa() -> None:
    fill("qa", 200, "internvl", 2048, 0.6, **{"crop_to_patches": True} if LLAMAFACTORY else {})


def video() -> None:
    for family in "qwen2_5_vl", "qwen3_vl":
        fill("video", 16, family, 2048, 0, **{} if LLAMAFACTORY else _FULL_RESOLUTION)


if __name__ == "__main__":
    main(ocr, multi, qa, video)
