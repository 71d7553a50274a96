"""Runs under memory caps, and over a long stretch. `tests.support.capped` needs root for its private /dev/shm."""

from typing import Any

from benchmarks.harness import LLAMAFACTORY, MIB, job, main, report, run_capped


def same_under_a_cap(name: str, rows: int, label: str, **fields: Any) -> None:
    free = job(name, rows, "free", **fields).run().ok()
    capped, seen = run_capped(job(name, rows, label, workers=16, options={"memory_limit": "4GiB"}, **fields), gib=4)
    same = all(capped.tensors(split) == free.tensors(split) for split in ("train", "eval"))
    figure = (
        f"peak {seen['peak_pss_gib']} GiB, {seen['oom_kills']} kills, {seen['orphans']} orphans, same batches: {same}"
    )
    report(f"{name} ({label}), 16 workers, 4 GiB", figure, same and not seen["oom_kills"] + seen["orphans"])


def multi() -> None:
    same_under_a_cap("multi", 48, "whole", length=16384)


def evaluation() -> None:
    settings = {"eval_strategy": "steps", "eval_steps": 18}
    same_under_a_cap("multi", 48, "evaluating", length=16384, validation=0.25, settings=settings)


def ocr() -> None:
    settings = {"image_max_pixels": 16777216} if LLAMAFACTORY else {}
    same_under_a_cap("ocr", 24, "full-resolution", family="qwen3_vl", length=16384, settings=settings)


def eight_ranks() -> None:
    if LLAMAFACTORY:
        run, seen = run_capped(job("big", 200, ranks=8, workers=16, options={"memory_limit": "14GiB"}), gib=14)
        once = sorted(run.tags()) == sorted(f"big-{row}" for row in range(200))
        figure = f"peak {seen['peak_pss_gib']} GiB, {seen['oom_kills']} kills, every row once: {once}"
        report("big, 8 ranks of 16 workers, 14 GiB", figure, once and not seen["oom_kills"])


def long_run() -> None:
    """Small pixel limits keep it short. Every photo is still decoded in full."""
    settings = {"logging_steps": 100} | ({"image_max_pixels": 4096} if LLAMAFACTORY else {"max_pixels": 4096})
    env = {"PROBE_EVERY": "50", "PROBE_DIGESTS": "0"}
    run = (
        job("qa", 50_000, batch=16, settings=settings, env=env, options={"memory_limit": "80%"}).run(seconds=7200).ok()
    )
    readings = [batch for batch in run.batches() if "pss" in batch]
    early, late = readings[4:14], readings[-10:]
    growth, files = (max(r[key] for r in late) - max(r[key] for r in early) for key in ("pss", "files"))
    report(
        "qa, 50,000 rows, growth after warm-up",
        f"{growth / MIB:+.0f} MiB, {files:+} files",
        growth < 50e6 and files < 4,
    )
    share = late[-1]["guard_cpu"] / late[-1]["loader_cpu"]
    report("qa, the guard's CPU time over the loader's", f"{share:.2%}", share < 0.02)


if __name__ == "__main__":
    main(multi, evaluation, ocr, eight_ranks, long_run)
