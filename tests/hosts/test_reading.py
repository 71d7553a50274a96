"""Datasets that a reader of our own could take for something else than the host does."""

import json

import datasets
import numpy as np
import pytest
from PIL import Image

from tests.support.data import chat, dialogue, flag, photo, sound, tags, texts, turned, write, write_featured_parquet
from tests.support.jobs import HOST, IS_LLAMAFACTORY_094, IS_SWIFT_3
from tests.support.warm import run_tool

SWIFT = HOST == "swift"
only_swift = pytest.mark.skipif(not SWIFT, reason="it is about ms-swift")
only_llamafactory = pytest.mark.skipif(SWIFT, reason="it is about LLaMA-Factory")


def with_entries(tmp_path, **entries):
    """The settings for these entries of dataset_info.json, over a.jsonl unless they say otherwise."""
    from tests.support.jobs import dataset_entry

    plain = dataset_entry(str(texts(tmp_path, "a", 20)))
    (tmp_path / "dataset_info.json").write_text(json.dumps({name: plain | each for name, each in entries.items()}))
    return {"dataset_dir": tmp_path, "dataset": next(iter(entries))}


@only_llamafactory
def test_slices_keep_validation_rows_out_of_training(train, tmp_path):
    settings = with_entries(tmp_path, most={"split": "train[:40%]+train[10:18]"}, rest={"split": "train[-10%:]"})
    settings |= {"eval_dataset": "rest", "eval_strategy": "epoch", "eval_on_each_dataset": True}
    ours, stock = (train(shuffle=False, settings=settings, plugin=plugin) for plugin in (True, False))
    assert ours.tags() == stock.tags() == tags("a", 8) + tags("a", 18)[10:]
    assert ours.tags("eval")[:2] == stock.tags("eval")[:2] == ["a-18", "a-19"]
    assert ours.logged("eval_rest_loss")


@only_llamafactory
def test_a_slice_of_a_folder_has_stocks_rows(train, tmp_path):
    for name in "pqrstuvw":
        texts(tmp_path / "parts", name, 2)
    settings = with_entries(tmp_path, half={"file_name": "parts", "split": "train[:50%]"})
    ours, stock = (train(shuffle=False, settings=settings, plugin=plugin) for plugin in (True, False))
    assert ours.tags() == stock.tags()


@only_llamafactory
@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"split": "test"}, "has the split 'test'"),
        ({"split": "train[:1%]"}, "holds none of its 20 rows"),
        ({"columns": {"messages": "messages", "kto_tag": "label"}}, "has a `kto_tag` in dataset_info.json"),
    ],
)
def test_an_entry_that_cannot_be_obeyed_is_refused(attempt, tmp_path, entry, words):
    run = attempt(settings=with_entries(tmp_path, a=entry))
    assert run.status
    assert words in run.log.splitlines()[-1]


@only_llamafactory
@pytest.mark.skipif(IS_LLAMAFACTORY_094, reason="it refuses neat_packing")
def test_neat_packs_of_any_length_train(train, tmp_path):
    picture = photo(tmp_path / "a.jpg")
    data = write(tmp_path / "a.jsonl", [chat(tag, images=[picture]) for tag in tags("a", 6)] + [chat("b-0")])
    runs = [
        train(data, length=length, batch=2, shuffle=False, step_seconds=None, settings={"neat_packing": True})
        for length in (234, 232)
    ]
    assert (sorted(set(runs[0].tags())), runs[0].ledger()) == ([*tags("a", 6), "b-0"], [])
    assert runs[0].logged("loss") == pytest.approx(runs[1].logged("loss"), rel=1e-4)


def test_rows_that_once_differed_equal_stock(train, tmp_path):
    picture = photo(tmp_path / "a.png")
    Image.fromarray(np.asarray(flag((224, 168)).convert("L"), np.int32)).save(tmp_path / "dim.tif")
    scans = [picture, turned(tmp_path / "a.tif"), str(tmp_path / "dim.tif")]
    data = [write(tmp_path / "scans.jsonl", [chat(f"a-{i}", images=[scan]) for i, scan in enumerate(scans)])]
    photos = [chat("b-0", images=[turned(tmp_path / "a.jpg")])]
    data += [write_featured_parquet(tmp_path / "photos.parquet", photos)]
    data += [write_featured_parquet(tmp_path / "grey.parquet", photos, images=datasets.Sequence(datasets.Image("L")))]
    if SWIFT:
        single = [photos[0] | {"images": photos[0]["images"][0]}]
        data += [write_featured_parquet(tmp_path / "single.parquet", single, images=datasets.Image())]
        data += [
            write(tmp_path / "html.jsonl", [dialogue("<image>Is <video> like <audio>?", "c-0: no", images=[picture])])
        ]
    if SWIFT and not IS_SWIFT_3:
        rows = [chat("d-0", images=[picture])]
        data += [write_featured_parquet(tmp_path / "json.parquet", rows, messages=datasets.List(datasets.Json()))]
        turns = [("user", "<image>Look."), ("tool_call", {"name": "zoom", "arguments": {"level": 2}})]
        turns += [("tool_response", {"view": "<image>"}), ("assistant", "e-0: done")]
        messages = [{"role": role, "content": content} for role, content in turns]
        data += [write(tmp_path / "tool.jsonl", [{"messages": messages, "images": [picture, scans[1]]}])]
    ours = train(*data, shuffle=False)
    # Stock LLaMA-Factory cannot join datasets whose images are stored in different ways.
    stock = [train(*each, shuffle=False, plugin=False) for each in ([data] if SWIFT else [[each] for each in data])]
    assert ours.ledger() == []
    assert ours.tensors() == [batch for run in stock for batch in run.tensors()]


@only_swift
def test_folders_give_the_rows_that_the_host_finds_in_them(job, tmp_path):
    entry = {"file_name": "1.png", "question": "What?", "answer": "a-0: a flag"}
    photo(write(tmp_path / "pictures" / "metadata.jsonl", [entry]).with_name("1.png"))
    for name in "a", "_part1", "x_stats":
        write(tmp_path / "parts" / f"{name}.json", [chat(f"{name}-0")])
    texts(tmp_path / "tables", "a", 3)
    for name in "bc":
        (tmp_path / "tables" / f"{name}.csv").write_text("query,response\nHi,Ho\n")
    card = "dataset_info:\n  features:\n  - {name: query, dtype: string}\n  - {name: response, dtype: string}\n"
    card += "  - {name: images, sequence: image}\n"
    write(
        tmp_path / "card" / "a.jsonl", [{"query": "What?", "response": "So.", "images": [turned(tmp_path / "a.jpg")]}]
    )
    (tmp_path / "card" / "README.md").write_text(f"---\n{card}---\n")
    folders = [tmp_path / name for name in ("pictures", "parts", "tables", "card")]
    status, printed = run_tool(job(*folders), "compare", "--json")
    assert status == 0
    assert [source["rows"]["identical"] for source in json.loads(printed)["sources"]] == [1, 3, 2, 1]


@pytest.mark.skipif(not IS_SWIFT_3, reason="newer `datasets` loads a folder of sound only with torchcodec")
def test_a_folder_of_sound_has_its_sound(train, tmp_path):
    entry = {"file_name": "1.wav", "question": "What?", "answer": "a-0: a hum"}
    sound(write(tmp_path / "sounds" / "metadata.jsonl", [entry]).with_name("1.wav"))
    assert "input_features" in train(tmp_path / "sounds", family="qwen2_audio").tensors()[0]


@only_llamafactory
def test_every_file_of_a_folder_is_read_or_named(train, tmp_path):
    for name in "b.json", "_part1.json", "x_stats.json", ".hidden.json", "dataset_info.json":
        write(tmp_path / "parts" / name, [chat(f"{name.strip('._')[0]}-0")])
    photo(tmp_path / "parts" / "a.jpg")
    run = train(tmp_path / "parts", shuffle=False)
    assert run.tags() == ["p-0", "b-0", "x-0"]
    assert "no rows are taken from .hidden.json, dataset_info.json.\n" in run.log
