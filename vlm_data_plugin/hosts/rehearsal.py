"""A run as its host would set it up, less the model and the hardware. The command-line tools work on one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vlm_data_plugin.pipeline.batches import Collate
from vlm_data_plugin.pipeline.dataset import LazyDataset

# They need GPUs, a launcher or a service, and have no bearing on the data.
HARDWARE_SETTINGS = {
    "bf16", "bf16_full_eval", "ddp_backend", "deepspeed", "device_map", "fp16", "fp16_full_eval", "fp8", "fsdp",
    "fsdp_config", "pure_bf16", "push_to_hub", "resume_from_checkpoint", "tf32", "use_ray", "use_swanlab",
}  # fmt: skip


@dataclass(frozen=True)
class Rehearsal:
    training: LazyDataset | None
    evaluation: Sequence[LazyDataset]
    collate: Collate
    tokenizer: Any
    batch_size: int
    accumulation: int
    drop_last: bool
    peers: int  # ranks that split one batch
