"""The public DataLoader in a plain loop, started when the model is on its device already."""

import os

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.chat_templates import template_for
from tests.support.data import chat, photo, tags, write
from vlm_data_plugin import ChatEncoder, DataLoader, open_dataset


def test_workers_forked_beside_a_model_give_the_rows_of_the_dataset(device, models, tmp_path):
    processor = AutoProcessor.from_pretrained(models / "internvl")
    processor.chat_template = template_for("internvl")
    model = AutoModelForImageTextToText.from_pretrained(models / "internvl").to(device)
    assert torch.cuda.is_initialized() == (device.type == "cuda")

    rows = [chat(tag, images=[photo(tmp_path / f"{tag}.jpg")]) for tag in tags("a", 4)]
    encoder = ChatEncoder(processor, 4096)
    dataset = open_dataset(write(tmp_path / "a.jsonl", rows), encoder, shuffle=False)
    with DataLoader(dataset, collate=lambda rows: {**encoder.collate(rows), "pid": os.getpid()}, workers=2) as loader:
        for number, batch in zip(range(len(rows)), loader, strict=True):
            assert batch.pop("pid") != os.getpid()
            torch.testing.assert_close(batch, dict(encoder.collate([dataset[number]])), rtol=0, atol=0)
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(**{name: tensor.to(device) for name, tensor in batch.items()}).loss
            loss.backward()
            assert loss.isfinite()
