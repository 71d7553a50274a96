"""The plugin's default options against the usual stock mode, with a batch size of 2, 8 micro-batches and 4 workers.

The CPU time per row is the time of a whole run less the time of a run on a few rows, so it includes stock's pass over
the data, and leaves out the start-up. The model's step is skipped. Each figure is the median of three rounds, or of
RUNS.
"""

import statistics
from typing import Any

from benchmarks.harness import LLAMAFACTORY, RUNS, job, main, report
from benchmarks.meter import measure
from tests.support.jobs import PROBE

_FEW_ROWS = 16


def _cpu(name: str, rows: int, plugin: bool, settings: dict[str, Any], length: int) -> float:
    env = {"PROBE_DIGESTS": "0", "MAX_PIXELS": "1003520"}
    fields = {"plugin": plugin, "batch": 2, "accumulation": 8, "workers": 4, "length": length, "env": env}
    return measure(job(name, rows, f"defaults-{plugin}", settings={"logging_steps": 50, **settings}, **fields)).cpu


def _compare(name: str, rows: int, target: float, packed: bool = False) -> None:
    settings: dict[str, Any] = {}
    if packed:
        settings = {"packing": True} | (
            {} if LLAMAFACTORY else {"external_plugins": PROBE / "without_flash_attention.py"}
        )

    def ms_per_row(plugin: bool) -> float:
        whole, few = (_cpu(name, count, plugin, settings, 4096 if packed else 16384) for count in (rows, _FEW_ROWS))
        return 1000 * (whole - few) / (rows - _FEW_ROWS)

    rounds = [(ms_per_row(False), ms_per_row(True)) for _ in range(RUNS)]
    stock, ours = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(theirs / own for theirs, own in rounds)
    label = f"{name}, packed" if packed else name
    report(label, f"{ours:.1f} CPU ms a row, stock {stock:.1f}, {ratio:.2f}x, target {target}", ratio >= target)


def photos() -> None:
    _compare("photos", 400, 1.5)


def shots() -> None:
    _compare("shots", 300, 1)


def small() -> None:
    _compare("small", 1000, 1)


def multi() -> None:
    _compare("multi", 80, 1)


def packed() -> None:
    _compare("photos", 400, 1, packed=True)


def text() -> None:
    _compare("text", 8000, 0.9)


if __name__ == "__main__":
    main(photos, shots, small, multi, packed, text)
