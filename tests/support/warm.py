"""Runs a job in forks of a process that has imported the host already, which saves 20 s a rank."""

import multiprocessing
import os
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from tests.support.jobs import HOST, IS_SWIFT_3, PROBE, Job, Result

_SWIFT = "swift.llm" if IS_SWIFT_3 else "swift.pipelines"
_MAINS = {"sft": "sft_main", "pt": "pt_main" if IS_SWIFT_3 else "pretrain_main"}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.warm_imports"])


def run_warm(job: Job, seconds: float = 240) -> Result:
    arguments, environment = job.arguments(), job.environment()
    (job.out / "log.txt").write_text("")
    if "PROBE_MEGATRON" in environment:
        launcher = _context.Process(target=_launch_megatron, args=(arguments, environment, job, seconds))
        return job.result(_finish([launcher], 60 + job.ranks * seconds))
    environments = [environment | (_as_torchrun(rank, job.ranks) if job.ranks > 1 else {}) for rank in range(job.ranks)]
    ranks = [_context.Process(target=_train, args=(arguments, each, job.out, job.stage)) for each in environments]
    return job.result(_finish(ranks, seconds))


def run_tool(job: Job, *words: object, before: Callable[[], None] | None = None) -> tuple[int, str]:
    """The status and the standard output of a `vlm-stream` command about the job. `before` runs in its process."""
    return run_command(job.tool_arguments(*words), job, before)


def run_command(
    arguments: list[str], job: Job, before: Callable[[], None] | None = None, shows_log: bool = True
) -> tuple[int, str]:
    """The same for any arguments, in the job's environment and folder."""
    process = _context.Process(target=_tool, args=(arguments, job.environment(), job.out, before))
    status = _finish([process], 900)
    if shows_log:
        print((job.out / "log.txt").read_text()[-3000:], file=sys.stderr)  # for when a test fails
    return status, (job.out / "printed.txt").read_text()


def _finish(processes: list[Any], seconds: float) -> int:
    for process in processes:
        process.start()
    for process in processes:
        process.join(seconds)
        process.kill()
        process.join()
    return max(abs(process.exitcode) for process in processes)


def _as_torchrun(rank: int, ranks: int) -> dict[str, str]:
    place = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks,
        "MASTER_ADDR": "127.0.0.1",
    }
    return {name: str(value) for name, value in place.items()}


def _enter(environment: dict[str, str], out: Path) -> None:
    os.environ.update(environment)
    os.chdir(out)
    log = os.open("log.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    multiprocessing.set_start_method("fork", force=True)


def _train(arguments: list[str], environment: dict[str, str], out: Path, stage: str) -> None:
    _enter(environment, out)
    sys.path.append(str(PROBE))
    sys.argv[1:] = arguments

    import trainer_probe
    from transformers import Trainer

    trainer_probe.install(Trainer)
    if HOST == "llamafactory":
        import_module("llamafactory.train.tuner").run_exp()
    else:
        getattr(import_module(_SWIFT), _MAINS.get(stage, "rlhf_main"))()


def _launch_megatron(arguments: list[str], environment: dict[str, str], job: Job, seconds: float) -> None:
    """Imports Megatron once, and forks the ranks. Its stand-ins must stay out of the process that all tests share."""
    _enter(environment, job.out)
    sys.path.append(str(PROBE))
    sys.argv[1:] = arguments
    import_module("megatron_probe").install()
    main = getattr(import_module("swift.megatron"), f"megatron_{_MAINS.get(job.stage, 'rlhf_main')}")

    def train(rank: int) -> None:
        os.environ.update(_as_torchrun(rank, job.ranks))
        main()

    sys.exit(_finish([multiprocessing.Process(target=train, args=(rank,)) for rank in range(job.ranks)], seconds))


def _tool(arguments: list[str], environment: dict[str, str], out: Path, before: Callable[[], None] | None) -> None:
    from vlm_data_plugin.cli.main import main

    _enter(environment, out)
    os.dup2(os.open("printed.txt", os.O_WRONLY | os.O_TRUNC | os.O_CREAT), 1)
    if before:
        before()
    sys.exit(main(arguments))
