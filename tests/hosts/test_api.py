"""The public API, in a plain transformers Trainer."""

import json
import os
import runpy
import subprocess
import sys
from contextlib import closing
from functools import cache

import pytest
import transformers
from accelerate import ParallelismConfig
from torch.utils.data import default_collate
from transformers import AutoModelForImageTextToText, AutoProcessor, Trainer, TrainerCallback, TrainingArguments

import vlm_data_plugin
from tests.support.chat_templates import template_for
from tests.support.data import chat, clip, dialogue, photo, sound, tags, texts, write
from tests.support.installs import ROOT
from tests.support.jobs import HOST, free_port, read_lines
from vlm_data_plugin import ChatEncoder, Config, DataLoader, Encoded, Encoder, StreamError, attach, open_dataset, scan
from vlm_data_plugin.rows.matching import mismatches


@pytest.fixture
def encoder_for(models):
    @cache
    def make(family, limit=4096):
        (folder,) = models.glob(f"{family}*")
        processor = AutoProcessor.from_pretrained(folder)
        processor.chat_template = template_for(family)
        encoder = ChatEncoder(processor, limit)
        encoder.folder, encoder.processor = folder, processor
        return encoder

    return make


def learnt(encoder, features):
    return encoder.processor.tokenizer.decode(features["labels"][features["labels"] >= 0])


def test_every_public_name_is_documented():
    manual = (ROOT / "docs" / "api.md").read_text()
    assert all(f"`{name}" in manual and getattr(vlm_data_plugin, name) for name in vlm_data_plugin.__all__)


@pytest.mark.parametrize("family", ["qwen3_vl", "internvl"])
def test_only_the_answers_are_labelled(encoder_for, tmp_path, family):
    record = dialogue("<image>Say a", "a", "Is it a<image>", " <think>Hm</think>\nNo. ", images=["a.jpg"] * 2)
    photo(tmp_path / "a.jpg")
    encoder = encoder_for(family)
    dataset = open_dataset(write(tmp_path / "a.jsonl", [record, chat("a-1")]), encoder, shuffle=False)
    assert learnt(encoder, dataset[0]) == "a<|im_end|>Hm</think>\nNo.<|im_end|>"
    batch = encoder.collate([dataset[0], dataset[1]])
    encoder.verify(batch)
    assert batch["attention_mask"].sum(-1).tolist() == [dataset[i]["input_ids"].shape[1] for i in (0, 1)]
    assert batch["labels"][1, -1] == -100


@pytest.mark.parametrize("family", ["qwen3_vl", "internvl"])
def test_the_faster_paths_give_the_processors_tensors(encoder_for, tmp_path, family):
    encoder, records = encoder_for(family), [chat("a-0", images=[photo(tmp_path / "a.jpg", (500, 300))] * 2)]
    if family == "qwen3_vl":
        records.append(chat("a-1", videos=[clip(tmp_path / "a.mp4", 2.5, (160, 120), 4)]))
    dataset = open_dataset(write(tmp_path / "a.jsonl", records), encoder, shuffle=False)
    expected = [encoder.collate([dataset[row]]) for row in range(len(records))]
    with closing(DataLoader(dataset, 1, encoder.collate, workers=1)) as loader:
        assert list(mismatches(list(loader), expected)) == []
    assert encoder.decoding_of("image") == "exact"
    assert family != "qwen3_vl" or encoder.decoding_of("video") == "exact"


def test_a_videos_frames_are_cached(encoder_for, tmp_path, monkeypatch):
    encoder, record = encoder_for("qwen3_vl"), chat("a-0", videos=[clip(tmp_path / "a.mp4", 2.5, (160, 120), 4)])
    dataset = open_dataset(write(tmp_path / "a.jsonl", [record]), encoder, config=Config(cache_dir=str(tmp_path)))
    expected = dataset[0]
    encoder.decoding = "exact"
    cold = dataset[0]
    monkeypatch.delattr("vlm_data_plugin.hosts.chat.encoder.FrameReader")
    assert list(mismatches([cold, dataset[0]], [expected] * 2)) == []


@pytest.mark.skipif(transformers.__version__ < "5", reason="its processors turn images into tensors by another name")
def test_fast_reaches_the_processors_own_resize(encoder_for, tmp_path):
    encoder = encoder_for("qwen3_vl")
    encoder.processor.image_processor.size = {"shortest_edge": 32**2, "longest_edge": 160**2}
    data = write(tmp_path / "a.jsonl", [chat("a-0", images=[photo(tmp_path / "a.jpg", (800, 800))])])
    dataset = open_dataset(data, encoder, config=Config(decode="fast"))
    expected = encoder.collate([dataset[0]])
    with closing(DataLoader(dataset, 1, encoder.collate, workers=1)) as loader:
        (found,) = mismatches(next(iter(loader)), expected)
    assert found.key == "pixel_values"
    assert found.is_slight


def test_a_long_clip_is_fitted(encoder_for, tmp_path):
    encoder, record = encoder_for("qwen3_vl", 900), chat("a-0", videos=[clip(tmp_path / "a.mp4", 20, (320, 240), 4)])
    features = open_dataset(write(tmp_path / "a.jsonl", [record]), encoder)[0]
    assert 700 < features["input_ids"].shape[1] <= 900
    assert features["video_grid_thw"][0, 0] == 20
    assert "<18." in (text := encoder.processor.tokenizer.decode(features["input_ids"][0])) or "<19." in text


class OwnEncoder(Encoder):
    """It hands over what the processor made, as a batch of one, and says nothing of its labels unless asked."""

    limit = 200

    def __init__(self, inner, shows_labels=False):
        self.inner, self.shows_labels = inner, shows_labels

    def encode(self, row):
        features = self.inner.encode(row).load()
        labels = {"labels": features["labels"]} if self.shows_labels else {}
        return Encoded(features["input_ids"], True, lambda: features, **labels)


def test_answers_are_cut_only_where_their_labels_can_be_seen(encoder_for, tmp_path):
    encoder, words = encoder_for("qwen3_vl", 200), "the value " * 300
    rows = [dialogue(f"First {words}last?", "a-0: so"), dialogue("Why?", f"a-1: {words}")]
    data = write(tmp_path / "a.jsonl", [*rows, chat("a-2", images=[photo(tmp_path / "a.jpg", (700, 700))])])

    def answers(chosen):
        found = list(scan(open_dataset(data, chosen), dict, workers=1))
        assert all(row["input_ids"].shape == row["attention_mask"].shape == row["labels"].shape for row in found)
        assert all(170 < row["input_ids"].shape[1] <= 200 for row in found)
        return [learnt(encoder, row) for row in found]

    cut, last = answers(encoder)  # the long prompt is skipped
    assert last == "a-2: a test<|im_end|>"
    assert f"a-1: {words}".startswith(cut)
    assert answers(OwnEncoder(encoder)) == [last]
    assert answers(OwnEncoder(encoder, shows_labels=True)) == [cut, last]


@pytest.mark.parametrize(
    ("change", "lengths"),
    [
        (lambda row: row | {"seq_len": row["labels"].shape[1]}, [200]),
        (lambda row: row | {"seq_len": 0, "shift_labels": row["labels"][:, 1:]}, []),
        (lambda row: tuple(row.values()), []),
    ],
)
def test_features_are_cut_all_together_or_the_row_is_skipped(encoder_for, tmp_path, change, lengths):
    class Changed(OwnEncoder):
        def encode(self, row):
            encoded = super().encode(row)
            return encoded._replace(load=lambda: change(encoded.load()))

    data = write(tmp_path / "a.jsonl", [dialogue("Why?", "the value " * 300)])
    dataset = open_dataset(data, Changed(encoder_for("qwen3_vl"), shows_labels=True))
    assert list(scan(dataset, lambda row: row["seq_len"], workers=1)) == lengths


def test_a_file_has_its_own_rules_however_its_path_is_spelt(encoder_for, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encoder = encoder_for("qwen3_vl", 200)
    data = [write(tmp_path / f"{name}.jsonl", [dialogue("So?", f"{name}-0: " + "so " * 400)]) for name in "ab"]
    config = Config(overflow="skip", per_dataset={"./b.jsonl": {"overflow": "fit"}})
    assert list(scan(open_dataset(data, encoder, config=config), lambda row: learnt(encoder, row)[:3])) == ["b-0"]
    assert len(open_dataset(data[0], encoder, config=config)) == 1  # as a script opens its validation set
    with pytest.raises(StreamError, match=r"per_dataset names c\.jsonl"):
        open_dataset(data, encoder, config=Config(per_dataset={"c.jsonl": {"overflow": "fit"}}))
    with pytest.raises(StreamError, match=r"b\.jsonl, which is not a dataset"):
        open_dataset(tmp_path, encoder, config=Config(per_dataset={data[1]: {"overflow": "fit"}}))


def test_sound(encoder_for, tmp_path):
    pytest.importorskip("librosa")
    encoder, record = encoder_for("qwen2_audio"), chat("a-0", audios=[sound(tmp_path / "a.wav")])
    features = open_dataset(write(tmp_path / "a.jsonl", [record]), encoder)[0]
    assert (learnt(encoder, features), len(features["input_features"])) == ("a-0: a test<|im_end|>", 1)


def test_a_scan_visits_every_row_once_whatever_the_mixing(encoder_for, tmp_path):
    encoder, other = encoder_for("internvl"), [{"q": "Why?", "a": "b-0: so"}, "broken"]
    data = [texts(tmp_path, "a", 70), write(tmp_path / "b.jsonl", other)]
    dataset = open_dataset(data, encoder, shares=[1, 1], convert=lambda r: dialogue(r["q"], r["a"]) if "q" in r else r)
    assert len(dataset) == 4
    assert list(scan(dataset, lambda row: learnt(encoder, row).partition(":")[0])) == [*tags("a", 70), "b-0"]


def saved_model(encoder, folder):
    folder.mkdir()
    for file in encoder.folder.iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    encoder.processor.save_pretrained(folder)
    return folder


@pytest.mark.skipif(HOST == "swift", reason="it uses no host, so once is enough")
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_plain_loop_example_resumes_with_the_losses_of_an_unbroken_run(
    encoder_for, tmp_path, monkeypatch, capsys, ranks
):
    model, script = saved_model(encoder_for("internvl"), tmp_path / "model"), ROOT / "examples" / "plain_loop.py"
    rows = [chat(tag, images=[photo(tmp_path / "a.jpg")] * (i % 2)) for i, tag in enumerate(tags("a", 5))]
    data = write(tmp_path / "a.jsonl", [*rows, "broken"])

    def losses(out, epochs):
        flags = list(map(str, ["--model", model, "--data", data, "--output_dir", tmp_path / out, "--epochs", epochs]))
        if ranks == 1:
            monkeypatch.setattr(sys, "argv", [script.name, *flags])
            runpy.run_path(script, run_name="__main__")
            return capsys.readouterr().out.splitlines()
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-port", str(free_port())]
        return subprocess.check_output([sys.executable, *launcher, script, *flags], text=True).splitlines()

    unbroken = losses("unbroken", 2)
    assert len(unbroken) == 12 // ranks
    assert losses("resumed", 1) + losses("resumed", 2) == unbroken
    assert json.loads((tmp_path / "resumed" / "vlm_stream" / "summary.json").read_text())["train"]["skipped"] == 2


@pytest.mark.skipif(HOST == "swift", reason="once imported, ms-swift breaks every plain Trainer in the process")
def test_the_plain_trainer_example_fits_trains_and_resumes(encoder_for, tmp_path, monkeypatch):
    encoder, seen, step = encoder_for("internvl"), [], Trainer.training_step
    model = saved_model(encoder, tmp_path / "model")

    def watched(trainer, model, inputs, *args, **kwargs):
        seen.append(learnt(encoder, inputs).partition(":")[0])
        return step(trainer, model, inputs, *args, **kwargs)

    def run(*more):
        flags = ["--output_dir", out, "--per_device_train_batch_size", 1, "--num_train_epochs", 1, "--save_steps", 3]
        flags += ["--model", model, "--data", data, "--max_length", 600, "--use_cpu", "--report_to", "none", *more]
        monkeypatch.setattr(sys, "argv", ["plain_trainer.py", *map(str, flags)])
        runpy.run_path(ROOT / "examples" / "plain_trainer.py", run_name="__main__")

    monkeypatch.setattr(Trainer, "training_step", watched)
    rows = [chat(tag, images=[photo(tmp_path / "a.jpg", (900, 450))] * (i % 2)) for i, tag in enumerate(tags("a", 5))]
    data, out = write(tmp_path / "a.jsonl", rows), tmp_path / "out"
    run()
    run("--resume_from_checkpoint", out / "checkpoint-3")
    assert (sorted(seen[:5]), seen[5:]) == (tags("a", 5), seen[3:5])
    assert sorted(line["row"] for line in read_lines(out / "vlm_stream" / "rows-rank0.jsonl")) == [1, 3]


def test_a_system_column_is_the_system_prompt_of_the_chat_encoder_alone(encoder_for, tmp_path):
    class Own(Encoder):
        limit = 100

        def encode(self, row):
            return Encoded([1], True, lambda: {"roles": [each["role"] for each in row.messages], **row.fields})

    spoken = {"messages": [{"role": "system", "content": "Be kind."}, *chat("a-0")["messages"]]}
    rows = [chat("a-0") | {"system": "Be <image> brief."}, chat("a-0") | {"system": ""}]
    data, encoder = write(tmp_path / "a.jsonl", [*rows, spoken | {"system": "Not this."}]), encoder_for("qwen3_vl")
    dataset = open_dataset(data, encoder, shuffle=False)
    starts = [encoder.processor.decode(dataset[i]["input_ids"][0]).partition("<|im_end|>")[0] for i in range(3)]
    assert [start.removeprefix("<|im_start|>") for start in starts] == [
        "system\nBe <image> brief.",
        "user\nWhat is this?",
        "system\nBe kind.",
    ]
    assert open_dataset(data, Own(), shuffle=False)[0] == {"roles": ["user", "assistant"], "system": rows[0]["system"]}


def plain_trainer(encoder, tmp_path, **settings):
    args = TrainingArguments(tmp_path, use_cpu=True, report_to="none", **settings)
    dataset = open_dataset(texts(tmp_path, "a", 2), encoder)
    return Trainer(AutoModelForImageTextToText.from_pretrained(encoder.folder), args, train_dataset=dataset)


@pytest.mark.parametrize("size", ["tp_size", "cp_size"])
def test_parallelism_through_accelerate_is_refused_unless_the_peers_are_given(encoder_for, tmp_path, monkeypatch, size):
    trainer = plain_trainer(encoder_for("qwen3_vl"), tmp_path)
    monkeypatch.setattr(trainer.accelerator.state, "parallelism_config", ParallelismConfig(**{size: 2}))
    with pytest.raises(StreamError, match=rf"cannot run with accelerate's parallelism_config \({size}=2\)"):
        attach(trainer)
    attach(trainer, peers=2)


@pytest.mark.skipif(not hasattr(TrainingArguments, "train_sampling_strategy"), reason="it came with transformers 5")
@pytest.mark.parametrize("strategy", ["sequential", "batch_rebalance"])
def test_a_sampler_that_the_dataset_would_not_follow_is_refused(encoder_for, tmp_path, strategy):
    with pytest.raises(StreamError, match=f"cannot run with train_sampling_strategy {strategy}"):
        attach(plain_trainer(encoder_for("qwen3_vl"), tmp_path, train_sampling_strategy=strategy))


@pytest.mark.parametrize("collate", [lambda rows: rows[0]["input_ids"], default_collate], ids=["tensor", "stacked"])
def test_a_scripts_own_collator_may_give_a_batch_of_any_form(encoder_for, tmp_path, collate):
    encoder, data = (
        encoder_for("qwen3_vl"),
        write(tmp_path / "a.jsonl", [chat("a-0", images=[photo(tmp_path / "a.jpg")])]),
    )
    dataset = open_dataset(data, encoder, config=Config(in_process=True))
    (batch,) = DataLoader(dataset, collate=collate)
    assert (batch if collate is not default_collate else batch["input_ids"][0]).equal(dataset[0]["input_ids"])
    with pytest.raises(StreamError, match=r"is not an Encoder\. For a processor, use ChatEncoder"):
        open_dataset(data, encoder.processor)


in_a_plain_trainer = pytest.mark.skipif(HOST == "swift", reason="once imported, ms-swift breaks every plain Trainer")


def attached(encoder, tmp_path, **settings):
    """Five rows, of which one is broken, and three more to evaluate."""
    data = write(tmp_path / "a.jsonl", [*map(chat, tags("a", 4)), "broken"])
    trainer = Trainer(
        AutoModelForImageTextToText.from_pretrained(encoder.folder),
        TrainingArguments(tmp_path, per_device_train_batch_size=1, use_cpu=True, report_to="none", **settings),
        train_dataset=open_dataset(data, encoder),
        eval_dataset=open_dataset(texts(tmp_path, "b", 3), encoder),
        data_collator=encoder.collate,
    )
    attach(trainer, workers=1)
    return trainer


@in_a_plain_trainer
def test_a_look_at_a_batch_leaves_the_ledger_and_the_run_alone(encoder_for, tmp_path):
    class Curious(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            looks.append(next(iter(trainer.get_train_dataloader()))["input_ids"].tolist())

    trainer, looks = attached(encoder_for("internvl"), tmp_path, num_train_epochs=1, save_strategy="no"), []
    trainer.add_callback(Curious())
    trainer.train()
    files = {path: path.read_text() for path in (tmp_path / "vlm_stream").iterdir()}
    batches = list(trainer.get_train_dataloader())
    assert looks == [batches[0]["input_ids"].tolist()] * 5
    assert {path: path.read_text() for path in files} == files
    assert [line["row"] for line in read_lines(tmp_path / "vlm_stream" / "rows-rank0.jsonl")] == [4]
    assert json.loads(files[tmp_path / "vlm_stream" / "summary.json"])["train"]["rows"] == 5


@in_a_plain_trainer
def test_the_data_state_is_written_before_the_rest_of_a_checkpoint(encoder_for, tmp_path):
    def killed(*args, **kwargs):
        raise KeyboardInterrupt

    trainer = attached(encoder_for("internvl"), tmp_path, save_steps=2)
    trainer.save_model = killed
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    (state,) = (tmp_path / "checkpoint-2").iterdir()
    assert (state.name, json.loads(state.read_text())["step"]) == ("vlm_stream_state.json", 2)


@in_a_plain_trainer
def test_the_rank_is_forked_only_before_its_optimizer_is_built(encoder_for, tmp_path, monkeypatch):
    trainer = attached(encoder_for("internvl"), tmp_path, max_steps=4, eval_strategy="steps", eval_steps=2)
    fork, optimizers = os.fork, []

    def noting_the_optimizer():
        optimizers.append(trainer.optimizer)
        return fork()

    monkeypatch.setattr(os, "fork", noting_the_optimizer)
    trainer.train()
    assert optimizers == [None, None]  # for the self-check, which ends at once, and for the whole run
    assert sum("eval_loss" in entry for entry in trainer.state.log_history) == 2
