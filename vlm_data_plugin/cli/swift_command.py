"""Parses an ms-swift command as users write it.

This module does not import ms-swift, because the command may set environment variables that ms-swift must see.
"""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.flags import names_in, scan_flags

CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
COMMANDS = ("sft", "pt", "rlhf")

_VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


def expand_command(words: Sequence[str]) -> list[str]:
    """Returns the ms-swift subcommand followed by all its flags, including the flags from a config file.

    For Megatron-SWIFT, the subcommand is one word such as "megatron sft".

    The command's variables, and those under `ENV` in the config file, are set in the environment. As in ms-swift, a
    variable under `ENV` does not replace a variable that is already set.

    Args:
        words: A command of the form `[NAME=value ...] [swift sft] [config.yaml] [--flag value ...]`.

    Raises:
        StreamError: If the command is not `sft`, `pt` or `rlhf` of `swift` or `megatron`, or its config cannot be read.
    """
    leading = scan_flags(words)[0].words
    command, program, from_config = None, None, []
    for word in leading:
        variable = _VARIABLE.fullmatch(word)
        if variable:
            os.environ[variable[1]] = variable[2]
        elif word in COMMANDS:
            command = word
        elif word.endswith(CONFIG_SUFFIXES):
            from_config += _flags_of(read_config_file(word))
        elif Path(word).name in ("swift", "megatron"):
            program = Path(word).name
        else:
            raise StreamError(
                f"{word} is not part of a supported command. Give `swift` or `megatron`, with `sft`, `pt` or `rlhf`."
            )
    flags = [*from_config, *words[len(leading) :]]
    names = names_in(flags)
    command = command or ("rlhf" if "rlhf_type" in names else "sft")
    is_megatron = program == "megatron" if program else bool(names & {"micro_batch_size", "global_batch_size"})
    return [f"megatron {command}" if is_megatron else command, *flags]


def read_config_file(path: str) -> dict[str, Any]:
    """Returns the settings in a YAML or JSON config file of either host.

    Raises:
        StreamError: If the file cannot be read, or does not hold a mapping.
    """
    try:
        content = Path(path).read_bytes()
        config = json.loads(content) if path.endswith(".json") else yaml.safe_load(content)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise StreamError(f"{path} cannot be read. {error}") from None
    if not isinstance(config, dict):
        raise StreamError(f"{path} holds no settings. Give the file that you train with.")
    return config


def _flags_of(config: dict[str, Any]) -> list[str]:
    """Returns the settings of a config file as flags, and moves the variables under `ENV` into the environment."""
    for name, value in (config.pop("ENV", None) or {}).items():
        os.environ.setdefault(name, str(value))
    flags = []
    for name, value in config.items():
        values = value if isinstance(value, list) else [json.dumps(value) if isinstance(value, dict) else value]
        flags += [f"--{name}", *map(str, values)]
    return flags
