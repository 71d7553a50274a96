"""Batches that hold both images and videos, for which stock calls the vision tower twice."""

import copy
import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.hosts.test_preferences import pair
from tests.support.data import chat, clip, dialogue, photo, write
from tests.support.encoders import parts
from vlm_data_plugin.log import logger

QWENS = ["qwen2_5_vl", "qwen3_vl"]
QUICK = [("qwen2_5_vl", "rows"), ("qwen2_5_vl", "neat"), ("qwen3_vl", "pairs")]
FROZEN = {"finetuning_type": "full", "freeze_vision_tower": True, "disable_gradient_checkpointing": False}
TRAINING = FROZEN | {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, threads that wait for each other make these tiny steps ten times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    return {
        "image": [photo(folder / "a.jpg"), photo(folder / "b.jpg", (70, 130))],
        "video": [clip(folder / "a.mp4", 2, (112, 112)), clip(folder / "b.mp4", 1, (64, 96))],
    }


def made_up_row(media, draw):
    kinds = draw.choices(list(media), k=draw.randrange(4))
    columns = {f"{kind}s": draw.choices(files, k=kinds.count(kind)) for kind, files in media.items()}
    return dialogue("".join(f"<{kind}>and " for kind in kinds) + "what?", "A test. " * draw.randint(1, 3), **columns)


def features_of(host, record):
    return host.encoder.encode(host.read(record)).load()


def collators(host, model, form):
    """The host's, as its workflow makes it, and ours around that."""
    from llamafactory import data as host_data

    from vlm_data_plugin.hosts.llamafactory.vision_tower import JoiningCollator

    tools = {name: getattr(host.collate, name) for name in ("template", "tokenizer", "processor")}
    if form == "pairs":
        stock = host_data.PairwiseDataCollatorWithPadding(model=model, **tools)
    else:
        stock = host_data.SFTDataCollatorWith4DAttentionMask(model=model, block_diag_attn=form == "neat", **tools)
    return stock, JoiningCollator(stock, host.encoder.verify, model.config, is_sharded=True)


def step(model, batch):
    """The calls of the tower, the logits and the gradients."""
    calls = []
    with model.model.visual.register_forward_hook(lambda *_: calls.append(1)):
        output = model(**batch, use_cache=False)
    return len(calls), output.logits, torch.autograd.grad(output.loss, list(model.parameters()))


@pytest.mark.parametrize(
    ("family", "form"),
    [
        pytest.param(family, form, marks=[] if (family, form) in QUICK else pytest.mark.slow)
        for family in QWENS
        for form in ("rows", "pairs", "packs", "neat")
    ],
)
def test_any_batch_calls_the_tower_once_and_keeps_its_logits_and_gradients(models, media, family, form):
    packing = {"packs": {"packing": True}, "neat": {"neat_packing": True}}.get(form)
    host = parts(models, family, pairs=form == "pairs", **({"cutoff_len": 1024, **packing} if packing else {}))
    model = AutoModelForImageTextToText.from_pretrained(models / family)
    stock, ours = collators(host, model, form)
    draw, met = random.Random(0), set()
    for _ in range(6):
        records = [made_up_row(media, draw) for _ in range(draw.randint(1, 3))]
        rows = [features_of(host, pair(record, "No.") if form == "pairs" else record) for record in records]
        rows = [host.encoder.pack(rows)] if packing else rows
        with host.encoder.shortcuts():
            expected, batch = (collate(list(map(copy.copy, rows))) for collate in (stock, ours))
        host.encoder.verify(batch)
        (stock_calls, *stock_results), (calls, *results) = step(model, expected), step(model, batch)
        assert calls == 1
        torch.testing.assert_close(results, stock_results)
        kept = ["labels", "attention_mask", "position_ids"] if stock_calls == 2 else expected
        assert all(torch.equal(batch[key], expected[key]) for key in kept if torch.is_tensor(expected[key]))
        met.add(stock_calls)
    assert met == {1, 2}


def test_a_batch_with_no_positions_is_left_alone_with_a_warning(models, media, caplog):
    from vlm_data_plugin.hosts.llamafactory.vision_tower import JoiningCollator

    host = parts(models, "qwen2_5_vl")  # whose collator has no model, as with `predict_with_generate`
    config = AutoConfig.from_pretrained(models / "qwen2_5_vl")
    row = features_of(host, chat("a-0", images=media["image"], videos=media["video"]))
    logger.addHandler(caplog.handler)
    try:
        batch = JoiningCollator(host.collate, host.encoder.verify, config, is_sharded=True)([dict(row)])
    finally:
        logger.removeHandler(caplog.handler)
    assert batch["input_ids"].tolist() == [row["input_ids"]]
    assert len(batch["video_grid_thw"]) == 2
    assert "takes in two calls" in caplog.text


@pytest.mark.parametrize("family", [*QWENS, "internvl", "pixtral", "llava", "qwen2_audio"])
def test_added_tokens_are_those_that_the_collator_adds(models, media, family):
    host = parts(models, family)
    records = [chat("a-0")]
    records += [chat("a-1", images=media["image"])] * (family != "qwen2_audio")
    records += [chat("a-2", videos=media["video"][:1])] * (family in QWENS)
    for record in records:
        features = features_of(host, record)
        added = host.collate([dict(features)])["input_ids"].shape[1] - len(features["input_ids"])
        assert host.encoder.added_tokens(host.read(record)) == added
        assert bool(added) == (record is records[0])


@pytest.fixture
def rows(media):
    """Unshuffled on two ranks, a row with both kinds meets one with an image, a video, and no media."""
    both = {"images": media["image"][:1], "videos": media["video"][:1]}
    columns = [both | {"videos": []}, both, both, both | {"images": []}, {"images": [], "videos": []}, both]
    return [chat(f"a-{number}", **each) for number, each in enumerate(columns)]


def on_two_ranks(train, path, settings, **fields):
    """It evaluates on the same rows."""
    settings = settings | {"eval_dataset": path.stem, "eval_strategy": "epoch", "ddp_timeout": 120}
    return train(path, ranks=2, workers=1, shuffle=False, step_seconds=None, settings=settings, **fields)


def assert_same_training(run, stock):
    for key in "loss", "grad_norm", "eval_loss":
        assert run.logged(key)
        assert run.logged(key) == pytest.approx(stock.logged(key), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "stage", "settings", "zeros"),
    [
        pytest.param("qwen2_5_vl", "sft", TRAINING, [0, 3], id="training"),
        pytest.param("qwen2_5_vl", "sft", FROZEN, [3], id="frozen"),
        pytest.param("qwen3_vl", "sft", TRAINING, [0, 3], id="qwen3"),
        pytest.param("qwen2_5_vl", "dpo", TRAINING, [0], id="dpo"),
    ],
)
def test_two_ranks_train_as_stock_does_where_it_can(train, tmp_path, rows, family, stage, settings, zeros):
    path = write(tmp_path / "a.jsonl", rows if stage == "sft" else [pair(row, "No.") for row in rows])
    shared = {"family": family, "stage": stage}
    stock = on_two_ranks(train, path, settings | {"use_reentrant_gc": False}, plugin=False, **shared)
    for zero in zeros:
        run = on_two_ranks(train, path, settings, zero=zero, **shared)
        assert_same_training(run, stock)
        for tensors in run.tensors() + run.tensors("eval"):
            assert ("pixel_values" in tensors) != ("pixel_values_videos" in tensors)


@pytest.mark.slow
def test_a_reward_model_trains_with_lora_in_its_tower(train, tmp_path, rows):
    """Its head has dropout, so only evaluation is repeatable."""
    path = write(tmp_path / "a.jsonl", [pair(row, "No.") for row in rows])
    settings = TRAINING | {"finetuning_type": "lora", "lora_target": "all", "learning_rate": 0.0}
    stock = on_two_ranks(train, path, settings | {"use_reentrant_gc": False}, plugin=False, stage="rm")
    (loss,) = stock.logged("eval_loss")
    assert on_two_ranks(train, path, settings, stage="rm").logged("eval_loss") == [pytest.approx(loss, rel=1e-5)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [("qwen2_5_vl", 1, TRAINING), ("qwen2_5_vl", 2, FROZEN), ("internvl", 2, TRAINING)],
    ids=["one rank", "frozen", "internvl"],
)
def test_a_run_that_needs_no_joining_keeps_stocks_tensors(train, tmp_path, rows, family, ranks, settings):
    path = write(tmp_path / "a.jsonl", rows[:2])
    shared = {"family": family, "ranks": ranks, "shuffle": False, "step_seconds": None, "settings": settings}
    assert train(path, **shared).tensors() == train(path, plugin=False, **shared).tensors()
