"""A fitted row is a prefix of the host's encoding of the whole row, under each of the hosts' rules for the loss.

The reference shares no code with fitting. It is the whole record, with image files of the sizes that fitting chose.
"""

import contextlib
import json
import random
import re
from collections import Counter

import pytest
from PIL import Image

from tests.hosts.test_preferences import pair
from tests.support.data import dialogue, photo
from tests.support.encoders import load, parts
from tests.support.jobs import HOST
from vlm_data_plugin.errors import OverlongRow, UnusableRow

SWIFT = HOST == "swift"
NO_LIMIT = 10**6
ROWS = 30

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
RULES |= {family: (family, None, {"agent_template": "hermes"} if SWIFT else {}) for family in ("internvl", "pixtral")}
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


def sequences(batch):
    """Yields each side of the batch as a list of (token, label, weight), with no padding."""
    for side, tokens in enumerate(batch["input_ids"].tolist()):
        labels, mask = batch["labels"][side].tolist(), batch["attention_mask"][side].tolist()
        weights = batch["loss_scale"][side].tolist() if "loss_scale" in batch else [1] * len(tokens)
        labels[0] = -100  # nothing predicts it
        items = zip(tokens, labels, weights, mask, strict=True)
        yield [(token, label, weight * (label >= 0)) for token, label, weight, is_real in items if is_real]


def answers(host, batch):
    return host.tokenizer.decode(batch["labels"][batch["labels"] >= 0])


def at_fitted_sizes(record, sample, folder):
    images = list(record["images"])
    for media in sample.row.media:
        if media.target:
            size = media.target[:2]
            Image.open(images[media.number]).resize(size).save(path := folder / "{}x{}.bmp".format(*size))
            images[media.number] = str(path)
    return record | {"images": images}


def without_oldest_turns(record, first_questions):
    """Leaves out the oldest turns that hold no image, up to the first whose question is among those given."""
    kept, is_dropping, drops_turn = [], True, False
    for each in record["messages"]:
        if each["role"] == "user":
            has_image = "<image>" in each["content"]
            is_dropping &= has_image or each["content"][:2] not in first_questions
            drops_turn = is_dropping and not has_image
        kept += [] if drops_turn else [each]
    return record | {"messages": kept}


def try_rows(models, folder, rule, is_pair=False, truncates_left=False):
    """Returns how often each change was made."""
    family, template, settings = RULES[rule]
    host, chance = parts(models, family, template, is_pair, **settings), random.Random(rule)
    images = [] if template in TEXT_ONLY else [photo(folder / f"{side}.jpg", (side, side)) for side in (60, 420, 700)]
    changes = Counter()
    for _ in range(ROWS):
        record = conversation(chance, images)
        if is_pair:
            record["messages"][-1].pop("loss", None)
            record = pair(record, "Worse " + " ".join(chance.choices(WORDS, k=chance.choice([3, 100, 600]))))
        try:
            limit = max(int(load(host, record, NO_LIMIT)[0].tokens * chance.uniform(0.3, 1)), 60)
            sample, batch = load(host, record, limit, truncates_left)
        except UnusableRow as fault:
            if fault.reason in ("cannot be fitted", "no labels"):
                continue
            raise
        changes.update(sample.changes)
        assert batch["attention_mask"].sum(-1).max() == sample.tokens <= limit
        reference = at_fitted_sizes(record, sample, folder)
        if truncates_left:
            reference = without_oldest_turns(reference, re.findall("Q[a-d]", "".join(sample.row.texts())))
        for ours, theirs in zip(sequences(batch), sequences(load(host, reference, NO_LIMIT)[1]), strict=True):
            assert ours == (theirs if is_pair else theirs[: len(ours)])
            assert any(weight for _, _, weight in ours)
    return changes


@pytest.mark.parametrize("rule", RULES)
def test_a_fitted_row_is_a_prefix_of_the_whole_row(models, tmp_path, rule):
    changes = try_rows(models, tmp_path, rule)
    assert changes["answer cut"] + changes["turns dropped"] >= 3  # skipping every row would pass too


@pytest.mark.parametrize("rule", PAIR_RULES)
def test_a_fitted_pair_loses_no_text(models, tmp_path, rule):
    changes = try_rows(models, tmp_path, rule, is_pair=True)
    assert set(changes) == (set() if RULES[rule][1] in TEXT_ONLY else {"media shrunk"})


@pytest.mark.parametrize("is_pair", [False, True])
def test_left_truncation_drops_only_the_oldest_turns_that_hold_no_media(models, tmp_path, is_pair):
    assert try_rows(models, tmp_path, "default", is_pair, truncates_left=True)["turns dropped"] >= 3


def test_masking_the_history_is_no_request_for_left_truncation(models):
    host = parts(models, "qwen2_5_vl", **{"loss_scale": "last_round"} if SWIFT else {"mask_history": True})
    record = dialogue("Is it " + "very " * 300 + "red?", "Yes.", "Is it blue?", "No.")
    with pytest.raises(OverlongRow, match="no answer starts within 150"):
        load(host, record, 150)
    sample, batch = load(host, record, 150, overflow="left")
    assert (sample.changes, answers(host, batch).strip()) == (["turns dropped"], "No.<|im_end|>")


def test_a_labelled_prompt_is_cut_too_but_never_inside_an_image(models, tmp_path):
    host = parts(models, "qwen2_5_vl", **{"loss_scale": "all"} if SWIFT else {"train_on_prompt": True})
    record = dialogue("First " + "word " * 500 + "last?", "Yes.")
    (ours,), (theirs,) = (sequences(load(host, record, limit)[1]) for limit in (200, NO_LIMIT))
    assert ours == theirs[:200]
    record = dialogue("word " * 60 + "<image>?", "Yes.", images=[photo(tmp_path / "a.jpg", (224, 224))])
    (theirs,) = sequences(load(host, record, NO_LIMIT)[1])
    with contextlib.suppress(OverlongRow):
        (ours,) = sequences(batch := load(host, record, len(theirs) - 30)[1])
        assert ours == theirs[: len(ours)]
        assert "<|image_pad|>" not in host.tokenizer.decode([token for token, _, _ in ours]), batch.keys()


def test_a_long_run_of_calls_loses_its_last_rounds_with_their_images(models, tmp_path):
    call = message("tool_call" if SWIFT else "function_call", json.dumps({"name": "look", "arguments": {}}))
    result = message("tool_response" if SWIFT else "observation", "<image>")
    messages = [message("user", "Go."), *[call, result] * 12, message("assistant", "Done.")]
    host, images = parts(models, "qwen2_5_vl"), [photo(tmp_path / "a.jpg", (224, 224))] * 12
    record = {"messages": messages, "images": images}
    sample, batch = load(host, record, 700)
    assert "turns dropped" in sample.changes
    assert 1 < len(batch["image_grid_thw"]) < 12
    (ours,), (theirs,) = sequences(batch), sequences(load(host, record, NO_LIMIT)[1])
    assert ours == theirs[: len(ours)]
