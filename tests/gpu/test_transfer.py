"""Batches are pinned, and end up where the stock loader would put them."""

import pytest
import torch
from accelerate.utils import send_to_device
from transformers import BatchEncoding

from vlm_data_plugin.hosts.trainer.context import Transfer
from vlm_data_plugin.types import LoadedBatch


def minicpm_batch():
    """As LLaMA-Factory collates it. `BatchEncoding.to` moves no tensor that is in a list."""
    ids = torch.arange(12).view(2, 6)
    data = BatchEncoding({"input_ids": ids, "pixel_values": [[torch.ones(3, 14, 28)]], "image_bound": [ids[:, :2]]})
    return {"data": data, "input_ids": ids, "labels": ids + 1}


@pytest.mark.parametrize("pin_memory", [True, False])
def test_a_batch_is_pinned_for_a_gpu_and_reaches_it(device, pin_memory):
    transfer, pixels = Transfer(device, pin_memory), torch.arange(10**6)
    staged = transfer.stage(LoadedBatch({"pixels": pixels, "rates": [2.0]}, [])).batch
    assert staged["pixels"].is_pinned() == (pin_memory and device.type == "cuda")
    sent = transfer.send(staged)
    assert sent["pixels"].device == device
    assert sent["pixels"].cpu().equal(pixels)
    assert sent["rates"] == [2.0]


def test_a_tensor_that_stock_leaves_on_the_cpu_stays_there(device):
    transfer = Transfer(device, pin_memory=True)
    sent = transfer.send(transfer.stage(LoadedBatch(minicpm_batch(), [])).batch)
    assert sent["labels"].device == sent["data"]["input_ids"].device == device
    assert sent["data"]["pixel_values"][0][0].device.type == "cpu"
    torch.testing.assert_close(sent, send_to_device(minicpm_batch(), device), rtol=0, atol=0)  # devices too


def test_batches_stay_whole_while_the_device_is_behind(device):
    """Copies do not block, so a pinned buffer that was reused too early would give a batch another's numbers."""
    transfer, busy = Transfer(device, pin_memory=True), torch.eye(4096 if device.type == "cuda" else 8, device=device)
    sent = []
    for number in range(16):
        busy = busy @ busy
        sent.append(transfer.send(transfer.stage(LoadedBatch({"pixels": torch.full((2**18,), number)}, [])).batch))
    assert [batch["pixels"].unique().tolist() for batch in sent] == [[number] for number in range(16)]
