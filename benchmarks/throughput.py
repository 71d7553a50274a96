"""The plugin side by side with each stock mode, with the model's step skipped.

A comparison gives the median of three runs, or of RUNS. Stock streaming, which no target is set against, runs once.
"""

import json
import math
import statistics
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from PIL import Image

from benchmarks.harness import LLAMAFACTORY, RUNS, job, keep_for_chart, main, report
from benchmarks.meter import Measured, measure
from tests.support.cache import cached_workload
from tests.support.jobs import PROBE

# Streaming gets the settings that start soonest, which all but turn its shuffling off.
if LLAMAFACTORY:
    STOCK = {"eager": {}, "streaming": {"streaming": True, "buffer_size": 1, "preprocessing_batch_size": 1}}
    STOCK["streaming"]["accelerator_config"] = {"dispatch_batches": False}
else:
    STOCK = {"lazy": {"lazy_tokenize": True}, "streaming": {"streaming": True, "shuffle_buffer_size": 1}}
USUAL = next(iter(STOCK))
_FITS_ALL = 16384
_SPANS = 10  # of a run, between which its CPU time is read
_FEW_ROWS = 8


@dataclass(frozen=True)
class Work:
    """`limit` is the plugin's. Stock encodes a row whole before it drops it, so its limit lets every row through."""

    name: str
    family: str = "qwen2_5_vl"
    limit: int = _FITS_ALL
    max_pixels: int = 1003520  # of Qwen-VL in ms-swift

    def run(self, mode: str, rows: int, **more: Any) -> Measured:
        settings = {"max_steps": rows, "logging_steps": 50, **STOCK.get(mode, {}), **more}
        env = {"PROBE_EVERY": str(max(rows // _SPANS, 1)), "PROBE_DIGESTS": "0", "MAX_PIXELS": str(self.max_pixels)}
        ours = {"options": {"decode": mode}, "length": self.limit}
        fields = {"plugin": False, "length": _FITS_ALL} if mode in STOCK else ours
        label = f"{mode}-{rows}{'-resumed' * ('resume_from_checkpoint' in more)}"
        return measure(job(self.name, rows, label, family=self.family, workers=1, settings=settings, env=env, **fields))

    def one_round(self, modes: Iterable[str], rows: int) -> dict[str, dict[str, float]]:
        table = {"decoding alone": {"cpu_ms": self.floor()}}
        for mode in [*modes, "exact", "fast"]:
            run = self.run(mode, rows)
            table[mode] = {
                "cpu_ms": 1000 * self.cpu_per_row(mode, run, rows),
                "rows_per_s": run.rows_per_second,
                "first_step_s": run.first_step,
                "peak_gib": run.peak / 2**30,
                "whole_run_s": run.cpu,
            }
        return table

    def cpu_per_row(self, mode: str, run: Measured, rows: int) -> float:
        """Over the middle of the run. Stock's pass before step 1 is what that takes longer than for a few rows."""
        _, first, *_, last = (batch for batch in run.result.batches() if "cpu" in batch)
        seconds = (last["cpu"] - first["cpu"]) / (last["step"] - first["step"])
        if mode == "eager":
            seconds += (run.first_step - self.run(mode, _FEW_ROWS).first_step) / (rows - _FEW_ROWS)
        return seconds

    def compare(self, rows: int, exact: float, fast: float) -> None:
        """A ratio is taken within each round, whose runs saw much the same load on the machine."""
        rounds = [self.one_round([USUAL] if number else STOCK, rows) for number in range(RUNS)]
        table = {
            mode: {key: statistics.median(each[mode][key] for each in rounds if mode in each) for key in figures}
            for mode, figures in rounds[0].items()
        }
        for mode, figures in table.items():
            report(f"{self.name}, {mode}", ", ".join(f"{key} {value:.2f}" for key, value in figures.items()))
        for mode, target in ("exact", exact), ("fast", fast):
            ratio = statistics.median(each[USUAL]["cpu_ms"] / each[mode]["cpu_ms"] for each in rounds)
            report(f"{self.name}, {mode} against {USUAL}", f"{ratio:.2f}x, target {target}", ratio >= target)
        self.judge_whole_run({mode: table[mode]["whole_run_s"] for mode in [*STOCK, "exact"]})
        keep_for_chart(self.name, table)

    def judge_whole_run(self, totals: dict[str, float]) -> None:
        stock = min(totals.get(mode, math.inf) for mode in STOCK)
        figure = f"{totals['exact']:.1f} CPU s, the faster stock mode {stock:.1f}"
        report(f"{self.name}, start to finish", figure, totals["exact"] <= stock)

    def floor(self) -> float:
        text = cached_workload(self.name, 24).read_text()
        records = json.loads(text) if text.startswith("[") else list(map(json.loads, text.splitlines()))
        started = time.process_time()
        for record in records:
            for path in record["images"]:
                Image.open(path).load()
        return 1000 * (time.process_time() - started) / len(records)


def big() -> None:
    """The targets are floors: the measured ratios, less the 20% by which runs vary."""
    Work("big").compare(300, *(3.4, 4) if LLAMAFACTORY else (2.6, 2.4))


def qa() -> None:
    if not LLAMAFACTORY:
        Work("qa", "internvl").compare(300, exact=2.2, fast=2.2)


def ocr() -> None:
    if not LLAMAFACTORY:
        Work("ocr", "qwen3_vl", limit=8192).compare(40, exact=1, fast=1)


def fitted() -> None:
    """Whole runs in which most rows are fitted, with and without packing. Stock gets a limit that keeps every row."""
    full_size = {"image_max_pixels": 16777216, "crop_to_patches": True} if LLAMAFACTORY else {}
    packing = {"packing": True}
    if not LLAMAFACTORY:
        packing["external_plugins"] = PROBE / "without_flash_attention.py"
    for work, rows in (Work("qa", "internvl", limit=2048), 200), (Work("ocr", "qwen3_vl", 8192, 2**24), 48):
        for label, settings in ("unpacked", full_size), ("packed", full_size | packing):
            # Stock cannot pack lazily, and a number of steps would mean other rows with packing.
            settings = settings | {"max_steps": None} | ({"lazy_tokenize": None} if "packing" in settings else {})
            ours, stock = (min(work.run(mode, rows, **settings).cpu for _ in range(RUNS)) for mode in ("exact", USUAL))
            figure = f"{ours:.1f} CPU s, {ours / stock:.2f}x stock's {stock:.1f}"
            report(f"{work.name} at {work.limit}, {label}", figure, ours < stock)


def others() -> None:
    workloads = [(Work("text"), 200), (Work("mixed"), 200), (Work("multi"), 48), (Work("ocr", "qwen3_vl"), 24)]
    workloads += [(Work("qa", "internvl"), 200)] * LLAMAFACTORY
    for work, rows in workloads:
        runs = {"exact": work.run("exact", rows)}
        for mode in STOCK:
            try:
                runs[mode] = work.run(mode, rows)
            except RuntimeError:
                report(f"{work.name}, {mode}", "stock fails here")
        work.judge_whole_run({mode: run.cpu for mode, run in runs.items()})
        report(f"{work.name}, peak GiB", ", ".join(f"{mode} {run.peak / 2**30:.2f}" for mode, run in runs.items()))


def resume() -> None:
    """From step 96 of 100. Every mode resumes a checkpoint of the plugin's, which stock reads like its own."""
    saved = Work("big").run("fast", 100, save_strategy="steps", save_steps=96).result.out / "checkpoint-96"
    for mode in [*STOCK, "exact"]:
        resumed = Work("big").run(mode, 100, resume_from_checkpoint=saved, max_steps=97)
        report(f"big, {mode}, one step after resuming", f"{resumed.cpu:.1f} CPU s")


def rank() -> None:
    """All threads of the rank, less the training thread's time in the Trainer, which is the same without the plugin."""
    early, *_, late = Work("big").run("exact", 120).result.batches()[20:]
    ms = 1000 * (late["fetching_cpu"] - early["fetching_cpu"]) / (late["step"] - early["step"])
    report("big, work in the rank's own process", f"{ms:.1f} ms a batch", ms < 5)


if __name__ == "__main__":
    main(big, qa, ocr, fitted, others, resume, rank)
