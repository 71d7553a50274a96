"""Ranks that split one batch between them, by sequence or by tensor, all get that batch."""

import json

import pytest

from tests.support.data import chat, photo, tags, write
from tests.support.jobs import HOST, read_lines

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["tensor", "sequence"] if HOST == "swift" else ["tensor"])
def test_two_groups_of_two(train, tmp_path, kind):
    rows = [chat(tag, images=[photo(tmp_path / "a.jpg") + ".gone" * (i == 3)]) for i, tag in enumerate(tags("a", 8))]
    settings, zero = {"sequence_parallel_size": 2}, 0
    if kind == "tensor":
        config = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
        config |= {"tensor_parallel": {"autotp_size": 2}, "zero_optimization": {"stage": 0}}
        (tmp_path / "deepspeed.json").write_text(json.dumps(config))
        settings, zero = {"deepspeed": tmp_path / "deepspeed.json"}, 2
    run = train(write(tmp_path / "a.jsonl", rows), ranks=4, zero=zero, settings=settings, workers=1)
    ranks = [[batch["tensors"] for batch in read_lines(run.out / f"rank{rank}.jsonl")] for rank in range(4)]
    assert ranks[0] == ranks[1] != ranks[2] == ranks[3]
    assert set(run.tags()) == set(tags("a", 8)) - {"a-3"}
    assert (run.summary()["train"]["rows"], len(run.ledger())) == (8, 1)
