"""Moves batches to the trainer's device. On CUDA the copy runs beside the step that is still being computed."""

from typing import Any

import torch
from accelerate.utils import recursively_apply, send_to_device

from vlm_data_plugin.pipeline.batches import Delivery


class Transfer:
    def __init__(self, device: Any, pin_memory: bool) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if pin_memory and device.type == "cuda" else None

    def stage(self, delivery: Any) -> Any:
        """Runs in the pool's thread as soon as a batch arrives."""
        if self._stream is None or not isinstance(delivery, Delivery):
            return delivery
        with torch.cuda.device(self._device):
            return delivery._replace(batch=recursively_apply(torch.Tensor.pin_memory, delivery.batch))

    def send(self, batch: Any) -> Any:
        if self._stream is None:
            return send_to_device(batch, self._device)
        with torch.cuda.stream(self._stream):
            batch = send_to_device(batch, self._device, non_blocking=True)
        computing = torch.cuda.current_stream(self._device)
        computing.wait_stream(self._stream)

        def hand_over(tensor: Any) -> Any:
            tensor.record_stream(computing)  # or its memory could be reused while the step still reads it
            return tensor

        return recursively_apply(hand_over, batch)
