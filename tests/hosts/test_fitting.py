"""The guarantees of fitting, on real templates and processors."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForImageTextToText

from tests.data import chat, clip, dialogue, photo
from tests.encoders import load, parts
from tools.jobs import model_folder
from tools.probe.trainer_probe import digest
from vlm_data_plugin.errors import OverlongRow

FAMILIES = ["qwen2_5_vl", "qwen3_vl", "internvl", "pixtral", "llava"]
NO_LIMIT = 10**6

sizes = st.sampled_from([(30, 30), (64, 500), (333, 250), (640, 480), (700, 900), (1300, 200)])
words = st.integers(1, 12) | st.integers(1, 400)
turns = st.lists(st.tuples(st.lists(sizes, max_size=2), words, words), min_size=1, max_size=3)


def answer_of(host, batch):
    return host.tokenizer.decode(batch["labels"][batch["labels"] >= 0], skip_special_tokens=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_whatever_comes_out_is_sound(models, tmp_path, family):
    host = parts(models, family)
    model = AutoModelForImageTextToText.from_pretrained(models / model_folder(family)).model
    shortest = load(host, dialogue("what", "turn0"), NO_LIMIT)[0].tokens

    @settings(max_examples=25)
    @given(turns, st.sampled_from([150, 300, 700, 1200, 3000]), st.booleans())
    def check(conversation, limit, drop_oldest):
        contents, images = [], []
        for number, (shapes, asked, answered) in enumerate(conversation):
            images += [photo(tmp_path / f"{width}x{height}.jpg", (width, height)) for width, height in shapes]
            contents += ["<image>" * len(shapes) + "what " * asked, f"turn{number} " + "that " * answered]
        record = dialogue(*contents, images=images)
        whole, whole_batch = load(host, record, NO_LIMIT)
        try:
            sample, batch = load(host, record, limit, drop_oldest)
        except OverlongRow:
            # Only when the images that the last turn left is about cannot go below a size that is too large.
            shown = [shapes for shapes, _, _ in conversation[: None if drop_oldest else 1] if shapes]
            floor = {"llava": 576, "internvl": 259}.get(family, 100)
            assert len(shown[-1]) * floor > limit - shortest - 20
            return
        assert sample.tokens <= limit
        assert (batch["labels"] >= 0).any()
        assert f"turn{len(conversation) - 1 if drop_oldest else 0}" in answer_of(host, batch)
        per_token = ["labels", "attention_mask", "position_ids", "mm_token_type_ids", "loss_scale"]
        assert all(batch[key].shape[-1] == batch["input_ids"].shape[-1] for key in per_token if key in batch)
        if whole.tokens <= limit:
            assert (sample.changes, digest(batch)) == ([], digest(whole_batch))
        elif sample.changes == ["media shrunk"]:
            assert answer_of(host, batch) == answer_of(host, whole_batch)
        inputs = ["input_ids", "pixel_values", "image_grid_thw", "image_sizes", "mm_token_type_ids", "position_ids"]
        inputs = {key: batch[key] for key in inputs if key in batch}
        if "qwen" in family:
            inputs["position_ids"] = torch.zeros(3, *batch["input_ids"].shape, dtype=torch.long)
        with torch.no_grad():  # the model itself refuses tokens that do not match their pixels
            assert model(**inputs).last_hidden_state.isfinite().all()

    check()


def image_tokens(batch):
    return (batch["image_grid_thw"].prod(-1) // 4).tolist()


def test_small_images_stay_whole_and_large_ones_share_the_rest(models, tmp_path):
    images = [photo(tmp_path / f"{i}.jpg", (side, side)) for i, side in enumerate([280, 760, 700])]
    sample, batch = load(parts(models, "qwen2_5_vl"), chat("a-0", images=images), 800)
    small, *large = image_tokens(batch)
    assert small == 100
    assert max(large) < 1.25 * min(large)
    assert sample.tokens > 0.95 * 800


@pytest.mark.parametrize("floor", [64, 200])
def test_turns_go_before_an_image_falls_below_its_floor(models, tmp_path, floor):
    picture = photo(tmp_path / "a.jpg", (760, 760))
    record = dialogue("<image>One?", "first", "<image>Two?", "second", images=[picture] * 2)
    host = parts(models, "qwen2_5_vl")
    sample, batch = load(host, record, 2 * floor, min_image_tokens=floor)
    assert "turns dropped" in sample.changes
    assert answer_of(host, batch).strip() == "first"
    assert [tokens >= floor for tokens in image_tokens(batch)] == [True]


def test_trimming_keeps_the_template_and_a_short_answer(models):
    host = parts(models, "qwen2_5_vl")
    sample, batch = load(host, dialogue("word " * 2000, "Yes, it is."), 200)
    assert (sample.changes, answer_of(host, batch).strip()) == (["text trimmed"], "Yes, it is.")
    assert host.tokenizer.decode(batch["input_ids"][0]).count("<|im_end|>") == 3
    assert sample.tokens > 190


def test_a_thinned_clip_keeps_true_timestamps(models, tmp_path):
    host = parts(models, "qwen3_vl")
    _, batch = load(host, chat("a-0", videos=[clip(tmp_path / "a.mp4", 40, (320, 240), rate=5)]), 800)
    seconds = [float(time) for time in re.findall(r"<([\d.]+) seconds>", host.tokenizer.decode(batch["input_ids"][0]))]
    brightness = batch["pixel_values_videos"].view(len(seconds), -1).median(-1).values / 2 + 0.5
    assert 4 < len(seconds) < 20
    assert seconds[0] < 3
    assert seconds[-1] > 37
    assert (brightness * 40).tolist() == pytest.approx(seconds, abs=2)


def test_a_placeholder_in_an_answer_stays_text(models, tmp_path):
    host, picture = parts(models, "qwen2_5_vl"), photo(tmp_path / "a.jpg")
    record = dialogue("<image>Tag?", "Use <image> or <video>.", "<image>This?", "Same.", images=[picture] * 2)
    _, batch = load(host, record, NO_LIMIT)
    assert "Use <image> or <video>." in answer_of(host, batch)
    assert len(image_tokens(batch)) == 2
