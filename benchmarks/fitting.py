"""What fitted rows keep, with the model really running on them, and what fitting a video or a huge row costs."""

import json
import multiprocessing
import resource
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from statistics import mean
from typing import Any

import torch

from benchmarks.harness import LLAMAFACTORY, MIB, job, main, report
from tests.support.cache import cached_models, cached_workload
from tests.support.data import dialogue
from tests.support.encoders import load, parts
from tests.support.workloads import WORDS
from vlm_data_plugin.errors import OverlongRow
from vlm_data_plugin.media.video_reader import probe_video

_NO_LIMIT = 2**30
_FULL_RESOLUTION = {"image_max_pixels": 16777216} if LLAMAFACTORY else {"use_logits_to_keep": True}


def fill(name: str, rows: int, family: str, length: int, target: float, **settings: Any) -> None:
    training = job(name, rows, family, family=family, length=length, step_seconds=None, settings=settings)
    run, text = training.run().ok(), training.datasets[0].read_text()
    records = json.loads(text) if text.startswith("[") else map(json.loads, text.splitlines())
    labelled = "".join(batch["answers"][0] for batch in run.batches())
    whole = sum(record["messages"][-1]["content"] in labelled for record in records)
    lengths = [batch["lengths"][0] for batch in run.batches()]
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
        host = parts(cached_models(), family)
        for seconds, record in _one_video_of_each_length().items():
            ours, stock = (int(load(host, record, limit)[1]["video_grid_thw"][0, 0]) for limit in (2048, _NO_LIMIT))
            report(f"{seconds} s on {family} at 2048", f"{ours} of {stock} pairs of frames", ours == stock)


def video_cost() -> None:
    """Fitting a video of 20 seconds to 2048 tokens, against the template's own encoding of all of it. Best of three."""
    if LLAMAFACTORY:
        return
    record = _one_video_of_each_length()[20]
    for family in "qwen2_5_vl", "qwen3_vl":
        host = parts(cached_models(), family)
        host.encoder.decoding = "exact"  # the default, once the self-check has passed
        stock = min(_cost(partial(_encode_as_stock, host, record)) for _ in range(3))[0]
        with host.encoder.shortcuts():
            first = min(_cost(partial(load, host, record, 2048)) for _ in range(3))[0]
        figure = f"{first:.2f} CPU s with nothing measured before, {first / stock:.2f}x stock's {stock:.2f}"
        report(f"fitting 20 s on {family}", figure, first <= stock)


def _one_video_of_each_length() -> dict[int, dict[str, Any]]:
    records = map(json.loads, cached_workload("video", 16).read_text().splitlines())
    return {round(probe_video(record["videos"][0]).seconds): record for record in records}


def _encode_as_stock(host: Any, record: dict[str, Any]) -> None:
    template = host.encoder._template
    template.max_length = None  # this runs in a fork
    host.collate([template.encode(record)])


def huge() -> None:
    """One row with 5 MB of text, against encoding it once as stock does. Best of three."""
    host, prose = parts(cached_models(), "qwen2_5_vl"), " ".join(WORDS)
    text = (prose * (5_000_000 // len(prose) + 1))[:5_000_000]
    turns = [text[start : start + 250] for start in range(0, len(text), 250)]
    load(host, dialogue("Warm?", "up " * 3000), 2048)
    stock = min(_cost(partial(load, host, dialogue(text, "Yes."), _NO_LIMIT)) for _ in range(3))
    for name, texts in {"a prompt": [text, "Yes."], "an answer": ["Why?", text], "20,000 messages": turns}.items():
        for limit in 2048, 32768:
            seconds, mib = min(_cost(partial(load, host, dialogue(*texts), limit)) for _ in range(3))
            figure = f"{seconds:.1f} s and {mib:.0f} MiB, {seconds / stock[0]:.2f}x and {mib / stock[1]:.2f}x stock's"
            report(f"5 MB as {name}, at {limit}", figure, seconds < 5 and mib < 200)


def _cost(work: Callable[[], object]) -> tuple[float, float]:
    """CPU seconds, and MiB added at the peak. A fork starts with a peak of its own."""

    def measure() -> None:
        before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
        with suppress(OverlongRow):  # as a long prompt is skipped
            work()
        added = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / MIB
        sender.send((time.process_time() - started, added))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=measure)
    process.start()
    sender.close()
    figures = receiver.recv()
    process.join()
    return figures


if __name__ == "__main__":
    # A fork hangs once this process has used the threads of PyTorch or decord, so the benchmarks that fork come first.
    torch.set_num_threads(1)
    main(video_cost, huge, ocr, multi, qa, video)
