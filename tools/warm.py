"""Runs a one-rank job in a fork of a process that has imported the host already, which saves ten seconds."""

import multiprocessing
import os
import sys

from tools.jobs import HOST, PROBE, Job, Result

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["llamafactory.train.tuner"] if HOST == "llamafactory" else ["swift.pipelines.train.sft", "swift.trainers.trainer"]
)


def run_warm(job: Job, seconds: float = 600) -> Result:
    process = _context.Process(target=_main, args=(job.arguments(), job.environment(), str(job.out)))
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    return Result(job.out, process.exitcode)


def _main(arguments: list[str], environment: dict[str, str], out: str) -> None:
    os.environ.update(environment)
    os.chdir(out)
    log = os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    multiprocessing.set_start_method("fork", force=True)
    sys.path.append(str(PROBE))
    sys.argv[1:] = arguments

    import trainer_probe
    from transformers import Trainer

    trainer_probe.install(Trainer)
    if HOST == "llamafactory":
        from llamafactory.train.tuner import run_exp as main
    else:
        from swift.pipelines import sft_main as main
    main()
