"""The guarantees of fitting, on real templates and processors."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForImageTextToText

from tests.support.data import chat, dialogue, photo
from tests.support.encoders import load, parts
from tests.support.jobs import HOST, model_folder
from tests.support.probe.trainer_probe import digest
from vlm_data_plugin.errors import OverlongRow
from vlm_data_plugin.types import EstimatedTokens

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
            # Only when a prompt is too long with its images at their smallest.
            needed = conversation if drop_oldest else conversation[:1]
            floor = {"llava": 576, "internvl": 259}.get(family, 100)
            text = dialogue(*(text.replace("<image>", "") for text in contents[: 2 * len(needed) - 1]), "turn0")
            assert load(host, text, NO_LIMIT)[0].tokens + floor * sum(len(turn[0]) for turn in needed) > limit - 20
            return
        assert sample.tokens <= limit
        assert (batch["labels"] >= 0).any()
        assert drop_oldest or answer_of(host, whole_batch).startswith(answer_of(host, batch))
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


@pytest.mark.skipif(HOST != "swift", reason="LLaMA-Factory counts every row from its headers")
@pytest.mark.parametrize("family", ["qwen2_5_vl", "internvl"])
def test_a_long_row_is_never_encoded_at_full_size(models, tmp_path, monkeypatch, family):
    host, record = parts(models, family), chat("a-0", images=[photo(tmp_path / "a.jpg", (1000, 700))])
    monkeypatch.setattr(host.encoder, "decodes_to_count", False)
    expected_sample, expected = load(host, record, 600)
    monkeypatch.undo()

    seen, encode = [], host.encoder.encode
    monkeypatch.setattr(host.encoder, "encode", lambda row: seen.extend(row.media) or encode(row))
    sample, batch = load(host, record, 600)
    assert [media.target for media in seen if not media.blank] == [sample.row.media[0].target] != [None]
    assert (sample.tokens_before, digest(dict(batch))) == (expected_sample.tokens_before, digest(dict(expected)))
    assert load(host, record, sample.tokens_before)[0].changes == []


@pytest.mark.parametrize("floor", [64, 200])
def test_turns_go_before_an_image_falls_below_its_floor(models, tmp_path, floor):
    picture = photo(tmp_path / "a.jpg", (760, 760))
    record = dialogue("<image>One?", "first", "<image>Two?", "second", images=[picture] * 2)
    host = parts(models, "qwen2_5_vl")
    sample, batch = load(host, record, 2 * floor, min_image_tokens=floor)
    assert "turns dropped" in sample.changes
    assert answer_of(host, batch).strip() == "first"
    assert [tokens >= floor for tokens in image_tokens(batch)] == [True]


def test_a_placeholder_in_an_answer_stays_text(models, tmp_path):
    host, picture = parts(models, "qwen2_5_vl"), photo(tmp_path / "a.jpg")
    record = dialogue("<image>Tag?", "Use <image> or <video>.", "<image>This?", "Same.", images=[picture] * 2)
    _, batch = load(host, record, NO_LIMIT)
    assert "Use <image> or <video>." in answer_of(host, batch)
    assert len(image_tokens(batch)) == 2


@pytest.mark.parametrize(("side", "least", "most"), [(760, 300, 340), (280, 100, 100)])
@pytest.mark.parametrize("long", ["answer", "conversation"])
def test_media_keeps_half_of_the_limit_or_its_full_size_when_text_has_to_go(models, tmp_path, side, least, most, long):
    texts = {"answer": ["Why?", "word " * 900], "conversation": ["Why?", "So."] * 60}
    record = dialogue("<image>" + texts[long][0], *texts[long][1:], images=[photo(tmp_path / "a.jpg", (side, side))])
    sample, batch = load(parts(models, "qwen2_5_vl"), record, 600)
    assert least <= image_tokens(batch)[0] <= most
    assert sample.tokens > 570


@pytest.mark.parametrize("family", ["qwen2_5_vl", "internvl"])
def test_min_image_scale_is_a_share_of_what_the_host_would_use(models, tmp_path, family):
    host, images = parts(models, family), [photo(tmp_path / "a.jpg", (1600, 1200))]
    bare = load(host, dialogue("Read.", "Yes."), NO_LIMIT)[0].tokens
    whole = load(host, dialogue("<image>Read.", "Yes.", images=images), NO_LIMIT)[0].tokens - bare
    record, limit = dialogue("<image>Read.", "the " * (whole - bare - 300), images=images), whole
    sample = load(host, record, limit)[0]
    assert sample.changes == ["media shrunk"]
    assert sample.row.media[0].scale < 0.7
    sample, batch = load(host, record, limit, min_image_scale=0.65 if family == "internvl" else 0.8)
    media_tokens = sample.tokens - bare - (batch["labels"] >= 0).sum()
    assert "answer cut" in sample.changes
    assert (0.45 if family == "internvl" else 0.63) < media_tokens / whole < 0.8
    with pytest.raises(OverlongRow, match="min_image_scale"):
        load(host, record, whole // 3, min_image_scale=0.8)


@pytest.mark.parametrize("long", ["prompt", "answer", "conversation"])
def test_megabytes_of_text_are_never_tokenized_whole(models, monkeypatch, long):
    host, words = parts(models, "qwen2_5_vl"), "the value of a class "
    texts = {
        "prompt": [f"First {words * 250_000}last?", "Yes."],
        "answer": ["Why?", words * 250_000],
        "conversation": ["Why?", words * 12] * 20_000,
    }[long]
    sizes, encode = [], host.encoder.encode
    monkeypatch.setattr(host.encoder, "encode", lambda row: sizes.append(row.characters()) or encode(row))
    if long == "prompt":
        with pytest.raises(OverlongRow, match=r"the row has about [\d,]+ tokens, and no answer starts within 1,024"):
            load(host, dialogue(*texts), 1024)
        assert max(sizes) < 300_000
        return
    sample, batch = load(host, dialogue(*texts), 1024)
    assert max(sizes) < 300_000
    assert 900 < sample.tokens <= 1024
    assert texts[1].startswith(host.tokenizer.decode(batch["labels"][batch["labels"] >= 0]).partition("<|im_end|>")[0])
    assert (long == "answer") == ("<|im_end|>" not in host.tokenizer.decode(batch["labels"][batch["labels"] >= 0]))
    assert isinstance(sample.tokens_before, EstimatedTokens)
    assert sample.tokens_before == pytest.approx(1_600_000 if long == "conversation" else 1_250_000, rel=0.1)


def test_a_scale_is_measured_against_the_file_where_the_host_enlarges_it(models, tmp_path):
    sample, _ = load(parts(models, "internvl"), chat("a-0", images=[photo(tmp_path / "a.jpg", (640, 400))]), 1000)
    assert [(media.target[:2], media.scale) for media in sample.row.media] == [((896, 448), 1)]
    sample, _ = load(parts(models, "internvl"), chat("a-0", images=[photo(tmp_path / "b.jpg", (640, 480))]), 500)
    assert [(media.target[:2], media.scale) for media in sample.row.media] == [((448, 448), 448 / 640)]


def test_a_huge_call_is_cut_like_any_answer(models, monkeypatch):
    host, record = parts(models, "qwen2_5_vl"), dialogue("Write it.")
    call = json.dumps({"name": "write", "arguments": {"text": 'a "line" of code\n' * 300_000}})
    record["messages"].append({"role": "tool_call" if HOST == "swift" else "function_call", "content": call})
    sizes, encode = [], host.encoder.encode
    monkeypatch.setattr(host.encoder, "encode", lambda row: sizes.append(row.characters()) or encode(row))
    _, batch = load(host, record, 1024)
    assert max(sizes) < 300_000
    assert f"<tool_call>\n{call}".startswith(host.tokenizer.decode(batch["labels"][batch["labels"] >= 0]))
