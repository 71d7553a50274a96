"""Megatron-SWIFT's own loop and schedules, on CPUs, with the stand-in model of `megatron_probe`."""

import itertools
import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.hosts.test_packing import TRANSFORMS, varied
from tests.support.data import chat, photo, tags, texts, write
from tests.support.jobs import IS_SWIFT_3, read_lines
from tests.support.megatron import MegatronJob
from tests.support.warm import run_tool
from vlm_data_plugin.loader.step_record import read_record

pytestmark = pytest.mark.skipif(IS_SWIFT_3, reason="its Megatron is refused")
slow = pytest.mark.slow

LAYOUTS = {
    "pp-dp": {"pp": 2},
    "tp-dp": {"tp": 2},
    "tp-cp": {"tp": 2, "cp": 2},
    "cp-dp": {"cp": 2},
    "virtual-pp-dp": {"pp": 2, "vpp": 2},
}


@pytest.fixture
def job(models, tmp_path):
    numbers = itertools.count()
    return lambda *datasets, **fields: MegatronJob(models, tmp_path / f"run{next(numbers)}", list(datasets), **fields)


def resuming(run, step, **settings):
    return {"model": run.out / f"checkpoint-{step}", "finetune": False} | settings


def rows_of(run, after=0, split="train"):
    return [(batch["step"], batch["tensors"]) for batch in run.batches(split) if batch["step"] > after]


def assert_peers_agree(run, copies):
    for split in "train", "eval":
        for of_peers in run.copies(split).values():
            assert len(of_peers) == copies
            assert len({json.dumps([(line["step"], line["tensors"]) for line in lines]) for lines in of_peers}) == 1


def with_faults(folder, count):
    rows = varied(folder, count)
    rows[5] = chat("a-5", images=[photo(folder / "long.jpg", (760, 760))])
    (folder / "cut.jpg").write_bytes((folder / "long.jpg").read_bytes()[:3000])
    rows[9] = chat("a-9", images=[str(folder / "cut.jpg")])
    return write(folder / "a.jsonl", rows)


@pytest.mark.parametrize("layout", [pytest.param(name, marks=[slow] * (name != "pp-dp")) for name in LAYOUTS])
def test_packed_epochs_have_every_row_once_on_all_peers_and_resume(job, train, tmp_path, layout):
    fields = LAYOUTS[layout] | {"ranks": 4, "length": 258, "workers": 1}
    data, validation = with_faults(tmp_path, 60), texts(tmp_path, "v", 7)
    settings = {"packing": True, "num_train_epochs": 2, "save_steps": 1, "eval_steps": 100, "val_dataset": validation}
    whole = train(data, **fields, settings=settings)
    peers = fields.get("tp", 1) * fields.get("cp", 1) * fields.get("pp", 1)
    assert_peers_agree(whole, peers * fields.get("vpp", 1))
    steps = whole.batches()[-1]["step"] // 2
    for epoch in range(2):
        seen = [tag for batch in whole.batches() if (batch["step"] - 1) // steps == epoch for tag in batch["tags"]]
        assert sorted(seen) == sorted(set(tags("a", 60)) - {"a-9"})
    assert max(batch["padded"] for batch in whole.batches()) <= 258
    assert Counter(batch["step"] for batch in whole.batches()) == dict.fromkeys(range(1, 2 * steps + 1), 4)
    ledger = sorted((line["row"], line["reason"]) for line in whole.ledger())
    assert ledger == [(5, "media shrunk")] * 2 + [(9, "truncated media")] * 2
    assert whole.logged("eval_rows") == [7]
    assert whole.logged("loss_a") == pytest.approx(whole.logged("loss"), rel=1e-5)

    resumed = train(data, **fields, settings=settings | resuming(whole, steps + 1))
    assert rows_of(resumed) == rows_of(whole, after=steps + 1) != []
    _, printed = run_tool(job(data, **fields, settings=settings), "check", "--json")
    assert json.loads(printed)["steps_per_epoch"] == steps


@slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_unpacked_rows_give_stocks_tensors_and_losses(train, tmp_path, layout):
    data = write(tmp_path / "a.jsonl", varied(tmp_path, 16))
    fields = LAYOUTS[layout] | {"ranks": 4, "shuffle": False, "workers": 1, "options": {"balance": "none"}}
    ours, stock = train(data, **fields), train(data, **fields, plugin=False)
    assert ours.tags() == tags("a", 16)
    assert ours.tensors() == stock.tensors()
    assert ours.logged("loss") == stock.logged("loss")


@slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_balanced_steps_cross_epochs_replace_bad_rows_and_resume(train, tmp_path, layout):
    data, fields = with_faults(tmp_path, 30), LAYOUTS[layout] | {"ranks": 4, "workers": 1, "length": 256}
    fields |= {"batch": 2, "global_batch": 8}
    settings = {"num_train_epochs": 3, "save_steps": 1}
    whole = train(data, **fields, settings=settings)
    assert_peers_agree(whole, fields.get("tp", 1) * fields.get("cp", 1) * fields.get("pp", 1) * fields.get("vpp", 1))
    assert Counter(batch["step"] for batch in whole.batches() for _ in batch["tags"]) == dict.fromkeys(range(1, 13), 8)
    seen = Counter(whole.tags())
    assert "a-9" not in seen
    assert min(seen[tag] for tag in tags("a", 30) if tag != "a-9") == 3
    assert {(line["row"], line["action"]) for line in whole.ledger()} == {(5, "fitted"), (9, "skipped")}
    assert "regrouping single rows" in whole.log
    assert rows_of(train(data, **fields, settings=settings | resuming(whole, 5))) == rows_of(whole, after=5)


@slow
def test_the_ranks_of_one_group_of_experts_get_different_rows(train, tmp_path):
    experts = {
        "expert_model_parallel_size": 2,
        "megatron_extra_kwargs": '{"num_moe_experts": 2}',
        "sequence_parallel": True,
    }
    run = train(texts(tmp_path, "a", 16), ranks=4, tp=2, workers=1, settings=experts)
    assert "EP: 2" in run.log
    assert_peers_agree(run, 2)
    assert len(run.copies()) == 2
    assert sorted(run.tags()) == sorted(tags("a", 16))


@slow
@pytest.mark.parametrize(
    "settings", [{}, {"padding_free": False, "group_by_length": True}], ids=["padding-free", "grouped"]
)
def test_balancing_keeps_the_gradient_and_each_dataset_and_row_has_its_loss(train, tmp_path, settings):
    data = write(tmp_path / "a.jsonl", varied(tmp_path, 20)), texts(tmp_path, "b", 12)
    fields = {"ranks": 4, "cp": 2, "batch": 2, "global_batch": 8, "workers": 1, "settings": settings}
    moved, plain = train(*data, **fields), train(*data, **fields, options={"balance": "none"})
    assert moved.tags() != plain.tags()
    assert sorted(moved.tags()) == sorted(tags("a", 20) + tags("b", 12))

    def gradients(run):
        return [sum(line["gradient"] for line in step) for step in zip(*map(run.steps, range(4)), strict=True)]

    def row_losses(run):
        return {
            (Path(row.file.source).stem, row.row): row
            for line in read_record(run.out / "vlm_stream")
            for row in line.rows
        }

    assert gradients(moved) == pytest.approx(gradients(plain))
    alone = train(*data, global_batch=1, shuffle=False)  # each step has one row, so the host logs that row's loss
    expected = dict(
        zip([("a", n) for n in range(20)] + [("b", n) for n in range(12)], alone.logged("loss"), strict=True)
    )
    assert {key: row.loss for key, row in row_losses(moved).items()} == pytest.approx(expected, rel=1e-4)
    assert moved.logged("loss_a")
    assert moved.logged("loss_b") == pytest.approx(plain.logged("loss_b"))


def pairs(folder, name, count):
    rows = varied(folder, count)
    for number, row in enumerate(rows):
        row["messages"][-1]["content"] = f"{name}-{number}: so {number}"
        row |= {"rejected_response": f"no {number % 3}" + " no" * (number % 5), "label": number % 3}
    return write(folder / f"{name}.jsonl", rows)


TASKS = {
    "sft": {},
    "dpo": {"stage": "dpo", "settings": {"rpo_alpha": 0}},
    "rm": {"stage": "rm"},
    "classes": {"settings": {"task_type": "seq_cls", "num_labels": 3, "problem_type": "single_label_classification"}},
}


@slow
@pytest.mark.parametrize("task", TASKS)
def test_evaluation_scores_every_row_once(train, tmp_path, task):
    data, fields = pairs(tmp_path, "a", 8), dict(TASKS[task])
    settings = fields.pop("settings", {}) | {"val_dataset": pairs(tmp_path, "v", 11), "eval_steps": 1}
    ours = train(data, **fields, ranks=4, pp=2, batch=2, global_batch=8, workers=1, settings=settings)
    stock = train(data, **fields, plugin=False, global_batch=1, settings=settings | {"eval_steps": 100})
    assert sorted(stock.tags("eval")) == sorted(tags("v", 11))
    assert ours.logged("eval_rows") == [11]
    for key in {"dpo": ["loss", "logps/rejected"], "classes": ["loss", "acc"]}.get(task, ["loss"]):
        assert ours.logged(f"eval_{key}") == pytest.approx(stock.logged(f"eval_{key}"), rel=1e-5)


@slow
@pytest.mark.parametrize("task", ["dpo", "rm", "classes"])
def test_packed_pairs_and_classes_have_the_gradient_of_unpacked_rows(train, tmp_path, task):
    data, fields = pairs(tmp_path, "a", 24), dict(TASKS[task]) | {"ranks": 2, "length": 600, "workers": 1}
    settings = fields.pop("settings", {})
    packed = train(data, **fields, global_batch=12, settings=settings | {"packing": True})
    stock = train(data, **fields, global_batch=24, plugin=False, settings=settings)
    assert sorted(packed.tags()) == sorted(tags("a", 24))
    assert len({len(batch["tags"]) for batch in packed.batches()}) > 1
    assert max(batch["padded"] for batch in packed.batches()) <= 600
    ours, theirs = (sum(line["gradient"] for rank in (0, 1) for line in run.steps(rank)) for run in (packed, stock))
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert ours != 0
    assert packed.logged("loss") == pytest.approx(stock.logged("loss"), rel=1e-4)


@slow
@pytest.mark.parametrize("strategy", [None, "delete"])
def test_long_pairs_are_fitted_unless_the_user_deletes_them(train, tmp_path, strategy):
    rows = [chat(tag, images=[photo(tmp_path / "small.jpg")]) for tag in tags("a", 8)]
    rows[5] = chat("a-5", images=[photo(tmp_path / "long.jpg", (760, 760))])
    data = write(tmp_path / "a.jsonl", [row | {"rejected_response": "No."} for row in rows])
    run = train(data, stage="rm", length=256, settings={"truncation_strategy": strategy})
    assert set(tags("a", 8)) - set(run.tags()) == ({"a-5"} if strategy else set())


@slow
def test_grouping_by_length_keeps_every_row_of_every_epoch(train, tmp_path):
    settings = {"padding_free": False, "group_by_length": True, "num_train_epochs": 3}
    run = train(write(tmp_path / "a.jsonl", varied(tmp_path, 59)), batch=4, global_batch=8, settings=settings)
    assert Counter(Counter(run.tags()).values()) == {3: 52, 4: 7}
    assert run.tags()[:56] != train(tmp_path / "a.jsonl", batch=4, global_batch=8).tags()[:56]
    assert all(len(set(run.tags()[start : start + 48])) == 48 for start in (0, 64, 120))


@slow
def test_a_peer_that_cannot_read_a_row_stops_all_ranks_with_a_checkpoint(attempt, tmp_path):
    (tmp_path / "fails.py").write_text(
        "import os\nfrom vlm_data_plugin import BadRow\n"
        "def on_one_rank(sample, random):\n"
        "    if os.environ['RANK'] == '1' and 'a-9:' in str(sample):\n"
        "        raise BadRow('unreadable', 'the disk has failed.')\n"
        "    return sample\n"
    )
    options = {"transform": f"{tmp_path / 'fails.py'}:on_one_rank"}
    run = attempt(texts(tmp_path, "a", 16), ranks=2, tp=2, shuffle=False, options=options)
    assert run.status
    assert "share a batch, but did not load the same rows" in run.log
    assert run.tags() == tags("a", 8)
    assert json.loads((run.out / "checkpoint-2" / "vlm_stream_state.json").read_text())["step"] == 2


@slow
def test_rows_that_packing_leaves_over_train_in_extra_steps_at_the_last_rate(train, tmp_path):
    data, fields = texts(tmp_path, "a", 60), {"length": 256, "global_batch": 2}
    settings = {"packing": True, "save_steps": 1}
    short = train(data, **fields, settings=settings)
    fields["options"] = {"transform": f"{TRANSFORMS}:lengthen"}
    whole = train(data, **fields, settings=settings | resuming(short, 1))
    scheduled, steps = short.batches()[-1]["step"], whole.batches()[-1]["step"]
    assert steps > scheduled + 1
    assert {tag for batch in short.batches()[:2] + whole.batches() for tag in batch["tags"]} == set(tags("a", 60))
    (rate,) = {line["rate"] for line in whole.steps() if line["step"] >= scheduled}
    assert rate > 0
    resumed = train(data, **fields, settings=settings | resuming(whole, scheduled + 1))
    assert rows_of(resumed) == rows_of(whole, after=scheduled + 1)


@slow
@pytest.mark.parametrize("packing", [False, True])
def test_a_dataset_added_at_a_checkpoint_trains_once_and_the_split_stays(train, tmp_path, packing):
    a, b = texts(tmp_path, "a", 50), texts(tmp_path, "b", 20)
    fields, settings = {"validation": 0.1, "length": 128}, {"save_steps": 2, "packing": packing, "eval_steps": 100}
    first = train(a, **fields, settings=settings)
    held_out = [re.search(r"a-\d+", str(line))[0] for line in read_lines(first.out / "val_dataset.jsonl")]
    saved = json.loads((first.out / "checkpoint-2" / "args.json").read_text())
    assert saved["val_dataset"] == [str(first.out / "val_dataset.jsonl")]
    assert "vlm_stream_register" not in str(saved)
    second = train(a, b, **fields, settings=settings | resuming(first, 2))
    seen = Counter([tag for batch in first.batches() if batch["step"] <= 2 for tag in batch["tags"]] + second.tags())
    evaluated = set(second.tags("eval"))
    assert len(held_out) == 5
    assert set(held_out) <= evaluated
    assert set(seen) == set(tags("a", 50) + tags("b", 20)) - evaluated
    assert seen.total() - len(seen) < 4  # only the last step is completed with rows of another pass
    assert f"The run now has {second.batches()[-1]['step']} steps" in second.log


@slow
def test_the_real_command_line_pretrains_and_a_merged_checkpoint_resumes(train, tmp_path):
    data = write(
        tmp_path / "a.jsonl", [{"messages": [{"role": "assistant", "content": f"{tag}: so"}]} for tag in tags("a", 12)]
    )
    settings = {"tuner_type": "lora", "merge_lora": True, "save_steps": 1}
    whole = train(data, stage="pt", settings=settings, command_line=True)
    assert sorted(whole.tags()) == sorted(tags("a", 12))
    resumed = train(data, stage="pt", settings=settings | resuming(whole, "1-merged"))
    assert rows_of(resumed) == rows_of(whole, after=1)


@slow
def test_checkpoints_without_a_data_state(attempt, train, job, tmp_path):
    data = texts(tmp_path, "a", 16)
    stock = train(data, plugin=False, settings={"save_steps": 1})
    resumed = train(data, settings=resuming(stock, 2))
    assert [batch["step"] for batch in resumed.batches()] == [3] * 4 + [4] * 4
    assert "was made without this loader" in resumed.log
    assert "would choose a different validation split" in attempt(data, validation=0.2, settings=resuming(stock, 2)).log
    assert "Pass --finetune true" in attempt(data, settings=resuming(stock, 1)).log


def without_megatron():
    sys.modules["megatron"] = None


GPU_FLAGS = {
    "attention_backend": "flash", "bf16": True, "torch_dtype": "bfloat16", "ddp_backend": "nccl", "lr": 1e-5,
    "sequence_parallel": True, "recompute_granularity": "full", "fp8_format": "e4m3", "moe_aux_loss_coeff": 1e-3,
}  # fmt: skip


@pytest.mark.parametrize("stage", ["sft", pytest.param("dpo", marks=slow)])
def test_the_commands_take_a_megatron_command_without_importing_megatron(job, tmp_path, stage):
    made = job(pairs(tmp_path, "a", 10), stage=stage, ranks=8, tp=2, cp=2, settings=GPU_FLAGS | {"num_train_epochs": 2})
    status, printed = run_tool(made, "check", "--json", "--deep", before=without_megatron)
    assert (status, json.loads(printed)["steps_per_epoch"]) == (0, 3)
    status, printed = run_tool(made, "compare", "--json", before=without_megatron)
    assert status == 0
    status, printed = run_tool(made, "preview", "--step", 5, before=without_megatron)
    assert (status, len(set(re.findall(r"a-\d+:", printed)))) == (0, 4)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"stage": "kto"}, "cannot run with kto training in Megatron"),
        ({"settings": {"task_type": "embedding"}}, "cannot run with --task_type embedding in Megatron"),
        ({"settings": {"micro_bach_size": 2}}, "does not know --micro_bach_size"),
        ({"ranks": 3}, "global batch of 4 cannot be divided"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(job, tmp_path, fields, message):
    made = job(texts(tmp_path, "a", 4), **fields)
    assert run_tool(made, "check")[0] == 2
    assert message in (made.out / "log.txt").read_text()


_ACCOUNTING = """
import dataclasses, json, megatron_probe
megatron_probe.install()
from swift.megatron.arguments import MegatronSftArguments
from vlm_data_plugin.cli.main import main
from vlm_data_plugin.hosts.swift.megatron_arguments import OfflineArguments
main(["doctor", "--patches"])
kinds = MegatronSftArguments, OfflineArguments
print(json.dumps([{each.name: repr(each.default) for each in dataclasses.fields(kind)} for kind in kinds]))
"""


@slow
def test_every_data_setting_is_listed_and_doctor_finds_every_patch(job, tmp_path):
    from tests.hosts.test_accounting import ABOUT_LOADING
    from vlm_data_plugin.hosts.megatron.patches import MegatronPatches
    from vlm_data_plugin.hosts.swift.megatron_arguments import MEGATRON_DATA, megatron_flags
    from vlm_data_plugin.hosts.swift.settings import DATA

    printed = subprocess.check_output([sys.executable, "-c", _ACCOUNTING], env=job().environment(), text=True)
    real, offline = json.loads(printed.splitlines()[-1])
    assert [name for name in real if name not in offline and name not in megatron_flags()] == []
    differing = [name for name in offline if offline[name] != real[name]]
    assert [name for name in differing if name in DATA or name in MEGATRON_DATA] == []
    about_loading = [name for name in megatron_flags() if ABOUT_LOADING.search(name) and name in real]
    assert [name for name in about_loading if name not in MEGATRON_DATA and name not in DATA] == []
    assert all(re.search(rf"ok +patch +{patch}: ", printed) for patch in MegatronPatches)
