"""Moves batches to the trainer's device, on the current stream, as the Trainer's own loader does."""

import torch
from accelerate.utils import recursively_apply, send_to_device

from vlm_data_plugin.types import Batch, LoadedBatch
from vlm_data_plugin.workers.task import Result


class Transfer:
    """`stage` pins a batch, and `send` moves it. Only a batch for CUDA is pinned."""

    def __init__(self, device: torch.device, pin_memory: bool) -> None:
        self._device = device
        self._pins = pin_memory and device.type == "cuda"

    def stage(self, result: Result) -> Result:
        """Runs in the pool's thread as soon as a batch arrives."""
        if not self._pins or not isinstance(result, LoadedBatch):
            return result
        with torch.cuda.device(self._device):  # or this thread would open a context on the first GPU
            return result._replace(batch=recursively_apply(torch.Tensor.pin_memory, result.batch))

    def send(self, batch: Batch) -> Batch:
        # From memory that is not pinned, the copy has to end before a worker may reuse the buffer.
        return send_to_device(batch, self._device, non_blocking=self._pins)
