"""GRPO and GKD, with real generation and real steps on CPUs. vLLM does not run; `rollout_probe` says what stands in."""

import base64
import itertools
import json
import re
from pathlib import Path

import datasets
import pytest
from PIL import Image

from tests.hosts.test_resume import SAVING
from tests.support.data import clip, colourful_clip, photo, tags, write
from tests.support.jobs import FAMILIES, IS_SWIFT_3, PROBE, read_lines
from tests.support.warm import run_tool
from vlm_data_plugin.errors import Reason

pytestmark = pytest.mark.skipif(IS_SWIFT_3, reason="its GRPO and GKD are refused")
slow = pytest.mark.slow

SHARED = {"external_plugins": PROBE / "rollout_probe.py", "use_vllm": False, "max_completion_length": 4}


def grpo(copies=4, settings=None, **fields):
    own = {"reward_funcs": "probe", "num_generations": copies, "beta": 0}
    return {"stage": "grpo", "step_seconds": None, "settings": SHARED | own | (settings or {})} | fields


def gkd(models, settings=None, **fields):
    _, folder, model_type, _ = FAMILIES[fields.get("family", "qwen2_5_vl")]
    own = {"teacher_model": models / folder, "teacher_model_type": model_type}
    return {"stage": "gkd", "step_seconds": None, "settings": SHARED | own | (settings or {})} | fields


def prompt(tag, answer=None, **columns):
    media = "".join(f"<{kind}>" * len(columns.get(f"{kind}s", ())) for kind in ("image", "video", "audio"))
    messages = [{"role": "user", "content": f"{media}{tag}: what is it?"}]
    return {"messages": messages + [{"role": "assistant", "content": answer}] * bool(answer), **columns}


def prompts(folder, count, name="a", answer=None, has_faults=False, **columns):
    rows = [prompt(tag, answer, images=[photo(folder / f"{tag}.jpg")], **columns) for tag in tags(name, count)]
    if has_faults:
        whole = Path(photo(folder / f"{name}-1.jpg", (760, 760)))
        (folder / f"{name}-2.jpg").write_bytes(whole.read_bytes()[:3000])
    return write(folder / f"{name}.jsonl", rows)


def in_order(run, split="requests"):
    """The tags of each call, joined over the ranks."""
    ranks = [
        [line for line in read_lines(path) if line["split"] == split] for path in sorted(run.out.glob("rank*.jsonl"))
    ]
    return [(lines[0]["step"], [tag for line in lines for tag in line["tags"]]) for lines in zip(*ranks, strict=True)]


def groups_in(call, copies):
    groups = [set(call[start : start + copies]) for start in range(0, len(call), copies)]
    assert all(len(group) == 1 for group in groups)
    return [group.pop() for group in groups]


def resumed_at(run, step):
    return {"resume_from_checkpoint": run.out / f"checkpoint-{step}"}


@pytest.mark.parametrize(
    ("batch", "accumulation", "settings"),
    [
        (3, 2, {}),
        pytest.param(2, 1, {"steps_per_generation": 2, "num_iterations": 2, "truncation_strategy": None}, marks=slow),
        pytest.param(2, 2, {"steps_per_generation": 1}, marks=slow),
    ],
    ids=["three-groups-on-two-ranks", "four-steps-per-generation", "two-generations-per-step"],
)
def test_groups_that_span_ranks_hold_one_prompt_and_resume(job, train, tmp_path, batch, accumulation, settings):
    data = prompts(tmp_path, 7, has_faults=True)
    fields = grpo(
        4, SAVING | {"num_train_epochs": 2} | settings, ranks=2, length=128, batch=batch, accumulation=accumulation
    )
    whole = train(data, **fields)
    seen = [tag for _, call in in_order(whole) for tag in groups_in(call, 4)]
    assert set(seen) == set(tags("a", 7)) - {"a-2"}
    assert max(batch["padded"] for batch in whole.batches()) <= 128 + 6
    ledger = {(line["row"], line["reason"]) for line in whole.ledger()}
    assert ledger == {(1, "media shrunk"), (2, "truncated media")}
    assert whole.summary()["train"]["rows"] == len(seen)
    assert whole.batches()[-1]["calls_with_media"] == 0

    resumed = train(data, **fields | {"settings": fields["settings"] | resumed_at(whole, 5)})
    assert in_order(resumed, "train") == [each for each in in_order(whole, "train") if each[0] > 5] != []
    assert resumed.summary()["train"] == whole.summary()["train"]
    made = job(data, **fields)
    steps = json.loads(run_tool(made, "check", "--json", "--ranks", 2)[1])["steps_per_epoch"]
    assert 2 * steps == whole.batches()[-1]["step"]
    (listed,) = json.loads(run_tool(made, "preview", "--json", "--ranks", 2, "--step", 5)[1])["steps"]
    expected = {tag for step, call in in_order(whole) if step == 5 for tag in call}
    assert {f"a-{row['row']}" for row in listed["rows"]} == expected


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[slow] * (name != "qwen2_5_vl"))
        for name in ("qwen2_5_vl", "qwen3_vl", "internvl", "llava")
    ],
)
@pytest.mark.parametrize("stage", ["grpo", pytest.param("gkd", marks=slow)])
def test_rows_that_fit_give_stocks_tensors_losses_and_columns(train, models, tmp_path, stage, family):
    image = {"images": [photo(tmp_path / "a.jpg", (96, 96)), photo(tmp_path / "b.png", (120, 120))]}
    video = image if family == "llava" else {"videos": [colourful_clip(tmp_path / "a.mp4", 1)]}
    columns = {"solution": "<answer>4</answer>", "meta": {"level": 2, "names": ["x"]}, "hint": None}
    rows = [
        prompt(tag, "A thing.", **media, **columns)
        for tag, media in zip(tags("a", 4), (image, video, {}, image), strict=True)
    ]
    rows[0] |= {"hint": "Look closely.", "score": 2}
    data, fields = write(tmp_path / "a.jsonl", rows), {"family": family, "shuffle": False, "batch": 2, "length": 8192}
    if stage == "gkd":  # stock's sampler ignores the settings for shuffling, unless the trainer has this attribute
        (tmp_path / "in_order.py").write_text("import swift.rlhf_trainers as t\nt.GKDTrainer.shuffle_dataset = False\n")
        plugins = {"external_plugins": [SHARED["external_plugins"], tmp_path / "in_order.py"], "num_train_epochs": 3}
        fields = gkd(models, plugins, **fields | {"batch": 1})
    else:
        fields = grpo(2, **fields)
    ours, stock = train(data, **fields), train(data, **fields, plugin=False)
    assert ours.tags()[-1] == "a-3"
    assert ours.tensors() == stock.tensors()
    assert [batch["loss"] for batch in ours.batches()] == [batch["loss"] for batch in stock.batches()]
    assert ours.batches("rewards") == stock.batches("rewards")
    assert ours.batches()[-1]["calls_with_media"] == 0 < stock.batches()[-1]["calls_with_media"]


@slow
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_server_and_vllm_get_what_the_trainer_encodes(train, tmp_path, family):
    Image.new("RGBA", (80, 60), (200, 0, 0, 90)).save(tmp_path / "clear.png")
    encoded = base64.b64encode(Path(photo(tmp_path / "b.jpg")).read_bytes()).decode()
    media = [
        {"images": [photo(tmp_path / "long.jpg", (900, 700))]},
        {"images": [str(tmp_path / "clear.png")]},
        {"images": [encoded]},
        {"videos": [colourful_clip(tmp_path / "long.mp4", size=(640, 480))]},
        {"videos": [clip(tmp_path / "unseekable.ts", seconds=1)]},
    ]
    data = write(tmp_path / "a.jsonl", [prompt(tag, **each) for tag, each in zip(tags("a", 5), media, strict=True)])
    fields = grpo(
        2, family=family, batch=2, length=400, shuffle=False, env={"PROBE_VLLM": "1"}, options={"decode": "fast"}
    )
    run = train(data, **fields)
    assert [(line["row"], line["reason"]) for line in run.ledger()] == [(0, "media shrunk"), (3, "media shrunk")]
    assert run.tags()[::2] == tags("a", 5)
    for call, batch in zip(run.batches("requests"), run.batches(), strict=True):
        assert call["server"] == call["engine"]
        assert len(call["server"][0]["input_ids"]) <= 400
        assert call["vllm"] == call["vllm_alone"]
        assert call["vllm_decodes"] == 0
        (name,) = {"pixel_values", "pixel_values_videos"} & batch["tensors"].keys()
        patches = [int(re.search(r"\[(\d+)", each[name])[1]) for each in (batch["tensors"], call["server"][0])]
        assert patches[0] == 2 * patches[1]


@slow
def test_a_prompt_loses_no_text_and_no_coordinates_that_a_reward_reads(train, tmp_path):
    large = [photo(tmp_path / "long.jpg", (760, 760))]
    rows = [prompt(tag) for tag in tags("a", 40)]
    rows[0] = prompt("a-0", images=large, solution=[120, 80, 400, 310])
    rows[1] = prompt("a-1", images=large, objects={"bbox": [[1, 1, 5, 5]], "ref": []})
    rows[2] = prompt("a-2", images=large, solution="a cat")
    rows[3]["messages"][:0] = [{"role": "user", "content": "why " * 200}, {"role": "assistant", "content": "So."}]
    run = train(write(tmp_path / "a.jsonl", rows), **grpo(2, {"max_steps": 1}, batch=8, length=128, shuffle=False))
    lines = {line["row"]: line for line in run.ledger()}
    assert [lines[row]["action"] for row in range(4)] == ["skipped", "skipped", "fitted", "skipped"]
    assert "pixel coordinates" in lines[0]["detail"]
    assert "a prompt for generation cannot be cut" in lines[3]["detail"]


def test_dynamic_sampling_resumes_and_evaluation_scores_each_prompt_once(train, tmp_path):
    rows = [
        prompt(tag, images=[photo(tmp_path / f"{tag}.jpg")], flat=number % 2 == 0)
        for number, tag in enumerate(tags("a", 8))
    ]
    validation = [prompt(tag, score=number, flat=True) for number, tag in enumerate(tags("v", 6))]
    validation[2] = prompt("v-2", images=[str(tmp_path / "gone.jpg")])
    validation[5] = prompt("v-5", images=[photo(tmp_path / "v.jpg")], score=5, flat=True)
    settings = SAVING | {
        "num_train_epochs": 1,
        "dynamic_sample": True,
        "max_resample_times": 8,
        "eval_strategy": "epoch",
    }
    settings |= {"val_dataset": write(tmp_path / "v.jsonl", validation), "per_device_eval_batch_size": 6}
    data, fields = write(tmp_path / "a.jsonl", rows), {"ranks": 2, "batch": 4, "options": {"max_bad_fraction": 0.5}}
    whole = train(data, **grpo(4, settings, **fields))
    assert {int(tag[2:]) % 2 for tag in whole.tags()} == {1}
    assert len(in_order(whole)) > 4 + 2
    assert all(groups_in(call, 4) for _, call in in_order(whole))
    assert (whole.logged("eval_rows"), whole.logged("eval_skipped")) == (
        [6, 6],
        [1, 1],
    )  # the host evaluates again at the end
    assert whole.logged("eval_reward") == [pytest.approx((0 + 1 + 3 + 4 + 5) / 5)] * 2
    resumed = train(data, **grpo(4, settings | resumed_at(whole, 2), **fields))
    assert in_order(resumed) == [each for each in in_order(whole) if each[0] > 2]
    assert resumed.summary()["train"] == whole.summary()["train"]


@slow
def test_gkd_replaces_and_fits_rows_evaluates_each_once_and_resumes(train, attempt, models, tmp_path):
    data, validation = prompts(tmp_path, 9, answer="A thing.", has_faults=True), prompts(tmp_path, 5, "v", "A thing.")
    settings = SAVING | {"num_train_epochs": 1, "val_dataset": validation, "eval_strategy": "epoch"}
    whole = train(data, **gkd(models, settings, ranks=2, length=128))
    assert set(whole.tags()) == set(tags("a", 9)) - {"a-2"}
    assert {(line["row"], line["reason"]) for line in whole.ledger()} == {(1, "media shrunk"), (2, "truncated media")}
    assert (set(whole.tags("eval")), whole.logged("eval_rows")) == (set(tags("v", 5)), [5, 5])
    resumed = train(data, **gkd(models, settings | resumed_at(whole, 2), ranks=2, length=128))
    assert in_order(resumed, "train") == in_order(whole, "train")[2:]
    only_prompts = prompts(tmp_path, 4, "b")
    assert "pass --lmbda 1" in attempt(only_prompts, **gkd(models)).log
    assert sorted(train(only_prompts, **gkd(models, {"lmbda": 1})).tags()) == tags("b", 4)


@pytest.mark.parametrize("stage", ["grpo", "gkd"])
def test_check_and_preview_take_a_command_that_names_a_vllm_server(job, models, tmp_path, stage):
    server = {"use_vllm": True, "vllm_mode": "server", "vllm_server_host": "127.0.0.1", "vllm_server_port": 9}
    fields = grpo(8, server, batch=2) if stage == "grpo" else gkd(models, server)
    made = job(prompts(tmp_path, 12, answer="A thing.", has_faults=True), **fields, length=128)
    status, printed = run_tool(made, "check", "--json", "--deep", "--ranks", 4)
    report = json.loads(printed)
    assert (status, report["skipped"], report["fitted"]) == (1, 1, 1)
    assert report["steps_per_epoch"] == {"grpo": 12, "gkd": 3}[stage]
    status, printed = run_tool(made, "preview", "--row", 1)
    assert status == 0
    assert "fitted from" in printed
    assert ("A thing." in printed) == (stage == "gkd")
    assert run_tool(made, "compare")[0] == 2


@slow
def test_rewards_get_rare_columns_and_decoded_images_as_in_stock(train, tmp_path):
    rows = [prompt(tag, solution="4") for tag in tags("a", 3000)]
    rows[2345]["tolerance"] = 0.5
    masks = [prompt(tag, mask=photo(tmp_path / "mask.png"), weight=float("nan")) for tag in tags("b", 2)]
    table = datasets.Dataset.from_list(masks).cast_column("mask", datasets.Image())
    table.to_parquet(tmp_path / "b.parquet")
    data, fields = (tmp_path / "b.parquet", write(tmp_path / "a.jsonl", rows)), {"shuffle": False, "batch": 8}
    ours, stock = (train(*data, **grpo(2, {"max_steps": 1}, **fields), plugin=each) for each in (True, False))
    (columns,), (expected,) = ([batch["columns"] for batch in run.batches("rewards")] for run in (ours, stock))
    assert columns["tolerance"] == [None] * 8
    assert columns["mask"] == ["PngImageFile"] * 4 + [None] * 4
    for name in "tolerance", "mask", "weight":
        assert json.dumps(columns[name]) == json.dumps(expected[name])


@slow
def test_a_teachers_own_images_give_stocks_loss_and_are_checked(train, models, tmp_path):
    one, other = photo(tmp_path / "a.jpg", (96, 96)), photo(tmp_path / "b.png", (120, 120))
    rows = [
        prompt("a-0", "A thing.") | {"images": [one, other], "teacher_images": [other]},
        prompt("a-1", "A thing.") | {"images": [one], "teacher_images": []},
        prompt("a-2", "A thing.", images=[one], teacher_images=[one, other], teacher_prompt="Which is it?"),
    ]
    fields = gkd(models, {"lmbda": 0}, batch=3, length=2048)
    ours, stock = (train(write(tmp_path / "a.jsonl", rows), **fields, plugin=each) for each in (True, False))
    assert ours.batches()[0]["loss"] == pytest.approx(stock.batches()[0]["loss"], rel=1e-3)

    rows += [prompt("a-3", "A thing.", images=[one]), prompt("a-4", "A thing.")]
    rows += [prompt("a-5", "A thing.", images=[one], teacher_images=[str(tmp_path / "gone.jpg")])]
    rows += [prompt("a-6", "A thing.", images=[one], teacher_prompt="<image><image>Which is it?")]
    rows += [prompt("a-7", "A thing.")]
    rows[-1]["messages"].insert(1, {"role": "tool_call", "content": '{"name": "look", "arguments": {}}'})
    mixed = train(write(tmp_path / "b.jsonl", rows), **gkd(models, batch=8, options={"max_bad_fraction": 0.5}))
    assert set(mixed.tags()) == set(tags("a", 5))
    reasons = {line["row"]: line["reason"] for line in mixed.ledger()}
    assert reasons == {5: Reason.MISSING_MEDIA, 6: Reason.PLACEHOLDER_MISMATCH, 7: Reason.WRONG_ROLES}


def test_each_completion_is_in_the_share_of_one_rank():
    from vlm_data_plugin.hosts.generation import Groups

    for copies, completions in itertools.product(range(1, 10), range(1, 14)):
        groups = Groups(copies, completions)
        shares = [groups.share_of(range(groups.prompts), rank) for rank in range(groups.peers, 2 * groups.peers)]
        assert {len(share) for share in shares} == {completions}
        assert list(itertools.chain(*shares)) == sorted(list(range(groups.prompts)) * copies)
