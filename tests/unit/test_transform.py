"""The option `transform`, with an encoder that needs no model."""

import random
import sys

import pytest
from PIL import Image

from tests.support.data import chat, dialogue, photo, write
from tests.support.jobs import read_lines
from tests.support.letters import Letters, batches_until, dataset_of, flat, rows_file
from vlm_data_plugin import BadRow, Config, DataLoader, Encoded, StreamError, chat_messages, open_dataset, scan
from vlm_data_plugin.config import read_config
from vlm_data_plugin.loader.work import LoadTask, RowWork
from vlm_data_plugin.plan.planner import MicroBatch
from vlm_data_plugin.types import Draw
from vlm_data_plugin.workers.task import Progress


def stamp(sample, rng):
    sample["messages"][-1]["content"] += f" {rng.integers(10**6)} {random.randrange(10**6)}" + "!" * rng.integers(15)
    return sample


def batches(dataset, epochs=1, state=None, **options):
    with DataLoader(dataset, 2, **options) as loader:
        if state:
            loader.load_state_dict(state)
        return list(batches_until(loader, epochs))


@pytest.mark.parametrize("pack_length", [None, 64], ids=["rows", "packs"])
def test_each_epoch_differs_while_workers_and_resuming_change_nothing(tmp_path, pack_length):
    dataset = dataset_of(rows_file(tmp_path, 12), pack_length, transform=stamp, balance="rows")
    whole = batches(dataset, 2, workers=1, output_dir=tmp_path / "out")
    answers = flat(flat(whole)) if pack_length else flat(whole)
    assert len({answer.split()[0] for answer in answers}) == 12
    assert len({answer.split()[1] for answer in answers}) == len({answer.split()[2] for answer in answers}) >= 23
    assert not read_lines(tmp_path / "out/vlm_stream/rows-rank0.jsonl")  # no row outgrew the room in its pack
    with DataLoader(dataset, 2, workers=1) as loader:
        next(iter(loader))
        state = loader.state_dict()
    assert batches(dataset, 2, state, workers=3) == whole[1:]


def test_evaluation_and_scan_get_the_rows_as_they_are(tmp_path):
    dataset = dataset_of(rows_file(tmp_path, 2), shuffle=False, transform=stamp)
    evaluate = RowWork(dataset, dataset.encoder.collate)
    assert evaluate(LoadTask(MicroBatch([Draw(0, 0), Draw(0, 1)], is_evaluation=True)), Progress()).batch == [
        "a-0",
        "a-1",
    ]
    assert list(scan(dataset, lambda row: row["answer"], workers=1)) == ["a-0", "a-1"]


def test_one_dataset_has_its_own_or_none(tmp_path):
    paths = [rows_file(tmp_path, 1, name=name) for name in "abc"]
    own = {paths[1]: {"transform": "none"}, paths[2]: {"transform": lambda sample, rng: dialogue("?", "mine")}}
    dataset = dataset_of(paths, shuffle=False, transform=stamp, per_dataset=own)
    assert dataset[0]["answer"].startswith("a-0 ")
    assert [dataset[row]["answer"] for row in (1, 2)] == ["b-0", "mine"]


class Pictures(Letters):
    def encode(self, row):
        parts = [part for message in chat_messages(row) for part in message["content"]]
        features = {"parts": [part.get("text") or part["image"].size for part in parts], "row": row}
        return Encoded([1], True, lambda: features)


@pytest.mark.parametrize("decoding", [None, "exact"])
def test_it_may_change_add_and_drop_images_and_sees_placeholders_that_are_text(tmp_path, decoding):
    images = [photo(tmp_path / "a.png", (30, 20), "L"), photo(tmp_path / "b.jpg", (40, 20)), photo(tmp_path / "c.jpg")]
    data = write(tmp_path / "a.jsonl", [dialogue("<image>" * 3, "Write <image>.", images=images, colour="red")])

    def change(sample, rng):
        grey, shrunk, kept = sample["images"]
        assert (grey.mode, sample["colour"], sample["messages"][1]["content"]) == ("RGB", "red", "Write <image>.")
        shrunk.thumbnail((20, 20))
        return sample | {"images": [kept, Image.new("RGB", (5, 5)), shrunk]}

    encoder = Pictures()
    encoder.decoding = decoding
    features = open_dataset(data, encoder, config=Config(transform=change))[0]
    assert features["parts"] == [(96, 64), (5, 5), (20, 10), "Write <image>."]
    assert (features["row"].media[0].source == images[2]) == (decoding == "exact")


@pytest.mark.parametrize("key", ["images", "tools"])
def test_only_none_drops_what_the_row_has(tmp_path, key):
    data = write(tmp_path / "a.jsonl", [dialogue("Why?", "So.", images=[photo(tmp_path / "a.jpg")], tools="[{}]")])
    emptied = {"messages": dialogue("Why?", "So.")["messages"], "images": None, "tools": None}
    row = open_dataset(data, Pictures(), config=Config(transform=lambda sample, rng: emptied))[0]["row"]
    assert (row.media, row.fields.get("tools")) == ((), None)
    del emptied[key]
    with pytest.raises(StreamError, match=f"the transform left out `{key}`"):
        open_dataset(data, Pictures(), config=Config(transform=lambda sample, rng: emptied))[0]


def test_a_row_that_the_template_rejects_points_to_the_transform(tmp_path):
    class Strict(Letters):
        def encode(self, row):
            raise BadRow("rejected by the template", "it cannot be read.")

    with pytest.raises(StreamError, match="after the transform, it cannot be read"):
        open_dataset(rows_file(tmp_path, 1), Strict(), config=Config(transform=stamp, max_bad_fraction=0))[0]


def test_a_bad_row_is_ledgered_and_replaced(tmp_path):
    def refuse(sample, rng):
        if sample["messages"][-1]["content"] == "a-1":
            raise BadRow("too dark")
        if sample["messages"][-1]["content"] == "a-2":
            sample["messages"][0]["content"] += "<image>"
        return sample

    dataset = dataset_of(rows_file(tmp_path, 8), shuffle=False, transform=refuse, max_bad_fraction=1)
    assert not {"a-1", "a-2"} & set(flat(batches(dataset, workers=1, output_dir=tmp_path)))
    first, second = read_lines(tmp_path / "vlm_stream/rows-rank0.jsonl")
    assert (first["row"], first["reason"]) == (1, "too dark")
    assert second["detail"].startswith("after the transform, the text has 1 <image> for 0")


def test_a_broken_image_is_the_rows_fault(tmp_path):
    path = tmp_path / "a.jpg"
    photo(path, (300, 300))
    path.write_bytes(path.read_bytes()[:2000])
    data = write(tmp_path / "a.jsonl", [chat("a-0", images=[str(path)]), dialogue("?", "a-1")])
    dataset = dataset_of(data, shuffle=False, transform="tests.support.transforms:rotate", max_bad_fraction=1)
    dataset.encoder.decoding = "exact"
    assert dataset[0]["answer"] == "a-1"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda sample, rng: sample["image"], r"failed(.|\n)*test_transform\.py(.|\n)*KeyError: 'image'"),
        (lambda sample, rng: open("/nowhere").read(), r"failed(.|\n)*FileNotFoundError"),  # noqa: SIM115
        (lambda sample, rng: None, "returned NoneType"),
        (lambda sample, rng: sample | {"image": []}, "added `image`, which nothing reads. Did you mean images"),
        (lambda sample, rng: sample | {"images": [rng.random(3)]}, "returned a ndarray among `images`"),
        (lambda sample, rng: sample | {"images": Image.new("RGB", (1, 1))}, "must leave `images` a list"),
        (lambda sample, rng: sample | {"messages": ["Hi"]}, "must leave `messages` a list of dictionaries"),
        (lambda sample, rng: sample["messages"][0].update(contents="Hi") or sample, "added `contents`.*mean content"),
    ],
)
def test_any_other_error_stops_the_run_and_names_the_row(tmp_path, function, message):
    with pytest.raises(StreamError, match=rf"a\.jsonl row 0 \(line 1\): the transform {message}"):
        dataset_of(rows_file(tmp_path, 1), transform=function)[0]


@pytest.mark.parametrize("name", ["my_augmentation:shout", "my_augmentation.py:shout", " ./my_augmentation.py:shout "])
def test_it_is_imported_from_the_working_folder(tmp_path, monkeypatch, name):
    (tmp_path / "my_words.py").write_text("LOUD = {'messages': [{'role': 'assistant', 'content': 'HEY'}]}")
    (tmp_path / "my_augmentation.py").write_text("from my_words import LOUD\ndef shout(sample, rng): return LOUD")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    config = read_config({"vlm_stream_transform": name})
    assert open_dataset(rows_file(tmp_path, 1), Letters(), config=config)[0]["answer"] == "HEY"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transform": "augment.py"}, "must be module:function or file.py:function"),
        ({"transform": "gone.py:f"}, "cannot be imported. FileNotFoundError"),
        ({"transform": "json:nothing"}, "does not exist. Did you mean"),
        ({"transform": "tests/support/transforms.py:rotat"}, "does not exist. Did you mean rotate"),
        ({"transform": "math:pi"}, "is not a function"),
        ({"video_fps": 0}, "video_fps cannot be 0. It must be above 0"),
        ({"image_max_pixels": "512*512"}, "must be a whole number"),
        ({"video_maxlen": 8}, "Did you mean video_max_"),
        ({"image_max_pixels": 9000}, "A Letters cannot obey image_max_pixels"),
    ],
)
def test_a_bad_option_is_refused_at_once(tmp_path, options, message):
    path = rows_file(tmp_path, 1)
    with pytest.raises(StreamError, match=message):
        dataset_of(path, per_dataset={path: options})
