"""Megatron-SWIFT on one rank. On a GPU it runs the real model and optimizer, and on the CPU their stand-ins."""

import os
from importlib.util import find_spec

import pytest

from tests.support.data import chat, photo, tags, write
from tests.support.jobs import HOST, IS_SWIFT_3
from tests.support.megatron import MegatronJob

pytestmark = pytest.mark.skipif(HOST != "swift" or IS_SWIFT_3, reason="only ms-swift 4 has this trainer")


def test_steps_give_stocks_tensors_and_losses_and_a_packed_epoch_has_every_row(device, models, tmp_path):
    on_gpu = device.type == "cuda"
    if on_gpu and not find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine in .envs/swift, built for this machine's CUDA")
    data = write(tmp_path / "a.jsonl", [chat(tag, images=[photo(tmp_path / f"{tag}.jpg")]) for tag in tags("a", 16)])
    env = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] * on_gpu}

    def train(name, plugin=True, **settings):
        fields = {"plugin": plugin, "on_gpu": on_gpu, "shuffle": False, "length": 256, "env": env}
        settings |= {"attention_backend": "auto", "gradient_accumulation_fusion": False}
        return MegatronJob(models, tmp_path / name, [data], settings=settings, **fields).run().ok()

    ours, stock, packed = train("ours"), train("stock", plugin=False), train("packed", packing=True)
    assert ours.tensors() == stock.tensors()
    assert ours.logged("loss") == pytest.approx(stock.logged("loss"), rel=0.01)
    assert sorted(packed.tags()) == sorted(tags("a", 16))
    assert packed.logged("loss_a") == pytest.approx(packed.logged("loss"), rel=0.01)
