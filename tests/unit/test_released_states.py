"""The state of a DataLoader that a release stored opens in this version."""

import json
from collections import Counter
from pathlib import Path

import pytest

from tests.support.data import tags
from tests.support.letters import batches_until, dataset_of, flat, released_loader, rows_file
from vlm_data_plugin import DataLoader, StreamError

STATES = sorted((Path(__file__).parents[1] / "released").glob("*/dataloader/*.json"))


@pytest.mark.parametrize("path", STATES, ids=lambda path: f"{path.parts[-3]}-{path.stem}")
def test_a_released_state_goes_on_with_the_batches_of_its_release(tmp_path, path):
    stored = json.loads(path.read_text())
    state, pack_length = stored["state"], stored["state"]["order"]["pack_length"]
    with released_loader(tmp_path, pack_length) as loader:
        assert list(batches_until(loader, 2)) == stored["batches"]
    with released_loader(tmp_path, pack_length) as loader:
        loader.load_state_dict(state)
        assert list(batches_until(loader, 2)) == stored["batches"][state["step"] :]


@pytest.mark.parametrize("path", STATES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_the_mix_of_a_released_state_can_change(tmp_path, path):
    stored = json.loads(path.read_text())
    state, pack_length = stored["state"], stored["state"]["order"]["pack_length"]
    data = [rows_file(tmp_path, 25, name="b"), rows_file(tmp_path, 60, bad=[2, 7])]
    loader = DataLoader(dataset_of(data, pack_length, max_bad_fraction=1, in_process=True), 2, epochs=1)
    loader.load_state_dict(state)
    rows = flat([*stored["batches"][: state["step"]], *loader, *loader.remaining_batches()])
    counts = Counter(flat(rows) if pack_length else rows)
    assert set(counts) == {*tags("a", 60), *tags("b", 25)} - {"a-2", "a-7"}
    assert counts.total() == (83 if pack_length else 85)  # an unpacked run has two substitutes


def test_the_landmarks_of_a_released_state_tell_a_repair_from_a_move(tmp_path):
    states = [json.loads(path.read_text())["state"] for path in STATES]
    state = next(state for state in states if "landmarks" in state and not state["order"]["pack_length"])
    data = rows_file(tmp_path, 63, bad=[2])
    loader = DataLoader(dataset_of(data, in_process=True), 2)
    loader.load_state_dict(state)
    assert len(loader.dataset) == 63
    data.write_text("".join(reversed(data.read_text().splitlines(keepends=True))))
    with pytest.raises(StreamError, match="is now at"):
        DataLoader(dataset_of(data, in_process=True), 2).load_state_dict(state)
