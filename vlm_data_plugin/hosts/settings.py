"""Accounts for a host's settings, so that each is honoured, refused by name, or known to have no bearing on data."""

import json
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any, NoReturn

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.log import announce

_NOT_ROW_BY_ROW = {
    "pt": "pre-training joins rows end to end, which needs a pass over all of them",
    "kto": "KTO pairs each row with its neighbour's answer, which goes wrong when rows are loaded one by one",
    "ppo": "PPO builds its own loader around generation",
    "grpo": "GRPO builds its own loader around generation",
}
NEEDS_ALL_LENGTHS = "it needs the length of every row before step 1"
MEGATRON = "Megatron has its own data loader"
ALREADY_TOKENIZED = "it reads or writes a fully tokenized dataset, which is the pass that this loader does away with"

# They need GPUs, a launcher or a service, and have no bearing on the data.
HARDWARE_SETTINGS = {
    "bf16", "bf16_full_eval", "ddp_backend", "deepspeed", "device_map", "fp16", "fp16_full_eval", "fp8", "fsdp",
    "fsdp_config", "pure_bf16", "push_to_hub", "resume_from_checkpoint", "tf32", "use_ray", "use_swanlab",
}  # fmt: skip


def tensor_parallel_size(deepspeed: Any) -> int:
    """From DeepSpeed's config, or the path of it."""
    if isinstance(deepspeed, str):
        deepspeed = json.loads(Path(deepspeed).read_text()) if os.path.isfile(deepspeed) else None
    return max(int((deepspeed or {}).get("tensor_parallel", {}).get("autotp_size", 1)), 1)


@dataclass(frozen=True)
class Settings:
    """Every field of one of a host's classes of arguments, by what becomes of it. Names are parted by spaces."""

    honoured: str  # by us, or by the host's own code, which we call
    refused: str = ""  # at least for some values
    no_effect_on_data: str = ""

    def __contains__(self, name: str) -> bool:
        return name in f"{self.honoured} {self.refused} {self.no_effect_on_data}".split()

    def unknown_in(self, arguments: Any, declared_by: Any = None) -> list[str]:
        """The fields that a newer host has added, and the user has set."""
        return [
            field.name
            for field in fields(declared_by or arguments)
            if field.name not in self
            and getattr(arguments, field.name, None)
            != (field.default if field.default_factory is MISSING else field.default_factory())
        ]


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
    return _NOT_ROW_BY_ROW.get(
        stage, "only supervised fine-tuning, preference pairs and reward modelling are supported"
    )


def refuse_download(name: str) -> None:
    raise StreamError(
        f"{name} is on a hub and streaming is on, but vlm-stream needs random access and would download all of it. "
        "Turn streaming off to allow the download, or run without vlm-stream to keep streaming."
    )


def mention_workarounds(names: Sequence[str]) -> None:
    if names:
        announce(f"No longer needed, and safe to remove: {', '.join(names)}.")


def take(arguments: Any, wanted: Callable[[str], bool]) -> tuple[dict[str, Any], Any]:
    """The wanted settings, and the other arguments in their own form: a yaml's keys or command-line flags."""
    if isinstance(arguments, dict):
        taken = {key: value for key, value in arguments.items() if wanted(key)}
        return taken, {key: value for key, value in arguments.items() if key not in taken}
    taken, rest, awaiting = {}, [], None
    for word in arguments:
        flag, equals, value = word.partition("=")
        key = flag.removeprefix("--").replace("-", "_")
        if word.startswith("--") and wanted(key):
            taken[key], awaiting = (value, None) if equals else (True, key)
        elif awaiting and not word.startswith("--"):
            taken[awaiting], awaiting = word, None
        else:
            rest.append(word)
            awaiting = None
    return taken, rest


def is_on(value: Any) -> bool:
    return str(value).lower() in ("true", "yes", "t", "y", "1")
