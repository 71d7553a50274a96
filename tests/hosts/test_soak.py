"""A real run on two ranks goes through fifty faults, and trains on what an undisturbed one does."""

import contextlib
import json
import random
import shutil
import time
from dataclasses import replace

import psutil
import pytest

from tests.support import warm
from tests.support.data import chat, photo, tags, write
from tests.support.jobs import Result, free_port, read_lines

FAULTS = ["worker"] * 27 + ["job"] * 8 + ["outage"] * 7 + ["cache"] * 7
STEPS, SAVE_STEPS = 360, 4


class Cluster:
    """Runs a job, and does to it what a cluster would."""

    def __init__(self, job, media):
        self.job, self.media, self.ranks = job, media, []

    def start(self):
        job = replace(self.job, settings=self.job.settings | {"resume_from_checkpoint": self.whole_checkpoint()})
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
        return str(self.job.out / f"checkpoint-{step}") if step else None

    def let_it_train(self, steps):
        wanted, deadline = len(self.batches(0)) + steps, time.monotonic() + 240
        while len(self.batches(0)) < wanted:
            assert all(rank.is_alive() for rank in self.ranks), Result(self.job.out, 1).log[-5000:]
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def kill_a_worker(self, chance):
        """Now and then it is the fork server."""
        rank = psutil.Process(chance.choice(self.ranks).pid)
        while not (children := rank.children(recursive=True)):  # a lost server is not replaced until it is needed
            self.let_it_train(1)
        with contextlib.suppress(psutil.NoSuchProcess):
            sorted(children, key=lambda child: child.pid)[int(chance.random() * len(children))].kill()

    def take_the_media_away(self, seconds):
        away = self.media.rename(self.media.with_name("away"))
        time.sleep(seconds)
        away.rename(self.media)


@pytest.mark.slow
def test_fifty_faults_leave_every_step_as_it_was(job, tmp_path):
    (media := tmp_path / "media").mkdir()
    rows = [chat(tag, images=[photo(media / f"{tag}.jpg", (56, 56))]) for tag in tags("a", 90)]
    data = write(tmp_path / "a.jsonl", rows)
    settings = {"max_steps": STEPS, "save_strategy": "steps", "save_steps": SAVE_STEPS, "save_only_model": False}
    undisturbed = warm.run_warm(job(data, ranks=2, settings=settings | {"save_strategy": "no"})).ok()

    write(data, [*rows[:7], chat("a-7", images=[str(media / "typo.jpg")]), *rows[8:]])
    cluster, chance = Cluster(job(data, ranks=2, step_seconds=0.1, settings=settings), media), random.Random(14)
    faults = chance.sample(FAULTS, len(FAULTS))
    faults.insert(25, "repair")
    cluster.start()
    try:
        for fault in faults:
            if fault == "worker":
                cluster.kill_a_worker(chance)
            elif fault == "outage":
                cluster.take_the_media_away(chance.uniform(1.5, 8))
            elif fault == "cache":
                shutil.rmtree(cluster.job.out / "cache", ignore_errors=True)
            else:
                cluster.kill()
                if fault == "repair":
                    write(data, rows)
                    before_repair = [len(cluster.batches(rank)) for rank in range(2)]
                cluster.start()
            cluster.let_it_train(chance.randint(2, 4))
        for rank in cluster.ranks:
            rank.join(300)
        run = Result(cluster.job.out, int(any(rank.exitcode != 0 for rank in cluster.ranks))).ok()
    finally:
        cluster.kill()

    substitutes = 0
    for rank in range(2):
        expected = {batch["step"]: batch for batch in read_lines(undisturbed.out / f"rank{rank}.jsonl")}
        assert {batch["step"] for batch in cluster.batches(rank)} == set(expected) == set(range(1, STEPS + 1))
        for number, batch in enumerate(cluster.batches(rank)):
            if expected[batch["step"]]["tags"] == ["a-7"] and number < before_repair[rank]:
                substitutes += 1
            else:
                assert batch["tensors"] == expected[batch["step"]]["tensors"]
    assert substitutes
    assert {line["row"] for line in run.ledger()} == {7}
    for message in "Another takes over", "Waiting for the storage", "has changed since the checkpoint":
        assert message in run.log
