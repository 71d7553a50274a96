"""Real bf16 steps in the installed host, with pinning on and workers forked once the model is on its device."""

import os

import pytest

from tests.support.data import chat, photo, tags, write
from tests.support.jobs import HOST, PROBE, Job, read_lines

ROWS, BATCH, KILLED_AT = 32, 2, 2
BF16 = {
    "llamafactory": {"bf16": True, "flash_attn": "sdpa"},
    "swift": {"bf16": True, "torch_dtype": "bfloat16", "attn_impl": "sdpa"},
}


@pytest.fixture(scope="module")
def run(device, models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    rows = [chat(tag, images=[photo(folder / f"{tag}.jpg")]) for tag in tags("a", ROWS)]
    data = write(folder / "a.jsonl", rows)
    settings = BF16[HOST] | {"use_cpu": device.type == "cpu", "dataloader_pin_memory": True}
    # With more than one GPU in sight, the hosts would start more ranks or split the model.
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] if device.type == "cuda" else ""
    env = {"CUDA_VISIBLE_DEVICES": first_gpu, "DS_ACCELERATOR": device.type, "PROBE_DEVICE": "1"}

    def train(plugin=True, **more_env):
        fields = {"plugin": plugin, "batch": BATCH, "shuffle": False, "step_seconds": None, "settings": settings}
        # Not a warm run: that is a fork of a process that has imported the host, and may be unable to start CUDA.
        return Job(models, tmp_path_factory.mktemp("run"), [data], env=env | more_env, **fields).run().ok()

    return train


@pytest.fixture(scope="module")
def stock(run):
    return run(plugin=False)


@pytest.fixture(scope="module")
def ours(run):
    return run()


def steps(result):
    return read_lines(result.out / "device.jsonl")


def losses(result):
    return [step["loss"] for step in steps(result)]


def test_workers_forked_after_the_device_has_started_give_stocks_batches(device, ours, stock):
    last = steps(ours)[-1]
    assert steps(ours)[0]["workers"]
    assert last["cuda_at_forks"][-1] == (device.type == "cuda")
    assert ours.tags() == tags("a", ROWS)
    assert ours.tensors() == stock.tensors()


def test_batches_are_pinned_and_reach_the_device(device, ours, stock):
    assert steps(ours)[-1]["pinned"] == [device.type == "cuda"] * (ROWS // BATCH)
    assert all(device.type in step["devices"] for step in steps(ours))
    assert [step["devices"] for step in steps(ours)] == [step["devices"] for step in steps(stock)]


def test_bf16_steps_give_stocks_losses(ours, stock):
    assert all(step["dtypes"] == ["torch.bfloat16"] for step in steps(ours))
    assert all(loss > 0 for loss in losses(ours))
    assert losses(ours) == pytest.approx(losses(stock), rel=0.01)  # a GPU's sums have no fixed order


def test_killed_workers_are_replaced_and_change_no_batch(run, stock):
    # Without the delay, the workers would have prefetched the whole run before they are killed.
    result = run(PROBE_KILL=str(KILLED_AT), VLM_STREAM_TRANSFORM=f"{PROBE.parent / 'transforms.py'}:slowly")
    workers = [set(step["workers"]) for step in steps(result)]
    killed, later = workers[KILLED_AT - 1], set().union(*workers[KILLED_AT:])
    assert killed
    assert later - killed
    assert not killed & workers[-1]
    assert result.tensors() == stock.tensors()
    assert losses(result) == pytest.approx(losses(stock), rel=0.01)
    assert result.ledger() == []
