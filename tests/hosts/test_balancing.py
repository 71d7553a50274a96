"""Balanced steps, on the batches that reach the model."""

import json
import random
import re
from operator import itemgetter

import pytest

from tests.support.data import chat, clip, dialogue, photo, tags, write
from tests.support.jobs import HOST, read_lines
from tests.support.warm import run_tool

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
    return [sorted(batch["tags"] for batch in step) for step in by_step(run)]


padded = itemgetter("padded")


def useful_share(batches, ranks):
    waited_for = sum(max(map(padded, batches[i : i + ranks])) for i in range(0, len(batches), ranks))
    return sum(sum(batch["lengths"]) for batch in batches) / (ranks * waited_for)


@pytest.mark.parametrize("stage", ["sft", pytest.param("dpo", marks=pytest.mark.slow)])
def test_auto_moves_rows_and_leaves_the_loss_and_the_gradient(train, tmp_path, stage):
    data = varied(tmp_path, 18, pairs=stage == "dpo")
    fields = {"stage": stage, "ranks": 2, "batch": 2, "accumulation": 2, "step_seconds": None, "workers": 1}
    none, auto = train(data, options={"balance": "none"}, **fields), train(data, **fields)
    assert auto.log.count("Steps are balanced by") == 1
    assert rows_of_steps(auto) == rows_of_steps(none)
    on_first_rank = [{tag for batch in run.batches()[::2] for tag in batch["tags"]} for run in (auto, none)]
    assert on_first_rank[0] != on_first_rank[1]
    assert (micro_batches(auto) == micro_batches(none)) == (not SWIFT or stage == "dpo")
    for figure in "loss", "grad_norm":
        assert len(none.logged(figure)) == 3
        assert auto.logged(figure) == pytest.approx(none.logged(figure), rel=1e-4)
    assert useful_share(auto.batches(), 2) > useful_share(none.batches(), 2)
    whole_steps = [useful_share(step, 2) for step in by_step(auto)[:2]]
    assert auto.logged("data_useful")[:2] == pytest.approx(whole_steps, abs=0.02)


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
    assert predicted["auto"] == predicted["rows" if SWIFT else "none"]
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
