"""Accounts for a host's settings, so that each is honoured, refused by name, or known to have no bearing on data."""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import MISSING, Field, dataclass, fields
from pathlib import Path
from typing import Any, NoReturn

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.log import announce

_NOT_ROW_BY_ROW = {
    "pt": "its pre-training joins rows end to end, which needs a pass over all of them",
    "kto": "KTO pairs each row with its neighbour's answer, which goes wrong when rows are loaded one by one",
    "ppo": "PPO builds its own loader around generation",
    "grpo": "GRPO builds its own loader around generation",
}
MEGATRON = "Megatron has its own data loader"
ALREADY_TOKENIZED = "it reads or writes a fully tokenized dataset, which is the pass that this loader does away with"

# They need GPUs, a launcher or a service, and have no bearing on the data.
HARDWARE_SETTINGS = {
    "bf16", "bf16_full_eval", "ddp_backend", "deepspeed", "device_map", "fp16", "fp16_full_eval", "fp8", "fsdp",
    "fsdp_config", "pure_bf16", "push_to_hub", "resume_from_checkpoint", "tf32", "use_ray", "use_swanlab",
}  # fmt: skip


def tensor_parallel_size(deepspeed: dict[str, Any] | str | None) -> int:
    """From DeepSpeed's config, or the path of it."""
    if isinstance(deepspeed, str):
        config = json.loads(Path(deepspeed).read_text()) if os.path.isfile(deepspeed) else None
    else:
        config = deepspeed
    tensor_parallel = (config or {}).get("tensor_parallel", {})
    return max(int(tensor_parallel.get("autotp_size", 1)), 1)


@dataclass(frozen=True)
class Settings:
    """Every field of one of a host's classes of arguments, by what becomes of it. Spaces separate the names."""

    honoured: str  # by us, or by the host's own code, which we call
    refused: str = ""  # at least for some values
    no_effect_on_data: str = ""

    def __contains__(self, name: str) -> bool:
        return name in f"{self.honoured} {self.refused} {self.no_effect_on_data}".split()

    def unknown_in(self, arguments: Any, declared_by: Any = None) -> list[str]:
        """The fields that a newer host has added, and the user has set.

        `arguments` is any dataclass. With `declared_by`, only the fields of that base class are looked at.
        """
        return [
            field.name
            for field in fields(declared_by or arguments)
            if field.name not in self and getattr(arguments, field.name, None) != _default_of(field)
        ]


def _default_of(field: Field[Any]) -> object:
    return field.default if field.default_factory is MISSING else field.default_factory()


def warn_of_unknown(names: list[str]) -> None:
    if names:
        announce(
            f"This version of vlm-stream does not know {', '.join(names)}, and may load as if it were not set. "
            "`vlm-stream compare` shows whether that changes your rows.",
            logging.WARNING,
        )


def refuse(setting: str, reason: str, how_to_leave: str) -> NoReturn:
    raise StreamError(f"vlm-stream cannot run with {setting}: {reason}. Change that, or {how_to_leave}.")


def why_not_stage(stage: str) -> str:
    """The reason to give `refuse` for a kind of training."""
    return _NOT_ROW_BY_ROW.get(
        stage, "only supervised fine-tuning, preference pairs and reward modelling are supported"
    )


def refuse_download(name: str) -> NoReturn:
    raise StreamError(
        f"{name} is on a hub and streaming is on, but vlm-stream needs random access and would download all of it. "
        "Turn streaming off to allow the download, or run without vlm-stream to keep streaming."
    )


def mention_workarounds(names: Sequence[str]) -> None:
    """For settings that users add to get around the host's own preprocessing."""
    if names:
        announce(f"No longer needed, and safe to remove: {', '.join(names)}.")
