"""Classifies each of a host's settings as obeyed, refused by name, or known to have no effect on the data."""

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
    "pt": "the host's pre-training joins rows end to end, which needs a pass over all rows before training",
    "ppo": "PPO builds its own loader around generation",
}
ALREADY_TOKENIZED = "it reads or writes a fully tokenized dataset, but vlm-stream tokenizes rows only as they load"

# These settings need GPUs, a launcher or a service and do not affect the data, so the command-line tools drop them.
HARDWARE_SETTINGS = {
    "bf16", "bf16_full_eval", "ddp_backend", "deepspeed", "device_map", "fp16", "fp16_full_eval", "fp8", "fsdp",
    "fsdp_config", "pure_bf16", "push_to_hub", "resume_from_checkpoint", "tf32", "use_ray", "use_swanlab",
}  # fmt: skip


def tensor_parallel_size(deepspeed: dict[str, Any] | str | None) -> int:
    """Returns the tensor-parallel size in a DeepSpeed config, given as a dictionary or a path. The default is 1."""
    if isinstance(deepspeed, str):
        config = json.loads(Path(deepspeed).read_text()) if os.path.isfile(deepspeed) else None
    else:
        config = deepspeed
    tensor_parallel = (config or {}).get("tensor_parallel", {})
    return max(int(tensor_parallel.get("autotp_size", 1)), 1)


@dataclass(frozen=True)
class Settings:
    """Classifies the fields of one of a host's argument classes. Each attribute lists names, separated by spaces.

    Attributes:
        honoured: Fields that are obeyed, either by the plugin or by host code that the plugin calls.
        refused: Fields that stop the run with an error, at least for some values.
        no_effect_on_data: Fields that do not change the data.
    """

    honoured: str
    refused: str = ""
    no_effect_on_data: str = ""

    def __contains__(self, name: str) -> bool:
        return name in f"{self.honoured} {self.refused} {self.no_effect_on_data}".split()

    def unknown_in(self, arguments: Any, declared_by: Any = None) -> list[str]:
        """Returns the unlisted fields that the user has set to a non-default value. A newer host may add such fields.

        Args:
            arguments: An instance of any dataclass.
            declared_by: A base class of `arguments`. If given, only the fields of that class are checked.
        """
        return [
            field.name
            for field in fields(declared_by or arguments)
            if field.name not in self and getattr(arguments, field.name, None) != _default_of(field)
        ]


def _default_of(field: Field[Any]) -> object:
    return field.default if field.default_factory is MISSING else field.default_factory()


def warn_of_unknown(names: list[str]) -> None:
    """Warns that the plugin does not know these settings. Does nothing if the list is empty."""
    if names:
        announce(
            f"This version of vlm-stream does not know {', '.join(names)}, and may load as if it were not set. "
            "`vlm-stream compare` shows whether that changes your rows.",
            logging.WARNING,
        )


def refuse(setting: str, reason: str, how_to_leave: str) -> NoReturn:
    """Raises a StreamError that says why the plugin cannot run with a setting.

    Args:
        setting: The setting as the user would write it. It follows "cannot run with".
        reason: The explanation, without a final period.
        how_to_leave: How to train without the plugin. It follows "Change that, or".
    """
    raise StreamError(f"vlm-stream cannot run with {setting}: {reason}. Change that, or {how_to_leave}.")


def why_not_stage(stage: str) -> str:
    """Returns the reason to pass to `refuse` for an unsupported training stage, such as "ppo"."""
    return _NOT_ROW_BY_ROW.get(stage, "vlm-stream does not know that trainer")


def refuse_download(name: str) -> NoReturn:
    """Raises a StreamError for a hub dataset that the user wants to stream, but that the plugin would download."""
    raise StreamError(
        f"{name} is on a hub and streaming is on, but vlm-stream needs random access and would download all of it. "
        "Turn streaming off to allow the download, or run without vlm-stream to keep streaming."
    )


def mention_workarounds(names: Sequence[str]) -> None:
    """Logs that these settings are no longer needed. Users add such settings to avoid the host's preprocessing."""
    if names:
        announce(f"No longer needed, and safe to remove: {', '.join(names)}.")
