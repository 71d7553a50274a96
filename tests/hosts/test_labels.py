"""A fitted row teaches nothing that the whole row did not, under each of the hosts' rules for the loss.

The judge here shares no code with fitting. It reads the collated batches of the whole row and of the fitted one.
"""

import itertools
import json
import random
import re

import pytest

from tests.hosts.test_preferences import pair
from tests.support.data import dialogue, photo
from tests.support.encoders import load, parts
from tests.support.jobs import HOST
from vlm_data_plugin.errors import OverlongRow

SWIFT = HOST == "swift"
NO_LIMIT = 10**6
ROWS = 24

# The family, the template and the host's settings.
if SWIFT:
    THINKING = "qwen3_vl", "qwen3_thinking"
    RULES = {
        "default": ("qwen2_5_vl", None, {}),
        "last_round": ("qwen2_5_vl", None, {"loss_scale": "last_round"}),
        "all": ("qwen2_5_vl", None, {"loss_scale": "all"}),
        "weighted calls": ("qwen2_5_vl", None, {"loss_scale": "hermes"}),
        "ignore_empty_think": ("qwen3_vl", None, {"loss_scale": "ignore_empty_think"}),
        "thinking": (*THINKING, {}),
        "thinking, last_round": (*THINKING, {"loss_scale": "last_round"}),
        "another closing at the end": ("qwen2_5_vl", "default", {"agent_template": "hermes"}),
    }
else:
    RULES = {
        "default": ("qwen2_5_vl", None, {}),
        "mask_history": ("qwen2_5_vl", None, {"mask_history": True}),
        "train_on_prompt": ("qwen2_5_vl", None, {"train_on_prompt": True}),
        "thinking": ("qwen3_vl", "qwen3_vl", {}),
        "thinking, mask_history": ("qwen3_vl", "qwen3_vl", {"mask_history": True}),
        "end token in the next prompt": ("qwen2_5_vl", "falcon", {}),
        "end token in the next prompt, mask_history": ("qwen2_5_vl", "falcon", {"mask_history": True}),
    }
TEXT_ONLY = ("qwen3_thinking", "default", "falcon")
PAIR_RULES = ["last_round", "default", "thinking, last_round"] if SWIFT else ["default", "thinking"]
WORDS = ["the", "of", "value", "object", "class", "is", "and", "name", "method", "statement"]
TOOLS = json.dumps([{"name": "look", "description": "Look.", "parameters": {"type": "object", "properties": {}}}])


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def conversation(chance, images):
    """Each question starts with Q and ends with E, and each answer starts with A, followed by the turn's letter."""

    def prose():
        return " ".join(chance.choices(WORDS, k=chance.choice([1, 4, 10, 40, 120, 500])))

    messages, media, has_tools = [], [], chance.random() < 0.3
    for letter in "abcd"[: chance.randint(1, 4)]:
        shown = [chance.choice(images)] if images and chance.random() < 0.4 else []
        media += shown
        messages.append(message("user", "<image>" * len(shown) + f"Q{letter} {prose()} E{letter}"))
        for _ in range(chance.randint(0, 2) * has_tools):
            call = json.dumps({"name": "look", "arguments": {"at": f"A{letter} {chance.choice(WORDS)}"}})
            messages.append(message("tool_call" if SWIFT else "function_call", call))
            messages.append(message("tool_response" if SWIFT else "observation", prose()))
        thought = chance.choice(["", "", "<think>\n\n</think>\n\n", f"<think>\n{prose()}\n</think>\n\n"])
        flags = chance.choice([{}, {}, {}, {"loss": False}, {"loss": True}]) if SWIFT else {}
        messages.append(message("assistant", f"{thought}A{letter} {prose()}.", **flags))
    return {"messages": messages, "images": media, **({"tools": TOOLS} if has_tools else {})}


def sequences(host, batch):
    """For each side of the batch, its tokens as (token, label, weight), with no padding and no image features."""
    pad = host.tokenizer.convert_tokens_to_ids("<|image_pad|>")
    for side, tokens in enumerate(batch["input_ids"].tolist()):
        labels, mask = batch["labels"][side].tolist(), batch["attention_mask"][side].tolist()
        weights = batch["loss_scale"][side].tolist() if "loss_scale" in batch else [1] * len(tokens)
        labels[0] = -100  # nothing predicts it
        items = zip(tokens, labels, weights, mask, strict=True)
        yield [(token, label, weight * (label >= 0)) for token, label, weight, real in items if real and token != pad]


def lessons(sequence):
    groups = itertools.groupby(sequence, lambda item: item[2] > 0)
    return [[item[1:] for item in group] for is_learnt, group in groups if is_learnt]


def letters(host, sequence, mark, learnt=False):
    text = host.tokenizer.decode([token for token, _, weight in sequence if weight or not learnt])
    return set(re.findall(f"{mark}([a-d])", text))


def assert_teaches_nothing_new(host, fitted, whole):
    taught, known = lessons(fitted), iter(lessons(whole))
    assert taught
    for lesson in taught[:-1]:
        assert lesson in known
    # Only where the row ends in the middle of a lesson may that be a prefix.
    last, may_be_cut = taught[-1], fitted[-1][2] > 0
    assert any(last == (lesson[: len(last)] if may_be_cut else lesson) for lesson in known)

    kept, learnt = letters(host, fitted, "Q"), letters(host, whole, "[AQ]", learnt=True)
    if learnt - kept:
        assert kept <= learnt
    if not letters(host, whole, "Q", learnt=True):
        assert letters(host, fitted, "E") == kept


def try_rows(models, folder, rule, is_pair):
    family, template, settings = RULES[rule]
    host, chance = parts(models, family, template, is_pair, **settings), random.Random(rule)
    images = [] if template in TEXT_ONLY else [photo(folder / f"{side}.jpg", (side, side)) for side in (60, 420)]
    fitted = 0
    for _ in range(ROWS):
        record = conversation(chance, images)
        if is_pair:
            record["messages"][-1].pop("loss", None)
            mark = re.search("A[a-d]", record["messages"][-1]["content"])[0]
            record = pair(record, f"{mark} worse " + " ".join(chance.choices(WORDS, k=chance.choice([3, 100, 600]))))
        whole, whole_batch = load(host, record, NO_LIMIT)
        limit = max(int(whole.tokens * chance.uniform(0.2, 1)), 400 if "tools" in record else 150)
        try:
            sample, batch = load(host, record, limit, settings.get("mask_history") or chance.random() < 0.3)
        except OverlongRow:
            continue
        fitted += bool(sample.changes)
        assert batch["attention_mask"].sum(-1).max() == sample.tokens <= limit
        for ours, theirs in zip(sequences(host, batch), sequences(host, whole_batch), strict=True):
            assert_teaches_nothing_new(host, ours, theirs)
    assert fitted > ROWS * 0.6  # skipping them all would pass too


@pytest.mark.parametrize("rule", RULES)
def test_a_fitted_row_teaches_nothing_new(models, tmp_path, rule):
    try_rows(models, tmp_path, rule, is_pair=False)


@pytest.mark.parametrize("rule", PAIR_RULES)
def test_a_fitted_pair_teaches_nothing_new(models, tmp_path, rule):
    try_rows(models, tmp_path, rule, is_pair=True)


def last_only(models):
    return parts(models, "qwen2_5_vl", **{"loss_scale": "last_round"} if SWIFT else {"mask_history": True})


def test_an_excluded_answer_is_not_learnt_for_having_the_words_of_a_learnt_one(models):
    host = last_only(models)
    _, batch = load(host, dialogue("Is it red?", "Yes.", "Is it " + "very " * 300 + "blue?", "Yes."), 150)
    text = host.tokenizer.decode(batch["input_ids"][0])
    assert "blue?" in text
    assert "red?" not in text


def test_unlearnt_turns_are_trimmed_where_that_keeps_their_images(models, tmp_path):
    host, images = last_only(models), [photo(tmp_path / "a.jpg", (224, 224))] * 2
    turns = "<image>Describe.", "So " * 400, "Thanks " * 50, "Fine.", "<image>Which is brighter?", "The first."
    sample, batch = load(host, dialogue(*turns, images=images), 300)
    assert (sample.changes, len(batch["image_grid_thw"])) == (["turns dropped", "text trimmed"], 2)
    assert host.tokenizer.decode(batch["labels"][batch["labels"] >= 0]).strip() == "The first.<|im_end|>"


def test_an_image_outlives_its_turn_when_the_next_question_is_about_it(models, tmp_path):
    host, images = parts(models, "qwen2_5_vl"), [photo(tmp_path / "a.jpg", (280, 280))]
    sample, batch = load(host, dialogue("<image>What?", "So " * 400, "What colour?", "Red.", images=images), 256, True)
    assert sample.changes == ["turns dropped"]
    assert "<|image_pad|><|vision_end|>What colour?" in host.tokenizer.decode(batch["input_ids"][0])
    assert batch["image_grid_thw"].tolist() == [[1, 20, 20]]


def test_a_learnt_prompt_is_a_plain_prefix_and_never_ends_inside_an_image(models, tmp_path):
    host = parts(models, "qwen2_5_vl", **{"loss_scale": "all"} if SWIFT else {"train_on_prompt": True})
    record = dialogue("First " + "word " * 500 + "last?", "Yes.")
    (ours,), (theirs,) = (sequences(host, load(host, record, limit)[1]) for limit in (200, NO_LIMIT))
    assert ours == theirs[:200]
    with pytest.raises(OverlongRow, match="its media does not end within 200"):
        load(host, dialogue("word " * 500 + "<image>?", "Yes.", images=[photo(tmp_path / "a.jpg")]), 200)


def test_a_long_run_of_calls_loses_its_last_rounds_with_their_images(models, tmp_path):
    call = message("tool_call" if SWIFT else "function_call", json.dumps({"name": "look", "arguments": {}}))
    result = message("tool_response" if SWIFT else "observation", "<image>")
    messages = [message("user", "Go."), *[call, result] * 12, message("assistant", "Done.")]
    host, images = parts(models, "qwen2_5_vl"), [photo(tmp_path / "a.jpg", (224, 224))] * 12
    record = {"messages": messages, "images": images}
    sample, batch = load(host, record, 700)
    assert sample.changes == ["turns dropped"]
    assert 1 < len(batch["image_grid_thw"]) < 12
    (ours,), (theirs,) = sequences(host, batch), sequences(host, load(host, record, NO_LIMIT)[1])
    assert lessons(ours)[:-1] == lessons(theirs)[: len(batch["image_grid_thw"])]
