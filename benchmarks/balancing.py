"""What balanced steps gain, on the batches that reach the model, and what measuring rows for them costs."""

import json
from typing import Any

from benchmarks.harness import LLAMAFACTORY, job, main, report
from tests.support.jobs import Job, Result
from tests.support.warm import run_tool, run_warm

_ROWS = 2048
_TARGETS = {(8, 1, 8): 0.78, (2, 4, 4): 0.82, (4, 4, 16): 0.93, (8, 8, 1): 0.75}  # by ranks, batch and accumulation


def balanced(name: str, rows: int, balance: str, pixels: int, every: int = 10**6, **fields: Any) -> Job:
    limit = {"image_max_pixels": pixels} if LLAMAFACTORY else {}
    env = {"PROBE_DIGESTS": "0", "PROBE_EVERY": str(every), "MAX_PIXELS": str(pixels)}
    fields = {"length": 8192, "workers": 1, **fields, "settings": limit | fields.get("settings", {})}
    return job(name, rows, f"balance-{balance}", options={"balance": balance}, env=env, **fields)


def useful_share(run: Result, ranks: int) -> float:
    batches = run.batches()
    waited_for = (max(batch["padded"] for batch in batches[i : i + ranks]) for i in range(0, len(batches), ranks))
    return sum(sum(batch["lengths"]) for batch in batches) / (ranks * sum(waited_for))


def useful() -> None:
    """`auto` gets a run of its own where it differs from `rows`. `none` is what `check` predicts."""
    for (ranks, batch, accumulation), target in _TARGETS.items():
        layout = {"ranks": ranks, "batch": batch, "accumulation": accumulation}
        checked = run_tool(balanced("mixed", _ROWS, "auto", 589_824, **layout), "check", "--json", "--ranks", ranks)
        predicted = json.loads(checked[1])["useful_share"]
        what = f"mixed, {ranks} x {batch} x {accumulation}"
        report(f"{what}, predicted", ", ".join(f"{mode} {share:.1%}" for mode, share in predicted.items()))
        for mode in ["auto"] if predicted["auto"] == predicted["rows"] else ["auto", "rows"]:
            run = run_warm(balanced("mixed", _ROWS, mode, 589_824, **layout), seconds=3600).ok()
            share, is_held_to_target = useful_share(run, ranks), predicted[mode] == predicted["rows"] or batch == 1
            report(f"{what}, {mode}", f"{share:.1%} useful", share >= target or not is_held_to_target)


def step() -> None:
    """With real forward and backward passes, in CPU time of the rank's training thread."""
    fields = {"batch": 4, "accumulation": 8, "step_seconds": None, "settings": {"max_steps": 9}}
    seconds = {}
    for mode in "none", "rows":
        batches = run_warm(balanced("mixed", _ROWS, mode, 262_144, **fields), seconds=3600).ok().batches()
        seconds[mode] = (batches[-8]["training_cpu"] - batches[0]["training_cpu"]) / 8
    ratio = seconds["none"] / seconds["rows"]
    report("mixed, 1 x 4 x 8, a step", f"{seconds['rows']:.1f} CPU s with rows, {ratio:.2f}x as fast", ratio >= 1.3)


def cost() -> None:
    """The best of three runs of each, in turn."""
    fields = {"batch": 4, "accumulation": 4, "every": 6, "settings": {"max_steps": 13}}
    first_step, per_row = {"none": [], "rows": []}, {"none": [], "rows": []}
    for mode in ["none", "rows"] * 3:
        batches = balanced("big", 2048, mode, 589_824 if LLAMAFACTORY else 1_003_520, **fields).run().ok().batches()
        first, last = batches[0], batches[-4]
        first_step[mode].append(first["cpu"])
        per_row[mode].append(last["loader_cpu"] + last["fetching_cpu"] - first["fetching_cpu"])
    later, dearer = (min(figures["rows"]) / min(figures["none"]) for figures in (first_step, per_row))
    report("big, time to step 1, rows against none", f"{later:.2f}x", later <= 1.2)
    report("big, loader CPU per row, rows against none", f"{dearer:.2f}x", dearer < 1.1)


if __name__ == "__main__":
    main(useful, step, cost)
