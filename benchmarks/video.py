"""The first and a later epoch of `video`, against stock. Each figure is the median of three rounds, or of RUNS."""

import json
import statistics
import time

from benchmarks.harness import LLAMAFACTORY, RUNS, job, keep_for_chart, main, report
from benchmarks.meter import Measured, measure
from tests.support.cache import cached_workload
from vlm_data_plugin.media.video_reader import open_video

# The first epoch's targets are floors: the measured ratios, less the 20% by which runs vary.
TARGETS = {"first epoch": 1.5 if LLAMAFACTORY else 1.8, "later epoch": 10}
ROWS, EPOCHS = 20, 4
MARGIN = 4  # rows at each end of a span, where the worker is further ahead of the trainer or less far than in between


def run(plugin: bool) -> Measured:
    """From an empty cache. Both hosts take 16 frames of a video. Stock's epochs are all alike, so it gets one."""
    settings = {"video_maxlen": 16} if LLAMAFACTORY else {"lazy_tokenize": True}
    settings |= {"num_train_epochs": EPOCHS if plugin else 1, "logging_steps": 50}
    env = {"PROBE_DIGESTS": "0", "PROBE_EVERY": str(MARGIN), "FPS_MAX_FRAMES": "16"}
    fields = {"length": 16384, "workers": 1, "shuffle": False, "plugin": plugin, "settings": settings, "env": env}
    return measure(job("video", ROWS, "ours" if plugin else "stock", **fields))


def cpu_per_row(measured: Measured, start: int, stop: int) -> float:
    """Of the whole process tree, in seconds."""
    batches = measured.result.batches()[start + MARGIN : stop - MARGIN + 1]
    return (batches[-1]["cpu"] - batches[0]["cpu"]) / (len(batches) - 1)


def decoding_alone() -> float:
    records = cached_workload("video", ROWS).read_text().splitlines()[MARGIN + 1 : ROWS - MARGIN + 1]
    started = time.process_time()
    for record in records:
        with open_video(json.loads(record)["videos"][0]) as container:
            for _ in container.decode(video=0):
                pass
    return (time.process_time() - started) / len(records)


def one_round() -> dict[str, float]:
    stock, ours = run(plugin=False), run(plugin=True)
    return {
        "decoding every frame": decoding_alone(),
        "stock": cpu_per_row(stock, 0, ROWS),
        "first epoch": cpu_per_row(ours, 0, ROWS),
        "later epoch": cpu_per_row(ours, ROWS, ROWS * EPOCHS - MARGIN),
        "stock peak": stock.peak / 2**30,
        "peak": ours.peak / 2**30,
    }


def epochs() -> None:
    rounds = [one_round() for _ in range(RUNS)]
    median = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    for name in "decoding every frame", "stock":
        report(f"video, {name}", f"{1000 * median[name]:.0f} CPU ms a row")
    for name, target in TARGETS.items():
        ratio = statistics.median(each["stock"] / each[name] for each in rounds)
        report(f"video, {name}", f"{1000 * median[name]:.0f} CPU ms a row, {ratio:.2f}x", ratio >= target)
    modes = "stock", *TARGETS, "decoding every frame"
    keep_for_chart("video", {mode: {"cpu_ms": 1000 * median[mode]} for mode in modes})
    report("video, peak memory", f"{median['peak']:.2f} GiB, stock {median['stock peak']:.2f}")


if __name__ == "__main__":
    main(epochs)
