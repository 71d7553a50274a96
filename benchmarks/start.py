"""What it costs to reach step 1, and how that grows with the dataset."""

from typing import Any

from benchmarks.harness import MIB, job, main, report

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


if __name__ == "__main__":
    main(big, video, multi)
