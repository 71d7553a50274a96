"""What balanced steps gain, on the batches that reach the model, and what measuring rows for them costs."""

import itertools
import json
import statistics
import timeit
from typing import Any

import torch

from benchmarks.harness import LLAMAFACTORY, job, main, report
from tests.hosts.test_balancing import useful_share
from tests.support.jobs import PROBE, Job
from tests.support.letters import dataset_of, rows_file
from tests.support.warm import run_tool, run_warm
from vlm_data_plugin.hosts.trainer.row_loss import RowLoss
from vlm_data_plugin.loader.step_record import StepRecord
from vlm_data_plugin.types import BatchRow

_ROWS = 2048
# The least useful share by ranks, batch size and accumulation: under DDP, and in lock-step.
_TARGETS = {(8, 1, 8): (0.89, 0), (8, 4, 4): (0.92, 0.88), (8, 8, 1): (0.75, 0.75)}


def balanced(name: str, rows: int, balance: str, pixels: int, every: int = 10**6, **fields: Any) -> Job:
    limit = {"image_max_pixels": pixels} if LLAMAFACTORY else {}
    env = {"PROBE_DIGESTS": "0", "PROBE_EVERY": str(every), "MAX_PIXELS": str(pixels)}
    fields = {"length": 8192, "workers": 1, **fields, "settings": limit | fields.get("settings", {})}
    return job(name, rows, f"balance-{balance}", options={"balance": balance}, env=env, **fields)


def useful() -> None:
    """The shares with the default `auto` are counted on real batches. `none` is what `check` predicts for DDP."""
    for (ranks, batch, accumulation), targets in _TARGETS.items():
        layout = {"ranks": ranks, "batch": batch, "accumulation": accumulation}
        checked = run_tool(balanced("mixed", _ROWS, "auto", 589_824, **layout), "check", "--json", "--ranks", ranks)
        predicted = json.loads(checked[1])["useful_share"]
        what = f"mixed, {ranks} x {batch} x {accumulation}"
        report(f"{what}, predicted", ", ".join(f"{mode} {share:.1%}" for mode, share in predicted.items()))
        batches = run_warm(balanced("mixed", _ROWS, "auto", 589_824, **layout), seconds=3600).ok().batches()
        for is_lock_step, target in enumerate(targets):
            share = useful_share(batches, ranks, is_lock_step)
            report(f"{what}, {'in lock-step' if is_lock_step else 'under DDP'}", f"{share:.1%} useful", share >= target)


def step() -> None:
    """With real forward and backward passes, in CPU time of the rank's training thread, on the same rows."""
    fields = {"batch": 4, "accumulation": 8, "step_seconds": None, "shuffle": False}
    seconds = {}
    for plugin in False, True:
        batches = run_warm(balanced("mixed", 288, "auto", 262_144, plugin=plugin, **fields), 3600).ok().batches()
        seconds[plugin] = (batches[-8]["training_cpu"] - batches[0]["training_cpu"]) / 8
    ratio = seconds[False] / seconds[True]
    report("mixed, 1 x 4 x 8, a step", f"{seconds[True]:.1f} CPU s, {ratio:.2f}x as fast as stock", ratio >= 1.4)


def slow_rows() -> None:
    """One row in 100 takes as long as 30 steps. A step has waited if it comes over half a step late."""
    transform = f"{PROBE.parent / 'transforms.py'}:one_in_100_is_slow"
    for batch, accumulation in (1, 1), (2, 2):
        fields = {"batch": batch, "accumulation": accumulation, "step_seconds": 0.1 / accumulation, "workers": 8}
        made = job("text", 2400, "slow", options={"transform": transform}, settings={"max_steps": 600}, **fields)
        times = [each["time"] for each in run_warm(made).ok().batches()[::accumulation]][150:]
        seconds = [later - earlier for earlier, later in itertools.pairwise(times)]
        late = sum(each > 1.5 * statistics.median(seconds) for each in seconds)
        report(f"slow rows, 1 x {batch} x {accumulation}", f"{late} of {len(seconds)} steps waited", not late)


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


def recording() -> None:
    """Two real runs differ by more than this cost, so the added work is timed alone, against the time of a real step.

    That work does not depend on the size of the vocabulary, so a small vocabulary keeps the noise low.
    """
    fields = {"batch": 4, "accumulation": 2, "step_seconds": None, "shuffle": False}
    run = run_warm(balanced("mixed", 72, "none", 262_144, **fields), 3600).ok()
    batches = run.batches()
    step_seconds = (batches[-2]["training_cpu"] - batches[0]["training_cpu"]) / 8
    tokens = round(statistics.mean(batch["padded"] for batch in batches)) // 4
    logits, labels = torch.randn(4 * tokens, 8, requires_grad=True), torch.randint(0, 8, (4 * tokens,))
    rows = [BatchRow(0, number, tokens, 0, tokens) for number in range(4)]
    folder = run.out
    components, record = dataset_of(rows_file(folder, 4)).components, StepRecord(folder, 0, 1)
    record.start_after(0)

    def plain() -> None:
        torch.nn.functional.cross_entropy(logits, labels)

    def recorded() -> None:
        with (loss := RowLoss(rows)).watching():
            plain()
        record.add_rows(1, components, rows, loss.sums())
        record.flush()

    added = 2 * (timeit.timeit(recorded, number=200) - timeit.timeit(plain, number=200)) / 200
    figure = f"{1000 * added:.2f} ms, {added / step_seconds:.2%} of a step of {1000 * step_seconds:.0f} ms"
    report("mixed, 1 x 4 x 2, recording the loss of each row", figure, added < 0.02 * step_seconds)


if __name__ == "__main__":
    main(useful, step, slow_rows, cost, recording)
