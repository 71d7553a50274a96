"""Balanced steps, on the batches that reach the model."""

import itertools
import json
import random
import re
from contextlib import nullcontext
from operator import itemgetter

import numpy as np
import pytest
import torch
from transformers.loss.loss_utils import ForCausalLMLoss

from tests.support.data import chat, clip, dialogue, photo, tags, write
from tests.support.jobs import HOST, read_lines
from tests.support.warm import run_tool
from vlm_data_plugin.hosts.trainer.row_loss import RowLoss
from vlm_data_plugin.types import BatchRow

SWIFT = HOST == "swift"


def varied(folder, count, bad=(), pairs=False):
    rng, rows = random.Random(0), []
    pictures = [photo(folder / f"{side}.jpg", (side, 112)) for side in (56, 224, 448)]
    for number, tag in enumerate(tags("a", count)):
        images = ["gone.jpg"] if number in bad else rng.sample(pictures, rng.choice([0, 1, 1, 2]))
        question = "<image>" * len(images) + "Why? " * int(rng.lognormvariate(2, 1) + 1)
        answer = f"{tag}: {'yes ' * rng.randint(1, 20)}"
        row = dialogue(question, answer, images=images)
        if pairs and SWIFT:
            row["rejected_response"] = "no"
        elif pairs:
            row |= {"chosen": row["messages"].pop(), "rejected": {"role": "assistant", "content": "no"}}
        rows.append(row)
    return write(folder / "a.jsonl", rows)


def by_step(run):
    steps = {}
    for batch in run.batches():
        steps.setdefault(batch["step"], []).append(batch)
    return list(steps.values())


def rows_of_steps(run):
    return [sorted(tag for batch in step for tag in batch["tags"]) for step in by_step(run)]


def micro_batches(run):
    return [sorted(sorted(batch["tags"]) for batch in step) for step in by_step(run)]


padded = itemgetter("padded")


def useful_share(batches, ranks, is_lock_step=False):
    waited_for = 0
    for _, step in itertools.groupby(batches, itemgetter("step")):
        sizes = np.reshape(list(map(padded, step)), (-1, ranks))
        waited_for += sizes.max(axis=1).sum() if is_lock_step else sizes.sum(axis=0).max()
    return sum(sum(batch["lengths"]) for batch in batches) / (ranks * waited_for)


def gradients(run):
    return torch.load(run.out / "gradients.pt")


def assert_same_training(run, other, steps):
    assert len(gradients(run)) == len(gradients(other)) == steps
    for (loss, gradient), (expected_loss, expected) in zip(gradients(run), gradients(other), strict=True):
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        assert (gradient - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("stage", ["sft", pytest.param("dpo", marks=pytest.mark.slow)])
def test_auto_moves_rows_and_leaves_the_loss_and_the_gradient(train, tmp_path, stage):
    data = varied(tmp_path, 18, pairs=stage == "dpo")
    fields = {"stage": stage, "ranks": 2, "batch": 2, "accumulation": 2, "step_seconds": None, "workers": 1}
    none, auto = train(data, options={"balance": "none"}, **fields), train(data, **fields)
    assert auto.log.count("Steps are balanced by") == 1
    assert rows_of_steps(auto) == rows_of_steps(none)
    on_first_rank = [{tag for batch in run.batches()[::2] for tag in batch["tags"]} for run in (auto, none)]
    assert on_first_rank[0] != on_first_rank[1]
    assert (micro_batches(auto) == micro_batches(none)) == (stage == "dpo")
    for figure in "loss", "grad_norm":
        assert len(none.logged(figure)) == 3
        assert auto.logged(figure) == pytest.approx(none.logged(figure), rel=1e-4)
    is_lock_step = SWIFT and stage == "dpo"
    assert useful_share(auto.batches(), 2, is_lock_step) > useful_share(none.batches(), 2, is_lock_step)
    whole_steps = [useful_share(step, 2, is_lock_step) for step in by_step(auto)[:2]]
    assert auto.logged("data_useful")[:2] == pytest.approx(whole_steps, abs=0.02)


RECORDING = {
    "ranks": 2,
    "batch": 3,
    "accumulation": 2,
    "step_seconds": None,
    "workers": 1,
    "env": {"PROBE_GRADIENTS": "1"},
}


@pytest.mark.slow_in_swift
@pytest.mark.parametrize("zero", [0, pytest.param(3, marks=pytest.mark.slow)])
def test_auto_gives_the_gradient_of_none_with_fitted_and_bad_rows_and_a_short_last_step(train, tmp_path, zero):
    data, fields = varied(tmp_path, 33, bad=[4, 20]), RECORDING | {"zero": zero, "length": 180}
    none, auto = (train(data, options={"balance": mode, "max_bad_fraction": 1}, **fields) for mode in ("none", "auto"))
    assert micro_batches(auto) != micro_batches(none)
    assert {line["action"] for line in auto.ledger()} == {"fitted", "skipped"}
    assert_same_training(auto, none, steps=3)


@pytest.mark.slow
@pytest.mark.parametrize("zero", [0, 3])
def test_auto_gives_stocks_gradient(train, tmp_path, zero):
    data, fields = varied(tmp_path, 36), RECORDING | {"zero": zero, "shuffle": False}
    if SWIFT and zero:  # stock hangs if only one rank has an image
        write(data, [row for row in read_lines(data) if row["images"]][:24])
    stock, auto = train(data, plugin=False, **fields), train(data, **fields)
    assert micro_batches(auto) != micro_batches(stock)
    assert_same_training(auto, stock, steps=len(by_step(stock)))


@pytest.mark.skipif(SWIFT, reason="ms-swift needs no weights")
def test_a_loss_that_cannot_take_weights_keeps_its_micro_batches_and_says_why(train, tmp_path):
    run = train(varied(tmp_path, 8), batch=2, accumulation=2, shuffle=False, settings={"use_dft_loss": True})
    assert run.tags() == tags("a", 8)
    assert "Single rows are not regrouped, which leaves more padding, because use_dft_loss changes" in run.log


def test_the_weighted_loss_keeps_no_large_tensor_that_the_plain_loss_does_not():
    logits, labels = torch.randn(3, 50, 4000, requires_grad=True), torch.randint(0, 4000, (3, 50))
    labels[:, :20] = -100

    def peak_and_loss(context):
        with torch.profiler.profile(profile_memory=True) as profile:
            with context:
                loss = ForCausalLMLoss(logits, labels, 4000)
            torch.autograd.grad(loss, logits)
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        return max(itertools.accumulate(event.self_cpu_memory_usage for event in events)), loss.item()

    plain, expected = peak_and_loss(nullcontext())
    for weight in 1 / 90, None:
        peak, loss = peak_and_loss(RowLoss([BatchRow(0, 0, 50, 0, labels=30, weight=weight)] * 3).watching())
        assert loss == (pytest.approx(expected) if weight else expected)
        assert logits.nbytes < peak < 1.001 * plain


@pytest.mark.slow_in_swift
def test_rows_keeps_each_steps_rows_with_bad_ones_and_across_a_resume_as_the_tools_foretell(train, job, tmp_path):
    data = varied(tmp_path, 48, bad=[4, 30])
    fields = {"batch": 4, "accumulation": 4, "workers": 1}
    saving = {"save_strategy": "steps", "save_steps": 1}
    options = {"max_bad_fraction": 0.5}
    none = train(data, options=options | {"balance": "none"}, **fields)
    fields["options"] = options | {"balance": "rows"}
    rows = train(data, settings=saving, **fields)
    assert rows_of_steps(rows) == rows_of_steps(none)
    replaced = [{line["row"]: (line["step"], line["substitute"]) for line in run.ledger()} for run in (rows, none)]
    assert replaced[0] == replaced[1] != {}
    assert len({len(batch["tags"]) for batch in rows.batches()}) > 2
    for balanced, plain in zip(by_step(rows), by_step(none), strict=True):
        assert max(map(padded, balanced)) <= max(map(padded, plain))

    resuming = {"resume_from_checkpoint": rows.out / "checkpoint-1"}
    assert train(data, settings=resuming, **fields | {"workers": 2}).tensors() == rows.tensors()[4:]

    predicted = json.loads(run_tool(job(data, **fields), "check", "--json")[1])["useful_share"]
    assert predicted["none"] == pytest.approx(useful_share(none.batches(), 1), abs=0.03)
    assert predicted["rows"] == pytest.approx(useful_share(rows.batches(), 1), abs=0.03)
    assert predicted["auto"] == predicted["rows"]
    previewed = re.findall(r"(a-\d+):", run_tool(job(data, **fields), "preview", "--step", 2)[1])
    assert previewed == [tag for batch in by_step(rows)[1] for tag in batch["tags"]]


@pytest.mark.slow
def test_where_each_rank_counts_its_own_tokens_no_row_leaves_its_rank(train, tmp_path):
    data = varied(tmp_path, 32)
    fields = {"ranks": 2, "batch": 2, "accumulation": 4, "settings": {"average_tokens_across_devices": False}}
    none, auto = train(data, options={"balance": "none"}, **fields), train(data, **fields)
    for rank in "rank0.jsonl", "rank1.jsonl":
        before, after = ([(each["step"], each["tags"]) for each in read_lines(run.out / rank)] for run in (none, auto))
        assert before != after
        assert sorted(before) == sorted(after)


@pytest.mark.slow
def test_pairs_are_regrouped_into_batches_of_equal_size(train, tmp_path):
    fields = {"stage": "dpo", "ranks": 2, "batch": 2, "accumulation": 2, "step_seconds": None}
    run = train(varied(tmp_path, 22, pairs=True), options={"balance": "rows"}, **fields)
    assert [len(batch["tags"]) for batch in run.batches()] == [2] * 10 + [1] * 2
    assert sorted(run.tags()) == sorted(tags("a", 22))


@pytest.mark.slow
@pytest.mark.skipif(not SWIFT, reason="LLaMA-Factory has no sequence parallelism")
def test_sequence_parallel_groups_get_the_same_steps_balanced_or_not(train, tmp_path):
    data = varied(tmp_path, 16, bad=[3])
    fields = {"ranks": 4, "batch": 2, "accumulation": 2, "workers": 1, "settings": {"sequence_parallel_size": 2}}
    none, rows = (train(data, options={"balance": mode}, **fields) for mode in ("none", "rows"))
    ranks = [[batch["tensors"] for batch in read_lines(rows.out / f"rank{rank}.jsonl")] for rank in range(4)]
    assert ranks[0] == ranks[1] != ranks[2] == ranks[3]
    assert rows_of_steps(rows) == rows_of_steps(none)
    assert micro_batches(rows) != micro_batches(none)


@pytest.mark.slow
def test_videos_are_sorted_by_the_length_in_their_headers(train, tmp_path):
    rows = [chat(f"a-{each}", videos=[clip(tmp_path / f"{each}.mp4", each)]) for each in (2, 12, 4, 8, 10, 6)]
    run = train(write(tmp_path / "a.jsonl", rows), batch=2, accumulation=3, options={"balance": "rows"})
    assert [batch["tags"] for batch in run.batches()] == [["a-10", "a-12"], ["a-6", "a-8"], ["a-2", "a-4"]]


def test_group_by_length_puts_like_rows_in_a_step(train, tmp_path):
    run = train(varied(tmp_path, 24), batch=4, workers=1, settings={"group_by_length": True})
    assert sorted(run.tags()) == sorted(tags("a", 24))
    lengths = [length for batch in sorted(sorted(each["lengths"]) for each in run.batches()) for length in batch]
    assert lengths == pytest.approx(sorted(lengths), abs=2)


def test_group_by_length_is_refused_where_it_could_not_be_obeyed(attempt, tmp_path):
    run = attempt(varied(tmp_path, 4), shuffle=False, settings={"group_by_length": True})
    assert run.status
    assert "cannot run with group_by_length while shuffling is off" in run.log
