"""The plugin's options. Yaml keys and environment names derive from the fields of `Config`."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, get_args, get_origin

import yaml

from vlm_data_plugin.errors import StreamError

YAML_PREFIX = "vlm_stream_"
ENVIRONMENT_PREFIX = "VLM_STREAM_"
PER_DATASET = ("overflow", "coordinates", "min_image_tokens", "min_image_scale")  # what one dataset can set

_SIZE = re.compile(r"(?P<number>\d+(\.\d+)?)\s*(?P<power>[KMGT])(?P<suffix>iB?|B)?", re.IGNORECASE)
_SHARE = re.compile(r"(\d+(\.\d+)?)\s*%")
_TABLE = 'datasets with their options, such as {"ocr": {"overflow": "skip"}}'


@dataclass(frozen=True, kw_only=True)
class Config:
    """What the hosts have no option for. docs/options.md describes each field."""

    overflow: Literal["fit", "skip", "error"] = "fit"
    min_image_tokens: int = 64
    min_image_scale: float = 0
    coordinates: Literal["auto", "pixels", "relative"] = "auto"
    max_bad_fraction: float = 0.05
    row_timeout: float = 300
    memory_limit: str = "auto"
    decode: Literal["exact", "fast"] = "exact"
    exif_rotation: Literal["host", "apply"] = "host"
    cache_dir: str | None = None
    cache_limit: str = "20GiB"
    per_dataset: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            choices = get_args(option.type)
            if choices and isinstance(choices[0], str) and value not in choices:
                raise StreamError(f"{option.name} cannot be {value!r}. {suggest(str(value), choices)}")
        self._require("min_image_tokens", self.min_image_tokens >= 1, "1 or more")
        self._require("min_image_scale", 0 <= self.min_image_scale <= 1, "from 0 to 1, such as 0.5")
        self._require("max_bad_fraction", 0 <= self.max_bad_fraction <= 1, "from 0 to 1, such as 0.05")
        self._require("row_timeout", self.row_timeout > 0, "a number of seconds above 0")
        parse_memory_limit(self.memory_limit, total=2**40)
        self._require("cache_limit", bool(_bytes_in(self.cache_limit)), "a size such as 20GiB")
        self._require("per_dataset", _is_table(self.per_dataset), _TABLE)
        for name, options in self.per_dataset.items():
            try:
                self.overridden(options)
            except StreamError as error:
                raise StreamError(f"In per_dataset, for {name}: {error}") from None

    def overridden(self, options: Mapping[str, Any]) -> "Config":
        """What holds for a dataset that has these options of its own."""
        for name in options:
            if name not in PER_DATASET:
                raise StreamError(f"{name} cannot be set for one dataset. {suggest(str(name), PER_DATASET)}")
        values = {name: _convert(name, str(value), _TYPES[name]) for name, value in options.items()}
        return replace(self, per_dataset={}, **values)

    @property
    def cache_bytes(self) -> int:
        return _bytes_in(self.cache_limit)

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise StreamError(f"{name} cannot be {getattr(self, name)!r}. It must be {expected}.")


_TYPES = {option.name: option.type for option in fields(Config)}


def read_config(keys: Mapping[str, Any] | None = None, **defaults: Any) -> Config:
    """Options from a yaml's `vlm_stream_*` keys and from `VLM_STREAM_*` variables. The environment wins.

    `defaults` are what a setting of the host implies, for options that neither of them gives.
    """
    values = {**defaults, "per_dataset": {}}
    for prefix, settings, spell in (YAML_PREFIX, keys or {}, str.lower), (ENVIRONMENT_PREFIX, os.environ, str.upper):
        names = {spell(prefix + name): name for name in _TYPES}
        for key, value in settings.items():
            if not key.startswith(prefix):
                continue
            if key not in names:
                raise StreamError(f"{key} is not an option. {suggest(key, names)}")
            if value in (None, ""):
                continue
            if names[key] == "per_dataset":
                for dataset, options in _read_table(key, value).items():
                    values["per_dataset"].setdefault(str(dataset), {}).update(options)
            else:
                values[names[key]] = _convert(key, str(value), _TYPES[names[key]])
    return Config(**values)


def _read_table(key: str, value: Any) -> Any:
    """As YAML, which takes JSON, and also the Python form in which ms-swift exports --model_kwargs."""
    try:
        table = yaml.safe_load(value) if isinstance(value, str) else value
    except yaml.YAMLError:
        table = None
    if not _is_table(table):
        raise StreamError(f"{key} cannot be {value!r}. It must be {_TABLE}.")
    return table


def _is_table(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(options, Mapping) for options in value.values())


def _convert(key: str, text: str, kind: object) -> Any:
    try:
        if kind in (int, float):
            number = float(text)
            return number if kind is float else int(text.strip().removesuffix(".0"))
        return text.strip().lower() if get_origin(kind) is Literal else text
    except ValueError:
        raise StreamError(f"{key} cannot be {text!r}. It must be a {'whole ' * (kind is int)}number.") from None


def parse_memory_limit(text: str, total: int) -> int | None:
    """The limit in bytes, or None for `auto`. A percentage is of `total`."""
    if text.strip().lower() == "auto":
        return None
    share = _SHARE.fullmatch(text.strip())
    if not (size := int(total * float(share[1]) / 100) if share and float(share[1]) <= 100 else _bytes_in(text)):
        raise StreamError(f"memory_limit cannot be {text!r}. Give auto, a size such as 200GiB, or a share such as 80%.")
    return size


def _bytes_in(text: str) -> int:
    """0 for what is not a size."""
    if not (match := _SIZE.fullmatch(text.strip())):
        return 0
    base = 1000 if (match["suffix"] or "").upper() == "B" else 1024
    return int(float(match["number"]) * base ** ("KMGT".index(match["power"].upper()) + 1))


def suggest(given: str, valid: Iterable[str]) -> str:
    choices = list(valid)
    nearest = difflib.get_close_matches(given, choices, n=1, cutoff=0)[0]
    return f"Did you mean {nearest}?" + (f" The choices are {', '.join(choices)}." if len(choices) > 1 else "")
