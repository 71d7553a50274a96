"""A real run on two ranks goes through two hundred faults, and trains on what an undisturbed one does."""

import contextlib
import json
import os
import random
import shutil
import signal
import time
from dataclasses import replace

import psutil
import pytest
from transformers import TrainingArguments

from tests.support import warm
from tests.support.data import chat, photo, tags, write
from tests.support.jobs import Result, free_port, read_lines
from tests.support.mounts import blocked, mount_at, unmounted
from tests.support.servers import serving

FAULTS = {"worker": 100, "job": 10, "media": 20, "cache": 30, "block": 12, "output": 16, "term": 6, "replace": 6}
STEPS, SAVE_STEPS = 3600, 8  # prefetching delays a stop by hundreds of steps


class Cluster:
    """Runs a job, and does to it what a cluster would."""

    def __init__(self, job, media):
        self.job, self.media, self.ranks = job, media, []
        self.output = job.settings["output_dir"]

    def start(self, checkpoint=None):
        checkpoint = checkpoint or self.whole_checkpoint()
        job = replace(self.job, settings=self.job.settings | {"resume_from_checkpoint": checkpoint})
        arguments, environment = job.arguments(), job.environment() | {"MASTER_PORT": str(free_port())}
        self.ranks = [
            warm._context.Process(
                target=warm._train, args=(arguments, environment | warm._as_torchrun(rank, 2), job.out, job.stage)
            )
            for rank in range(2)
        ]
        for rank in self.ranks:
            rank.start()
        self.let_it_train(1)

    def kill(self):
        for rank in self.ranks:
            rank.kill()
        for rank in self.ranks:
            rank.join()

    def batches(self, rank):
        path = self.job.out / f"rank{rank}.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def whole_checkpoint(self):
        """The latest that both ranks have trained on from."""
        reached = min(max((batch["step"] for batch in self.batches(rank)), default=1) for rank in range(2))
        step = (reached - 1) // SAVE_STEPS * SAVE_STEPS
        return str(self.output / f"checkpoint-{step}") if step else None

    def let_it_train(self, steps):
        wanted, deadline = len(self.batches(0)) + steps, time.monotonic() + 240
        while len(self.batches(0)) < wanted:
            assert all(rank.is_alive() for rank in self.ranks), Result(self.job.out, 1).log[-5000:]
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def kill_a_worker(self, chance):
        """Now and then it is the fork server."""
        rank = psutil.Process(chance.choice(self.ranks).pid)
        while not (children := rank.children(recursive=True)):  # a lost server is not replaced until it is needed
            self.let_it_train(1)
        with contextlib.suppress(psutil.NoSuchProcess):
            sorted(children, key=lambda child: child.pid)[int(chance.random() * len(children))].kill()

    def resume_after_it_stops(self):
        """The job must have saved its last finished step."""
        for rank in self.ranks:
            rank.join(120)
            assert not rank.is_alive()
        checkpoint = self.output / f"checkpoint-{self.batches(0)[-1]['step']}"
        assert (checkpoint / "trainer_state.json").exists(), Result(self.job.out, 1).log[-5000:]
        self.start(str(checkpoint))

    def wait_until_no_file_is_being_saved(self):
        """An outage in the middle of a checkpoint is the trainer's to survive, and no trainer does."""
        self.let_it_train(1)
        while self.batches(0)[-1]["step"] % SAVE_STEPS != 2:
            self.let_it_train(1)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(TrainingArguments, "enable_jit_checkpoint"), reason="transformers 4 ends on SIGTERM")
def test_two_hundred_faults_leave_every_step_as_it_was(job, tmp_path):
    media, output = mount_at(tmp_path / "media"), mount_at(tmp_path / "disk") / "output"
    rows = [chat(tag, images=[photo(media / f"{tag}.jpg", (56, 56))]) for tag in tags("a", 90)]
    data = write(tmp_path / "served" / "a.jsonl", rows)
    settings = {"max_steps": STEPS, "logging_steps": SAVE_STEPS}
    undisturbed = warm.run_warm(job(data, ranks=2, settings=settings)).ok()

    settings |= {"save_strategy": "steps", "save_steps": SAVE_STEPS, "save_only_model": False, "save_total_limit": 4}
    settings |= {"output_dir": output, "enable_jit_checkpoint": True}
    fields = {"ranks": 2, "step_seconds": 0.1, "options": {"row_timeout": 4}, "env": {"NO_PROXY": "127.0.0.1"}}
    chance, before_repair = random.Random(14), None
    faults = chance.sample(list(FAULTS), counts=FAULTS.values(), k=200)
    write(data, [*rows[:7], chat("a-7", images=[str(media / "typo.jpg")]), *rows[8:]])
    with serving(data.parent) as server:
        cluster = Cluster(job(f"{server.url}/a.jsonl", settings=settings, **fields), media)
        cluster.start()
        try:
            for number, fault in enumerate(faults):
                if fault == "worker":
                    cluster.kill_a_worker(chance)
                elif fault == "cache":
                    shutil.rmtree(cluster.job.out / "cache", ignore_errors=True)
                elif fault == "media":
                    with unmounted(media):
                        time.sleep(chance.uniform(1.5, 6))
                elif fault == "block":  # some blocks last longer than two row timeouts
                    with blocked(media.iterdir()):
                        time.sleep(chance.uniform(2, 12))
                elif fault == "output":
                    cluster.wait_until_no_file_is_being_saved()
                    with unmounted(output.parent):
                        time.sleep(chance.uniform(1.5, 4))
                elif fault == "job":
                    cluster.kill()
                    cluster.start()
                elif fault == "term":
                    os.kill(chance.choice(cluster.ranks).pid, signal.SIGTERM)
                    cluster.resume_after_it_stops()
                else:  # the first new export also repairs the bad row
                    write(tmp_path / "export.jsonl", [rows[0] | {"export": number}, *rows[1:]]).replace(data)
                    for rank in cluster.ranks:
                        rank.join(120)
                    before_repair = before_repair or [len(cluster.batches(rank)) for rank in range(2)]
                    cluster.resume_after_it_stops()
                cluster.let_it_train(chance.randint(2, 4))
            for rank in cluster.ranks:
                rank.join(600)
            run = Result(cluster.job.out, int(any(rank.exitcode != 0 for rank in cluster.ranks))).ok()
        finally:
            cluster.kill()

    substitutes = set()
    for rank in range(2):
        expected = {batch["step"]: batch for batch in read_lines(undisturbed.out / f"rank{rank}.jsonl")}
        assert {batch["step"] for batch in cluster.batches(rank)} == set(expected) == set(range(1, STEPS + 1))
        for number, batch in enumerate(cluster.batches(rank)):
            if expected[batch["step"]]["tags"] == ["a-7"] and number < before_repair[rank]:
                substitutes.add(batch["step"])
            else:
                assert batch["tensors"] == expected[batch["step"]]["tensors"]
    assert substitutes
    assert {(line["row"], line["step"]) for line in Result(output, 0).ledger()} >= {(7, step) for step in substitutes}
    assert {line["row"] for line in Result(output, 0).ledger()} == {7}
    waits = "(no answer in", "rows-rank0.jsonl worked earlier", ".jpg worked earlier"
    for message in "Another takes over", "has changed since the checkpoint", *waits:
        assert message in run.log
