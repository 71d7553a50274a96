"""What it costs to reach step 1, and how that grows with the dataset."""

import json
import subprocess
from typing import Any

from benchmarks.harness import LLAMAFACTORY, MIB, job, main, report
from benchmarks.meter import children_cpu
from tests.support.jobs import PROBE

_ANY_ATTENTION = PROBE / "without_flash_attention.py"
_FIRST_STEP = {"settings": {"max_steps": 1}, "env": {"PROBE_EVERY": "1", "PROBE_DIGESTS": "0", "MAX_PIXELS": "1003520"}}


def first_step(name: str, rows: int, runs: int = 1, **fields: Any) -> dict[str, Any]:
    batches = [job(name, rows, **_FIRST_STEP | fields).run().ok().batches()[0] for _ in range(runs)]
    return min(batches, key=lambda batch: batch["cpu"])


def big() -> None:
    ours, stock = first_step("big", 30_000, runs=3)["cpu"], first_step("big", 8, runs=3, plugin=False)["cpu"]
    figure = f"{ours:.1f} CPU s, {ours / stock:.2f}x stock on 8 rows"
    report("big, 30,000 rows, time to step 1", figure, ours <= 1.15 * stock)


def video() -> None:
    settings = {"max_steps": 2}
    run = job("video", 150_000, family="internvl", length=8192, settings=settings, env=_FIRST_STEP["env"]).run().ok()
    first, second = (batch["loader_cpu"] for batch in run.batches())
    report("video, 150,000 rows, InternVL, loader CPU", f"{first:.1f} s at step 1, {second:.1f} s at step 2")


def multi() -> None:
    fields = {"family": "pixtral", "workers": 1, "settings": {"max_steps": 6}, "env": _FIRST_STEP["env"]}
    small, large = (job("multi", rows, f"{rows}", **fields) for rows in (3_000, 3_000_000))
    before, after = (run.run().ok().batches()[-1]["pss"] for run in (small, large))
    report("multi, memory of 3,000,000 rows over 3,000", f"{(after - before) / MIB:+.0f} MiB", after - before < 100e6)
    cache = sum(path.stat().st_size for path in (large.out / "cache").rglob("*") if path.is_file())
    share = cache / large.datasets[0].stat().st_size
    report("multi, cache over data", f"{share:.2%}", share < 0.02)


def packing() -> None:
    """Counted in steps, so that every pack is as full as can be."""
    pixels = {"image_max_pixels": 262144} if LLAMAFACTORY else {"max_pixels": 262144}
    switch = {"neat_packing": True} if LLAMAFACTORY else {"packing": True, "external_plugins": _ANY_ATTENTION}
    env = _FIRST_STEP["env"] | {"PROBE_EVERY": "1000"}
    unpacked = first_step("mixed", 20_000, length=4096, settings=pixels | {"max_steps": 1}, env=env)["cpu"]
    run = job("mixed", 20_000, length=4096, settings=pixels | switch | {"max_steps": 100}, env=env).run().ok()
    fill, ratio = run.summary()["train"]["tokens"] / (100 * 4096), run.batches()[0]["cpu"] / unpacked
    report("mixed, 20,000 rows, packed at 4096, fill", f"{fill:.2%}", fill >= 0.98)
    report("mixed, 20,000 rows, packed at 4096, time to step 1", f"{ratio:.2f}x unpacked", ratio <= 1.5)


def check() -> None:
    """Stock's pass over 30,000 rows is extrapolated from the slope between 8 and 200."""
    if not LLAMAFACTORY:
        return
    few, many = (first_step("big", rows, plugin=False)["cpu"] for rows in (8, 200))
    run, before = job("big", 30_000), children_cpu()
    command = [run.bin / "vlm-stream", *run.tool_arguments("check", "--json")]
    checked = json.loads(subprocess.check_output(command, env=run.environment()))["checked"]
    ours, stock = children_cpu() - before, (many - few) / 192 * checked
    figure = f"{ours:.0f} CPU s, {stock / ours:.0f}x cheaper than stock's {stock:,.0f}"
    report(f"big, check of {checked:,} rows", figure, stock >= 30 * ours)


if __name__ == "__main__":
    main(big, video, multi, packing, check)
