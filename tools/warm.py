"""Runs a job in forks of a process that has imported the host already, which saves 20 s a rank."""

import multiprocessing
import os
import sys

from tools.jobs import HOST, PROBE, Job, Result

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["llamafactory.train.tuner"] if HOST == "llamafactory" else ["swift.pipelines.train.sft", "swift.trainers.trainer"]
)


def run_warm(job: Job, seconds: float = 600) -> Result:
    arguments, environment = job.arguments(), job.environment()
    (job.out / "log.txt").write_text("")
    ranks = [
        _context.Process(target=_main, args=(arguments, environment | _as_torchrun(rank, job.ranks), str(job.out)))
        for rank in range(job.ranks)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(seconds)
        process.kill()
        process.join()
    return Result(job.out, max(abs(process.exitcode) for process in ranks))


def _as_torchrun(rank: int, ranks: int) -> dict[str, str]:
    place = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks,
        "MASTER_ADDR": "127.0.0.1",
    }
    return {name: str(value) for name, value in place.items() if ranks > 1}


def _main(arguments: list[str], environment: dict[str, str], out: str) -> None:
    os.environ.update(environment)
    os.chdir(out)
    log = os.open("log.txt", os.O_WRONLY | os.O_APPEND)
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
