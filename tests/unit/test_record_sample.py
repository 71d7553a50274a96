"""Row numbers are relied on only while they mean the same records: across a resume, and between ranks."""

import json
import random
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.data import dialogue, tags, write_tar
from tests.support.edits import EDITS, FORMATS, MUST_RESUME, edited, record, save
from tests.support.letters import Letters, dataset_of, flat, on_ranks, rows_file
from tests.support.servers import serving
from vlm_data_plugin import BadRow, DataLoader, LazyDataset, StreamError
from vlm_data_plugin.loader import record_sample
from vlm_data_plugin.loader.checkpoint import keep_validation_split
from vlm_data_plugin.loader.repairs import find_trained_validation
from vlm_data_plugin.rows.component import hold_out
from vlm_data_plugin.rows.dataset import Holdout
from vlm_data_plugin.sampling.subset import Subset


def split(path, seed=1, share=5, **options):
    """As the hosts hold rows out."""

    def select(source):
        return Subset.of(len(source), seed)

    def counts(components):
        return [len(component.subset) // share for component in components]

    whole = dataset_of(path, in_process=True, **options)
    components = [replace(each, select=select).on(each.source) for each in whole.components]
    parts = hold_out(components, counts(components))
    training, validation = (LazyDataset(each, Letters(), whole.config, seed=seed or 0) for each in parts)
    training.holdout = Holdout(validation, counts)
    return training


def tags_in(dataset):
    (component,) = dataset.components
    rows = [dataset.sampler.row_at(0, position).row for position in range(len(dataset))]
    return {component.row(row).texts()[-1].partition(":")[0] for row in rows}


def state_of(dataset):
    return json.loads(json.dumps(DataLoader(dataset).state_dict()))


def resume(dataset, state, ignores_data_skip=False):
    if ignores_data_skip:
        return keep_validation_split(state, dataset, "The checkpoint").dataset
    loader, components = DataLoader(dataset), dataset.components
    loader.load_state_dict(state)
    assert dataset.components is components
    return loader.dataset


@settings(max_examples=120)
@given(
    suffix=st.sampled_from(FORMATS),
    rows=st.sampled_from([40, 200, 700]),
    edits=st.lists(st.sampled_from(EDITS + ["repair", "append"] * 2), min_size=1, max_size=2),
    ignores_data_skip=st.booleans(),
    shuffles=st.booleans(),
    rng=st.integers(0, 10**6).map(random.Random),
)
def test_a_resume_is_refused_or_trains_no_held_out_record(
    tmp_path_factory, suffix, rows, edits, ignores_data_skip, shuffles, rng
):
    records, seed = list(map(record, tags("a", rows))), 7 if shuffles else None
    path = save(tmp_path_factory.mktemp("edited") / f"a.{suffix}", records)
    before = split(path, seed)
    state, held_out = state_of(before), tags_in(before.holdout.dataset)
    save(path, edited(records, edits, rng))
    try:
        after = resume(split(path, seed), state, ignores_data_skip)
    except StreamError:
        assert not MUST_RESUME.issuperset(edits)
        return
    assert not tags_in(after) & held_out
    assert tags_in(after.holdout.dataset) == held_out or not MUST_RESUME.issuperset(edits)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    "edit",
    [
        lambda rows: [*rows[:-2], record("new-0"), *rows[-2:]],
        lambda rows: [*rows[:-2], *map(record, tags("new", 900)), *rows[-2:]],
        lambda rows: [*rows[:-30], *rows[-20:], *map(record, tags("new", 50))],
    ],
    ids=["one inserted", "many inserted", "deleted and appended"],
)
def test_a_shift_of_the_last_rows_shows_in_a_dataset_too_large_to_search(tmp_path, monkeypatch, suffix, edit):
    monkeypatch.setattr(record_sample, "_SAMPLED_ROWS", 32)
    monkeypatch.setattr(record_sample, "_SEARCHED_ROWS", 200)
    records = list(map(record, tags("a", 2000)))
    state = state_of(split(path := save(tmp_path / f"a.{suffix}", records)))
    with pytest.raises(StreamError, match=r"the record that was at .* row 19\d\d.* is now at"):
        resume(split(save(path, edit(records))), state)


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_copy_of_a_held_out_record_in_a_repaired_row_never_trains(tmp_path, suffix):
    records = list(map(record, tags("a", 700)))
    before = split(path := save(tmp_path / f"a.{suffix}", records))
    state, (component,) = state_of(before), before.components
    repaired, held_out = component.subset[0], component.subset.held_out[0]
    records[repaired] = records[held_out]
    save(path, records)
    for _ in range(2):  # the second resume finds the file as its checkpoint knew it
        after = resume(split(path), state)
        with pytest.raises(BadRow, match=f"is a copy of .* row {held_out}"):
            after.components[0].row(repaired)
        assert len(tags_in(after.holdout.dataset)) == 140
        state = state_of(after)


@pytest.mark.parametrize(
    ("edit", "options", "leaks"),
    [
        (lambda rows: rows, {}, False),
        (lambda rows: rows, {"share": 10}, False),
        (lambda rows: [record("new-0"), *rows[1:]], {}, False),
        (lambda rows: [*map(record, tags("b", 697)), *rows[:3]], {"seed": 2}, False),
        (lambda rows: rows, {"share": 4}, True),
        (lambda rows: rows, {"seed": 2}, True),
        (lambda rows: rows[::-1], {}, True),
        (lambda rows: rows[:100], {}, True),
        (lambda rows: [*rows, *map(record, tags("b", 700))], {}, True),
    ],
)
def test_a_new_run_knows_whether_its_held_out_rows_have_trained(tmp_path, edit, options, leaks):
    records = list(map(record, tags("a", 700)))
    state = state_of(split(save(tmp_path / "a.jsonl", records)))
    assert bool(find_trained_validation(split(save(tmp_path / "b.jsonl", edit(records)), **options), state)) == leaks


def save_classes(path, images):
    """Only the embedded image tells the rows of a class apart."""
    rows = [dialogue("<image>Is it sound?", "Yes." if image[0] < 128 else "No.") for image in images]
    if path.suffix == ".parquet":
        cells = [row | {"images": [{"bytes": image, "path": None}]} for row, image in zip(rows, images, strict=True)]
        pq.write_table(pa.Table.from_pylist(cells), path, row_group_size=64)
    else:
        members = {}
        for key, (row, image) in enumerate(zip(rows, images, strict=True)):
            members |= {f"{key}.json": json.dumps(row).encode(), f"{key}.png": image}
        write_tar(path, members)
    return path


@pytest.mark.parametrize("suffix", ["parquet", "tar"])
@pytest.mark.parametrize("rows", [100, 3000])
def test_rows_that_differ_only_in_their_embedded_media_cannot_move_and_can_be_repaired(tmp_path, suffix, rows):
    rng, path = random.Random(0), tmp_path / f"a.{suffix}"
    images, new = sorted(rng.randbytes(64) for _ in range(rows)), b"\xff" * 64
    state = state_of(split(save_classes(path, images)))
    for moved in [*images[1:], new], [*images[:-3], new, *images[-3:]], images[:40][::-1] + images[40:][::-1]:
        with pytest.raises(StreamError, match=r"is now at|may have moved"):
            resume(split(save_classes(path, moved)), state)
    repaired = [image[:1] + rng.randbytes(9) if number % 20 == 0 else image for number, image in enumerate(images)]
    assert len(resume(split(save_classes(path, [*repaired, new])), state)) == rows * 4 // 5 + 1


def test_an_export_that_renumbers_ids_and_paths_does_not_hide_an_insertion(tmp_path):
    def export(names):
        rows = [record(name) | {"id": number, "file": f"{number}.jpg"} for number, name in enumerate(names)]
        return save(tmp_path / "a.jsonl", rows)

    names = tags("a", 2000)
    state = state_of(split(export(names)))
    with pytest.raises(StreamError, match="is now at") as refusal:
        resume(split(export([*names[:1880], "new-0", *names[1880:]])), state)
    assert "trust_row_order" not in str(refusal.value)


def test_a_repair_of_every_twentieth_row_or_of_all_held_out_rows_resumes(tmp_path):
    records = list(map(record, tags("a", 10240)))
    state = state_of(split(path := save(tmp_path / "a.jsonl", records), seed=None, share=20))
    for repaired in range(0, 10240, 20), range(9728, 10240):
        save(path, [row | {"fixed": True} if number in repaired else row for number, row in enumerate(records)])
        assert len(resume(split(path, seed=None, share=20), state)) == 9728


def test_one_of_several_equal_records_can_be_repaired(tmp_path):
    records = [record(f"a-{number % 20}") for number in range(40)]
    state = state_of(split(path := save(tmp_path / "a.jsonl", records)))
    (component,) = resume(split(save(path, [record("b-0"), *records[1:]])), state).components
    assert component.row(0).texts()[-1].startswith("b-0")


def test_the_same_records_in_another_format_resume(tmp_path):
    records = [record(tag) | ({"note": "x"} if tag == "a-0" else {}) for tag in tags("a", 40)]
    before = split(save(tmp_path / "a.jsonl", records))
    for suffix in FORMATS[1:]:
        assert tags_in(resume(split(save(tmp_path / f"a.{suffix}", records)), state_of(before))) == tags_in(before)


def test_a_user_can_vouch_for_the_order_of_rewritten_records(tmp_path):
    records = list(map(record, tags("a", 40)))
    before = split(path := save(tmp_path / "a.jsonl", records))
    state, trained = state_of(before), tags_in(before)
    save(path, [row | {"folder": "new"} for row in records])
    with pytest.raises(StreamError, match=r"40 of 40 sampled records .* set the option trust_row_order"):
        resume(split(path), state)
    assert tags_in(resume(split(path, per_dataset={str(path): {"trust_row_order": True}}), state)) == trained


def test_another_seed_keeps_the_split_and_another_share_is_refused(tmp_path):
    before = split(path := rows_file(tmp_path, 40))
    after = resume(split(path, seed=2), state_of(before), ignores_data_skip=True)
    assert tags_in(after) == tags_in(before) == tags_in(resume(split(path, seed=2), state_of(after)))
    for other in split(path, share=4), dataset_of(path):
        with pytest.raises(StreamError, match="the validation split has changed"):
            resume(other, state_of(before), ignores_data_skip=True)


def test_a_state_without_hashes_resumes_on_changed_data_only_if_the_user_vouches(tmp_path):
    state = state_of(split(rows_file(tmp_path, 40)))
    del state["record_hashes"]
    state["format"] = 2
    with pytest.raises(StreamError, match=r"kept no hashes .* trust_row_order"):
        resume(split(path := rows_file(tmp_path, 41)), state)
    assert len(resume(split(path, trust_row_order=True), state)) == 33


@pytest.mark.parametrize("suffix", FORMATS)
def test_ranks_whose_copies_have_another_order_stop_before_the_first_batch(tmp_path, suffix):
    records = list(map(record, tags("a", 20)))
    copies = [save(tmp_path / f"{name}.{suffix}", rows) for name, rows in [("a", records), ("b", records[::-1])]]

    def train(rank):
        return next(iter(DataLoader(dataset_of(copies[rank], in_process=True), rank=rank, world_size=2)))

    assert all(f"Ranks 0 and 1 have different records in {copies[0]}" in each for each in on_ranks(train, tmp_path))


def test_ranks_with_the_same_records_in_other_files_train(tmp_path):
    copies = [save(tmp_path / name, list(map(record, tags("a", 20)))) for name in ("a.jsonl", "b.parquet")]

    def train(rank):
        return list(DataLoader(dataset_of(copies[rank], in_process=True), rank=rank, world_size=2))

    assert len(set(flat(flat(on_ranks(train, tmp_path))))) == 20


def test_hashing_reads_no_embedded_media(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    rng = random.Random(0)
    rows = [dialogue("?", tag) | {"blobs": [{"bytes": rng.randbytes(50_000), "path": tag}]} for tag in tags("a", 200)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=50)
    with serving(tmp_path) as server:
        (component,) = dataset_of(f"{server.url}/a.parquet").components
        before = server.bytes_sent
        assert len({whole for _, whole, _ in record_sample.RecordSample.of(component).spread}) == 200
        assert server.bytes_sent - before < 1_500_000  # of 10 MB, and mostly the footer
