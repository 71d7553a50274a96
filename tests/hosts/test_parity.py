"""A row that fits reaches the model exactly as it does without the plugin."""

import pytest

from tests.support.data import chat, clip, dialogue, photo, sound, tags, write
from tests.support.jobs import HOST

FAMILIES = ["qwen2_5_vl", "qwen3_vl", "internvl", "pixtral", "llava"]
TAKE_VIDEO = FAMILIES[:3]


def varied_rows(folder, family):
    wide, tall = photo(folder / "wide.jpg", (900, 880)), photo(folder / "tall.png", (70, 130), "RGBA")
    palette, grey = photo(folder / "palette.png", (1000, 1000), "P"), photo(folder / "grey.jpg", (20, 20), "L")
    rows = [
        chat("a-0", images=[wide]),
        chat("a-1", images=[tall, grey]),
        chat("a-2"),
        chat("a-3"),
        dialogue("<image>First?", "One.", "And <image>this?", "a-4: two", images=[palette, wide]),
        chat("a-5"),
    ]
    if family in TAKE_VIDEO:
        short, odd = clip(folder / "short.mp4", 1, (320, 240), rate=6), clip(folder / "odd.mp4", 1.5, rate=6)
        rows += [chat("a-6", videos=[short]), chat("a-7", videos=[odd])]
    return [{"images": [], **({"videos": []} if family in TAKE_VIDEO else {}), **row} for row in rows]


def settings_for(family):
    batch = 1 if (HOST, family) == ("swift", "pixtral") else 2  # its collator needs images of one size
    return {"family": family, "shuffle": False, "length": 16384, "batch": batch}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_tensor_equals_stock(train, tmp_path, family):
    rows = varied_rows(tmp_path, family)
    data = write(tmp_path / "a.jsonl", rows)
    ours, stock = train(data, **settings_for(family)), train(data, plugin=False, **settings_for(family))
    assert ours.tags() == tags("a", len(rows))
    assert ours.tensors() == stock.tensors()
    assert ours.ledger() == []
    assert "does not match" not in ours.log
    assert "vlm-stream" not in stock.log


@pytest.mark.skipif(HOST == "llamafactory", reason="its audio reader needs FFmpeg, so test_audio.py covers it")
def test_audio_equals_stock(train, tmp_path):
    sounds = [sound(tmp_path / "one.wav"), sound(tmp_path / "two.wav", 0.5, 8000)]
    data = write(tmp_path / "a.jsonl", [chat("a-0", audios=sounds[:1]), chat("a-1", audios=sounds)])
    shared = {"family": "qwen2_audio", "shuffle": False, "step_seconds": None, "settings": {"tuner_type": "full"}}
    ours, stock = train(data, **shared), train(data, plugin=False, **shared)
    assert all("input_features" in batch for batch in ours.tensors())
    assert ours.tensors() == stock.tensors()
    assert ours.logged("loss") == stock.logged("loss")


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_loss_equals_stock_step_for_step(train, tmp_path, tuning):
    picture = photo(tmp_path / "a.jpg")
    data = write(tmp_path / "a.json", [chat(tag, images=[picture] * (i % 3)) for i, tag in enumerate(tags("a", 11))])
    settings = {"num_train_epochs": 2, "finetuning_type" if HOST == "llamafactory" else "tuner_type": tuning}
    shared = {"shuffle": False, "step_seconds": None, "batch": 2, "accumulation": 2, "settings": settings}
    ours, stock = train(data, options={"balance": "none"}, **shared), train(data, plugin=False, **shared)
    assert len(set(ours.logged("loss"))) == 6
    assert ours.logged("loss") == stock.logged("loss")
