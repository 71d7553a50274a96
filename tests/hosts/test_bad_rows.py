"""A bad row never kills a run, and never passes unseen."""

from pathlib import Path

import pytest

from tests.support.data import chat, clip, dialogue, photo, tags, write
from tests.support.jobs import HOST, read_lines

SWIFT = HOST == "swift"


def bad_rows(folder):
    """Each with the reason that the ledger has to give."""
    good = photo(folder / "good.jpg", (400, 400))
    (folder / "cut.jpg").write_bytes(Path(good).read_bytes()[:3000])
    (folder / "page.jpg").write_text("<html>Not found</html>")
    (folder / "cut.mp4").write_bytes(Path(clip(folder / "good.mp4")).read_bytes()[:900])
    narrated = {"messages": [{"role": "narrator", "content": "Once"}, {"role": "assistant", "content": "x"}]}
    return [
        (chat("bad-0", images=[str(folder / "gone.jpg")]), "missing media"),
        (chat("bad-1", images=[str(folder / "cut.jpg")]), "truncated media"),
        (chat("bad-2", images=[good, str(folder / "page.jpg")]), "undecodable media"),
        (chat("bad-3", videos=[str(folder / "cut.mp4")]), "undecodable media"),
        ('{"messages": [{"role": "user", "cont', "malformed record"),
        ({"messages": 7}, "malformed record"),
        ({**chat("bad-6"), "images": [3]}, "malformed record"),
        (dialogue("<image><image>Both?", "bad-7: no", images=[good]), "placeholder mismatch"),
        (narrated, "wrong roles"),
        (dialogue("<image>What is <|image_pad|>?", "bad-9: a token", images=[good]), "token mismatch"),
    ]


def test_one_of_each_kind_on_two_ranks(train, tmp_path):
    rows = [chat(tag, images=[photo(tmp_path / "a.jpg")]) for tag in tags("a", 140)]
    expected = {}
    for number, (row, reason) in enumerate(bad_rows(tmp_path)):
        rows.insert(13 * number, row)
        expected[13 * number] = reason
    data = write(tmp_path / "a.jsonl", rows)
    run = train(data, ranks=2, batch=5, step_seconds=None)
    assert set(run.tags()) == set(tags("a", 140))
    assert len(run.tags()) == 150
    ledger = sorted(run.ledger(), key=lambda line: line["row"])
    assert [(line["row"], line["reason"]) for line in ledger] == list(expected.items())
    assert {(line["source"], line["action"], line["line"] - line["row"]) for line in ledger} == {
        (str(data), "skipped", 1)
    }
    assert [Path(line["media"]).name for line in ledger[:4]] == ["gone.jpg", "cut.jpg", "page.jpg", "cut.mp4"]
    assert run.summary()["train"]["skipped"] == run.logged("data_skipped")[-1] == 10


def with_missing(folder, name, count, is_bad):
    picture = photo(folder / "a.jpg")
    rows = [chat(tag, images=[picture + ".gone" * is_bad(i)]) for i, tag in enumerate(tags(name, count))]
    return write(folder / f"{name}.jsonl", rows)


@pytest.mark.slow_in_swift
def test_substitutes_come_from_the_same_source_and_never_from_validation(train, tmp_path):
    data = with_missing(tmp_path, "a", 20, lambda i: i % 2), with_missing(tmp_path, "b", 20, lambda i: False)
    shared = {"validation": 0.25, "batch": 5, "options": {"max_bad_fraction": 1}}
    run = train(*data, **shared)
    assert sum(tag[0] == "a" for tag in run.tags()) == 15
    assert set(run.tags()).isdisjoint(run.tags("eval"))
    assert train(*data, workers=1, **shared).tags() == run.tags()


def test_too_many_stop_all_ranks_with_the_reasons(attempt, tmp_path):
    run = attempt(with_missing(tmp_path, "a", 400, lambda i: i % 3 == 1), ranks=2, batch=2)
    assert run.status
    assert run.log.count("were unusable, over max_bad_fraction=0.05. Reasons: missing media") == 2
    assert 5 <= run.summary()["train"]["skipped"] == len(run.ledger()) < 20


def test_strict_stops_at_the_first(attempt, tmp_path):
    data = with_missing(tmp_path, "a", 9, lambda i: i == 4)
    strict = {"settings": {"strict": True}} if SWIFT else {"options": {"max_bad_fraction": 0}}
    run = attempt(data, shuffle=False, **strict)
    assert run.status
    assert f"{data} row 4 (line 5): no such file" in run.log
    assert run.tags() == tags("a", 4)


def evaluating(train, folder, held_out, **fields):
    training = with_missing(folder, "a", 2, lambda i: False)
    settings = {"val_dataset": held_out} if SWIFT else {"dataset": "a", "eval_dataset": held_out.stem}
    settings |= {"eval_strategy": "epoch", "learning_rate": 0.0} | fields.pop("settings", {})
    return train(training, *[held_out] * (not SWIFT), step_seconds=None, settings=settings, **fields)


@pytest.mark.slow_in_swift
def test_evaluation_leaves_bad_rows_out_of_the_loss(train, tmp_path):
    dirty = with_missing(tmp_path, "b", 7, lambda i: i in (0, 4))
    clean = write(tmp_path / "c.jsonl", [row for i, row in enumerate(read_lines(dirty)) if i not in (0, 4)])
    run = evaluating(train, tmp_path, dirty, ranks=2)
    assert run.logged("eval_loss") == pytest.approx(evaluating(train, tmp_path, clean).logged("eval_loss"), rel=1e-6)
    assert sorted((line["row"], line["split"]) for line in run.ledger()) == [(0, "eval"), (4, "eval")]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_prediction_file_marks_a_skipped_row(train, tmp_path, ranks):
    held_out = with_missing(tmp_path, "b", 5, lambda i: i in (1, 4))
    settings = {"predict_with_generate": True, "max_new_tokens": 8, "temperature": 1.0}
    settings |= {} if SWIFT else {"do_predict": True}
    run = evaluating(train, tmp_path, held_out, batch=2, ranks=ranks, settings=settings)
    lines = read_lines(run.out / ("predict.jsonl" if SWIFT else "generated_predictions.jsonl"))[:5]
    assert [line["labels" if SWIFT else "label"][:3] for line in lines] == tags("b", 5)
    assert [line.get("skipped") for line in lines] == [None, "missing media", None, None, "missing media"]
