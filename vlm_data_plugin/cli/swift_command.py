"""Reads an ms-swift command as users write it. It imports no host, since the command may set that one's environment."""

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
    """The subcommand and its flags, from `[NAME=value ...] [swift sft] [config.yaml] [--flag value ...]`.

    The variables, and those under a config's `ENV`, go into the environment. As in ms-swift, the latter replace none.
    """
    leading = scan_flags(words)[0].words
    command, from_config = None, []
    for word in leading:
        variable = _VARIABLE.fullmatch(word)
        if variable:
            os.environ[variable[1]] = variable[2]
        elif word in COMMANDS:
            command = word
        elif word.endswith(CONFIG_SUFFIXES):
            from_config += _flags_of(read_config_file(word))
        elif Path(word).name == "megatron":
            raise StreamError("vlm-stream cannot run with Megatron: it has its own data loader.")
        elif Path(word).name != "swift":
            raise StreamError(f"{word} is no part of `swift sft`, `swift pt` or `swift rlhf`. Give one of those.")
    flags = [*from_config, *words[len(leading) :]]
    return [command or ("rlhf" if "rlhf_type" in names_in(flags) else "sft"), *flags]


def read_config_file(path: str) -> dict[str, Any]:
    """Of either host."""
    try:
        content = Path(path).read_bytes()
        config = json.loads(content) if path.endswith(".json") else yaml.safe_load(content)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise StreamError(f"{path} cannot be read. {error}") from None
    if not isinstance(config, dict):
        raise StreamError(f"{path} holds no settings. Give the file that you train with.")
    return config


def _flags_of(config: dict[str, Any]) -> list[str]:
    for name, value in (config.pop("ENV", None) or {}).items():
        os.environ.setdefault(name, str(value))
    flags = []
    for name, value in config.items():
        values = value if isinstance(value, list) else [json.dumps(value) if isinstance(value, dict) else value]
        flags += [f"--{name}", *map(str, values)]
    return flags
