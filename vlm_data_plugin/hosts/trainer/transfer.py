"""Moves batches to the trainer's device. On CUDA the copy runs beside the step that is still being computed."""

import torch
from accelerate.utils import recursively_apply, send_to_device

from vlm_data_plugin.rows.batch_builder import BatchResult
from vlm_data_plugin.types import Batch
from vlm_data_plugin.workers.task import Result


class Transfer:
    """`stage` pins a batch, and `send` moves it. Without CUDA or pinning, only `send` does anything."""

    def __init__(self, device: torch.device, pin_memory: bool) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if pin_memory and device.type == "cuda" else None

    def stage(self, result: Result) -> Result:
        """Runs in the pool's thread as soon as a batch arrives."""
        if self._stream is None or not isinstance(result, BatchResult):
            return result
        with torch.cuda.device(self._device):
            return result._replace(batch=recursively_apply(torch.Tensor.pin_memory, result.batch))

    def send(self, batch: Batch) -> Batch:
        if self._stream is None:
            return send_to_device(batch, self._device)
        with torch.cuda.stream(self._stream):
            batch = send_to_device(batch, self._device, non_blocking=True)
        computing = torch.cuda.current_stream(self._device)
        computing.wait_stream(self._stream)

        def hand_over(tensor: torch.Tensor) -> torch.Tensor:
            tensor.record_stream(computing)  # or its memory could be reused while the step still reads it
            return tensor

        return recursively_apply(hand_over, batch)
