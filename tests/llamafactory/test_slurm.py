"""The example for Slurm, with bash in place of `sbatch` and a script that only prints in place of `scontrol`."""

import signal
import subprocess
import time

import pytest

from tests.support.data import tags, texts
from tests.support.installs import ROOT
from tests.support.jobs import Result
from tests.support.recipes import recipe


@pytest.mark.slow
def test_a_warned_job_saves_and_its_next_start_goes_on_with_the_next_row(job, tmp_path):
    settings = recipe("A Slurm job")["settings"]
    made = job(texts(tmp_path, "a", 40), ranks=2, step_seconds=0.5, settings=settings)
    command, env = ["bash", ROOT / "examples" / "slurm.sh", *made.arguments()], made.environment()
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "scontrol $*"\n')
    (tmp_path / "scontrol").chmod(0o755)
    env |= {"PATH": f"{tmp_path}:{env['PATH']}", "SLURM_GPUS_ON_NODE": "2", "SLURM_JOB_ID": "7"}

    first = subprocess.Popen(command, env=env, cwd=made.out, stdout=subprocess.PIPE, text=True)
    while first.poll() is None and not (made.out / "rank1.jsonl").exists():
        time.sleep(0.1)
    first.send_signal(signal.SIGUSR1)
    assert "scontrol requeue 7" in first.communicate(timeout=120)[0]
    assert 0 < len(Result(made.out, 0).tags()) < 40
    subprocess.run(command, env=env, cwd=made.out, check=True)
    assert sorted(Result(made.out, 0).tags()) == sorted(tags("a", 40))
