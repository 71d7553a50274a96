"""ChatEncoder on tools, completions, Hugging Face datasets, packs and dummy images."""

import json

import pytest
import torch
from datasets import Dataset, DatasetDict
from transformers import AutoModelForImageTextToText

from tests.hosts.test_api import encoder_for, learnt  # noqa: F401
from tests.support.data import chat, clip, dialogue, photo, write
from vlm_data_plugin import ChatEncoder, Config, StreamError, open_dataset

TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {}}}]


@pytest.fixture
def encoder(request):
    return request.getfixturevalue("encoder_for")("qwen3_vl")


def with_call(arguments, **more):
    call = {"type": "function", "function": {"name": "find", "arguments": arguments}}
    turns = [
        {"role": "user", "content": "Where?"},
        {"role": "assistant", "content": None, "tool_calls": [call], **more},
    ]
    turns += [{"role": "tool", "content": "Oslo"}, {"role": "assistant", "content": "In Oslo."}]
    return {"messages": turns, "tools": json.dumps(TOOLS)}


def text_of(encoder, features):
    return encoder.processor.tokenizer.decode(features["input_ids"][0])


def test_tools_reach_the_template_and_their_calls_are_learnt_but_not_their_results(encoder, tmp_path):
    records = [with_call({"who": "Åse"}), with_call('{"who": "Åse"}'), with_call({}, reasoning_content="Hm.")]
    dataset = open_dataset(write(tmp_path / "a.jsonl", records), encoder, shuffle=False)
    expected = encoder.processor.apply_chat_template(
        [message | {"content": message["content"] or ""} for message in records[0]["messages"]], tools=TOOLS
    )
    call = '<call>{"name": "find", "arguments": {"who": "Åse"}}</call>'
    for row in 0, 1:
        assert text_of(encoder, dataset[row]) == expected
        assert learnt(encoder, dataset[row]) == f"{call}<|im_end|>In Oslo.<|im_end|>"
    assert learnt(encoder, dataset[2]).startswith('<think>Hm.</think><call>{"name": "find"')


def test_a_call_that_the_template_leaves_out_is_a_bad_row(encoder, tmp_path):
    encoder.processor.chat_template = encoder.processor.chat_template.replace("message.tool_calls", "none")
    dataset = open_dataset(write(tmp_path / "a.jsonl", [with_call({})]), encoder, config=Config(max_bad_fraction=0))
    with pytest.raises(StreamError, match="leaves out its tool calls"):
        dataset[0]


def test_only_a_completion_is_learnt_also_when_it_is_fitted(encoder, tmp_path):
    *prompt, completion = dialogue("One?", "first", "Two?", "second")["messages"]
    records = [{"prompt": prompt, "completion": [completion], "images": [photo(tmp_path / "a.jpg", (900, 900))]}]
    records += [{"prompt": "The sky is", "completion": " blue." * words} for words in (1, 500)]
    encoder.limit = 200
    dataset = open_dataset(write(tmp_path / "a.jsonl", records), encoder, shuffle=False)
    assert text_of(encoder, dataset[0]).startswith("<|im_start|>user\n<|vision_start|>")
    assert learnt(encoder, dataset[0]).strip() == "second<|im_end|>"
    assert (text_of(encoder, dataset[1]), learnt(encoder, dataset[1])) == ("The sky is blue.", " blue.")
    assert dataset[2]["labels"].shape == (1, 200)


def test_a_hugging_face_dataset_gives_the_rows_of_its_file_and_keeps_its_transform(encoder, tmp_path):
    records = [with_call({"who": "Åse"}), with_call({"what": 1})]
    table, file = Dataset.from_list(records), write(tmp_path / "a.jsonl", records)
    dataset = open_dataset([table, file], encoder, shuffle=False)
    assert [text_of(encoder, dataset[row]) for row in (0, 1)] == [text_of(encoder, dataset[row]) for row in (2, 3)]

    changed = table.with_transform(lambda batch: {"messages": [dialogue("?", "Mine.")["messages"]]})
    assert learnt(encoder, open_dataset(changed, encoder)[0]) == "Mine.<|im_end|>"
    for other, message in (DatasetDict(train=table), "splits"), (table.to_iterable_dataset(), "no random access"):
        with pytest.raises(StreamError, match=message):
            open_dataset(other, encoder)


def summed_loss(model, batch):
    with torch.no_grad():
        return float(model(**batch).loss * (batch["labels"][:, 1:] >= 0).sum())


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "internvl", "llava"])
def test_packs_and_dummy_images_leave_each_rows_logits_as_they_are(request, tmp_path, family):
    plain = request.getfixturevalue("encoder_for")(family)
    model = AutoModelForImageTextToText.from_pretrained(plain.folder, dtype=torch.float32).eval()
    records = [chat("a-0", images=[photo(tmp_path / "a.jpg", (200, 100))]), dialogue("Why? " * 9, "So."), chat("a-2")]
    records.append(chat("a-3", **{"videos": [clip(tmp_path / "a.mp4")]} if "qwen" in family else {}))
    dataset = open_dataset(write(tmp_path / "a.jsonl", records), plain, shuffle=False)
    rows = [dataset[row] for row in range(4)]

    @torch.no_grad()
    def logits(batch):
        return model(**batch).logits

    alone = [logits(plain.collate([row]))[0] for row in rows]
    encoder = ChatEncoder(plain.processor, 4096, pack_for=model, dummy_image=True)
    packed = encoder.collate([rows[:2], rows[2:]])
    encoder.verify(packed)
    assert torch.allclose(logits(packed)[0], torch.cat(alone), atol=1e-5)
    assert summed_loss(model, packed) == pytest.approx(sum(summed_loss(model, plain.collate([row])) for row in rows))

    expected = summed_loss(model, plain.collate(rows[1:3]))
    assert "pixel_values" not in plain.collate(rows[1:3])
    for batch in encoder.collate(rows[1:3]), encoder.collate([rows[1:3]]):
        encoder.verify(batch)
        assert "pixel_values" in batch
        assert summed_loss(model, batch) == pytest.approx(expected)
