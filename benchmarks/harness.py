"""What the benchmarks share: jobs on the reference workloads, and a report against targets."""

import json
import os
import shutil
import sys
from collections.abc import Callable
from typing import Any

from tests.support.cache import CACHE, ROOT, cached_models, cached_workload
from tests.support.jobs import HOST, Job, Result

MIB = 2**20
LLAMAFACTORY = HOST == "llamafactory"
RUNS = int(os.environ.get("RUNS", "3"))

_missed: list[str] = []


def job(name: str, rows: int, label: str = "run", **fields: Any) -> Job:
    """It starts with no cache and no output."""
    out = CACHE / "benchmarks" / f"{HOST}-{name}-{label}"
    shutil.rmtree(out, ignore_errors=True)
    return Job(cached_models(), out, [cached_workload(name, rows)], **fields)


def run_capped(capped: Job, gib: float, shm_mib: int = 64) -> tuple[Result, dict[str, Any]]:
    """The run, and what `tests.support.capped` saw of it."""
    tool = [
        sys.executable,
        str(ROOT / "tests" / "support" / "capped.py"),
        "--memory",
        str(gib),
        "--shm",
        str(shm_mib),
        "--",
    ]
    result = capped.run(*tool, seconds=3600).ok()
    return result, json.loads(result.log.splitlines()[-1])


def keep_for_chart(name: str, modes: dict[str, dict[str, float]]) -> None:
    (CACHE / "benchmarks" / f"{HOST}-{name}.json").write_text(json.dumps(modes, indent=2))


def report(what: str, figure: str, target_met: bool = True) -> None:
    print(f"{HOST}: {what}: {figure}{'' if target_met else '  <- MISSED'}", flush=True)
    if not target_met:
        _missed.append(what)


def main(*benchmarks: Callable[[], None]) -> None:
    """Runs those named on the command line, or all."""
    for benchmark in benchmarks:
        if benchmark.__name__ in sys.argv[1:] or not sys.argv[1:]:
            benchmark()
    sys.exit(bool(_missed))
