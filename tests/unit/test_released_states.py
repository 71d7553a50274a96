"""The state of a DataLoader that a release stored opens in this version."""

import json
from pathlib import Path

import pytest

from tests.support.letters import batches_until, released_loader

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
