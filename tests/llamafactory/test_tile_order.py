"""InternVL's images and frames share one tensor, which stock fills with the images first."""

import json

import pytest
import torch

from tests.hosts.test_preferences import pair
from tests.support.data import chat, clip, flag_frames, photo, write
from tests.support.encoders import load, parts
from tests.support.warm import run_tool


@pytest.fixture
def media(tmp_path):
    return {"videos": [clip(tmp_path / "a.mp4", 1)], "images": [photo(tmp_path / "a.jpg", (64, 64))]}


@pytest.mark.parametrize("form", ["rows", "pairs", "packs"])
def test_each_image_and_frame_fills_its_own_tokens(models, tmp_path, media, form):
    single = parts(models, "internvl")
    frames = {"videos": [flag_frames(tmp_path, 2, (64, 64))]}
    alone = [{"videos": media["videos"]}, {"images": media["images"]}, frames]
    video, image, listed = (load(single, chat("a-0", **each), 4096)[1]["pixel_values"] for each in alone)

    settings = {"packing": True, "cutoff_len": 4096} if form == "packs" else {}
    host = parts(models, "internvl", pairs=form == "pairs", **settings)
    records = [chat("a-0", **each) for each in (media, frames, alone[1])]  # the longest first, as in a pack
    rows = [load(host, pair(record, "No.") if form == "pairs" else record, 4096)[0].features for record in records]
    batch = host.collate([host.encoder.pack(rows)] if form == "packs" else list(map(dict, rows)))
    host.encoder.verify(batch)
    assert batch["pixel_values"].equal(torch.cat([video, image, listed, image] * (2 if form == "pairs" else 1)))


def lose_the_first_tile():
    from vlm_data_plugin.hosts.llamafactory.tile_order import _TilesInOrder

    ours = _TilesInOrder.get_mm_inputs

    def get_mm_inputs(*args):
        tiles = ours(*args)["pixel_values"]
        return {"pixel_values": torch.cat([tiles[-1:], tiles[1:]])}

    _TilesInOrder.get_mm_inputs = get_mm_inputs


@pytest.mark.slow
@pytest.mark.parametrize("decode", ["exact", "fast"])
def test_compare_excuses_the_order_and_nothing_else(job, tmp_path, media, decode):
    rows = [chat("a-0", **media), chat("a-1", **dict(reversed(media.items())))]
    made = job(write(tmp_path / "a.jsonl", rows), family="internvl", options={"decode": decode})
    status, printed = run_tool(made, "compare", "--json")
    assert (status, json.loads(printed)["on_purpose"]["tile order"]["rows"]) == (0, 1)
    status, printed = run_tool(made, "compare", "--json", before=lose_the_first_tile)
    assert (status, len(json.loads(printed)["unexplained"])) == (1, 2)
