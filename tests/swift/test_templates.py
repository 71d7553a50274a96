"""What only ms-swift has: the original InternVL templates, structured boxes and unalterable sound."""

import re

import pytest

from tests.support.data import chat, dialogue, photo, sound
from tests.support.encoders import load, parts
from vlm_data_plugin.errors import OverlongRow


def tiles_and_tokens(host, batch):
    context = host.tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>")
    return len(batch["pixel_values"]), int((batch["input_ids"] == context).sum())


@pytest.mark.parametrize("template", ["internvl", "internvl2", "internvl2_5", "internvl3_5"])
def test_the_original_internvl_gets_fewer_tiles(models, tmp_path, template):
    host, record = parts(models, "internvl", template), chat("a-0", images=[photo(tmp_path / "a.jpg", (1600, 1200))])
    assert tiles_and_tokens(host, load(host, record, 10**6)[1]) == (13, 13 * 256)
    sample, batch = load(host, record, 2048)
    assert tiles_and_tokens(host, batch) == (7, 7 * 256)
    assert sample.changes == ["media shrunk"]


@pytest.mark.parametrize(("family", "patch"), [("qwen2_5_vl", 14), ("qwen3_vl", None)])
def test_boxes_follow_their_image(models, tmp_path, family, patch):
    host = parts(models, family)
    images = [photo(tmp_path / "b.jpg", (1120, 840)), photo(tmp_path / "a.jpg")]
    objects = {"ref": ["cat", "dog"], "bbox": [[280, 210, 840, 840], [0, 0, 9, 9]], "image_id": [0, 1]}
    turns = "<image>Find <ref-object>.", "<bbox>", "<image>" + "word " * 400, "<ref-object><bbox>"
    sample, batch = load(host, dialogue(*turns, images=images, objects=objects), 400)
    text = host.tokenizer.decode(batch["input_ids"][0])
    ((_, rows, columns),) = batch["image_grid_thw"].tolist()
    width, height = (columns * patch, rows * patch) if patch else (1000, 1000)
    box = [int(number) for number in re.findall(r"\d+", text.rpartition("assistant")[2])]
    assert sample.changes == ["media shrunk", "turns dropped"]
    assert box == pytest.approx([width / 4, height / 4, width * 3 / 4, height], abs=1)
    assert "cat" in text
    assert "dog" not in text


def test_audio_is_never_cut(models, tmp_path):
    host, audios = parts(models, "qwen2_audio"), [sound(tmp_path / "a.wav", 4)]
    whole = load(host, chat("a-0", audios=audios), 10**6)[1]
    sample, batch = load(host, dialogue("<audio>What?", "word " * 300, audios=audios), 200)
    assert sample.changes == ["answer cut"]
    assert batch["input_features"].equal(whole["input_features"])
    with pytest.raises(OverlongRow):
        load(host, chat("a-0", audios=audios), 20)
