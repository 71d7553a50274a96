"""The plugin's options. Yaml keys and environment names derive from the fields of `Config`."""

import difflib
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any, Literal, NamedTuple, TypeGuard, get_args, get_origin

import yaml

from vlm_data_plugin.errors import StreamError

YAML_PREFIX = "vlm_stream_"
ENVIRONMENT_PREFIX = "VLM_STREAM_"

_SIZE = re.compile(r"(?P<number>\d+(\.\d+)?)\s*(?P<power>[KMGT])(?P<suffix>iB?|B)?", re.IGNORECASE)
_SHARE = re.compile(r"(\d+(\.\d+)?)\s*%")
_TRUTH_OF = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)
_TABLE_WANTED = 'datasets with their options, such as {"ocr": {"overflow": "skip"}}'

OptionsByDataset = Mapping[str, Mapping[str, Any]]
TransformFunction = Callable[[dict[str, Any], Any], Any]  # takes a sample and a numpy Generator, and returns the sample


class MediaLimits(NamedTuple):
    """What one dataset sets in place of the host's own limits. None leaves the host's."""

    image_max_pixels: int | None = None
    video_max_pixels: int | None = None
    video_fps: float | None = None
    video_max_frames: int | None = None

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> "MediaLimits":
        """Raises StreamError for a bad value."""
        limits = {}
        for name in cls._fields:
            if options.get(name) is not None:
                limits[name] = _convert(name, str(options[name]), float if name == "video_fps" else int)
                if not 0 < limits[name] < math.inf:
                    raise StreamError(f"{name} cannot be {options[name]!r}. It must be above 0.")
        return cls(**limits)

    def given(self) -> dict[str, float]:
        return {name: value for name, value in self._asdict().items() if value}


# What one dataset can set.
PER_DATASET = (
    *("overflow", "coordinates", "min_image_tokens", "min_image_scale", "max_bad_fraction", "transform"),
    *("trust_row_order", "text_only", "ignore_columns", "image_bits", "cut_audio"),
    *MediaLimits._fields,
)


@dataclass(frozen=True, kw_only=True)
class Config:
    """What the hosts have no option for. docs/options.md describes each field.

    Making one with a bad value raises StreamError, which says what would be valid.
    """

    overflow: Literal["fit", "left", "skip", "error"] = "fit"
    min_image_tokens: int = 64
    min_image_scale: float | Literal["auto"] = "auto"
    coordinates: Literal["auto", "pixels", "relative"] = "auto"
    transform: str | TransformFunction | None = field(default=None, hash=False)
    balance: Literal["auto", "rows", "none"] = "auto"
    max_bad_fraction: float = 0.05
    trust_row_order: bool = False
    row_timeout: float = 300
    outage_timeout: float = 600
    memory_limit: str = "auto"
    in_process: bool = False
    decode: Literal["exact", "fast"] = "exact"
    exif_rotation: Literal["host", "apply"] = "host"
    image_bits: int | None = None
    cut_audio: bool = False
    text_only: bool = False
    ignore_columns: str = ""
    cache_dir: str | None = None
    cache_limit: str = "20GiB"
    cache_frames: bool = True
    log_level: Literal["info", "debug"] = "info"
    per_dataset: OptionsByDataset = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            choices = get_args(option.type)
            if get_origin(option.type) is Literal and value not in choices:
                is_off = "none" in choices and not _TRUTH_OF.get(str(value).lower(), True)
                hint = suggest("none" if is_off else str(value), choices)
                raise StreamError(f"{option.name} cannot be {value!r}. {hint}")
            if option.type in (int, float):
                self._require(option.name, isinstance(value, Real), "a number")
            if option.type is bool:
                self._require(option.name, isinstance(value, bool), "True or False")
            if option.type is str:
                self._require(option.name, isinstance(value, str), f'text, such as "{option.default}"')
        self._require("transform", _is_transform(self.transform), "module:function or file.py:function")
        self._require("min_image_tokens", self.min_image_tokens >= 1, "1 or more")
        self._require("image_bits", self.image_bits in (None, *range(8, 33)), "from 8 to 32, such as 12")
        scale = self.min_image_scale
        is_share = isinstance(scale, Real) and 0 <= float(scale) <= 1
        self._require("min_image_scale", is_share or scale == "auto", "auto, or from 0 to 1, such as 0.5")
        self._require("max_bad_fraction", 0 <= self.max_bad_fraction <= 1, "from 0 to 1, such as 0.05")
        self._require("row_timeout", self.row_timeout > 0, "a number of seconds above 0")
        self._require("outage_timeout", self.outage_timeout >= 0, "a number of seconds, 0 or more")
        parse_memory_limit(self.memory_limit, total=2**40)  # only to validate it, so any total will do
        self._require("cache_limit", self.cache_bytes > 0, "a size such as 20GiB")
        self._require("per_dataset", _is_table(self.per_dataset), _TABLE_WANTED)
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
        MediaLimits.among(options)  # only to validate them
        values = {name: _value_of(name, name, value) for name, value in options.items() if name in _TYPES}
        return replace(self, per_dataset={}, **values)

    @property
    def fits_long_rows(self) -> bool:
        return self.overflow in ("fit", "left")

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
    values: dict[str, Any] = {**defaults, "per_dataset": {}}
    from_yaml = _given_options(keys or {}, YAML_PREFIX, str.lower)
    from_environment = _given_options(os.environ, ENVIRONMENT_PREFIX, str.upper)
    for name, key, value in itertools.chain(from_yaml, from_environment):
        if name == "per_dataset":
            for dataset, options in _read_table(key, value).items():
                values["per_dataset"].setdefault(str(dataset), {}).update(options)
        else:
            values[name] = _value_of(name, key, value)
    return Config(**values)


def _given_options(
    settings: Mapping[str, object], prefix: str, spell: Callable[[str], str]
) -> Iterator[tuple[str, str, object]]:
    """The field's name, the key as it was written, and the value, for each of our keys that is not empty."""
    names = {spell(prefix + name): name for name in _TYPES}
    for key, value in settings.items():
        if not key.startswith(prefix):
            continue
        if key not in names:
            raise StreamError(f"{key} is not an option. {suggest(key, names)}")
        if value not in (None, ""):
            yield names[key], key, value


def _read_table(key: str, value: object) -> OptionsByDataset:
    """Text is read as YAML, which takes JSON, and also the Python form in which ms-swift exports --model_kwargs."""
    try:
        table = yaml.safe_load(value) if isinstance(value, str) else value
    except yaml.YAMLError:
        table = None
    if not _is_table(table):
        raise StreamError(f"{key} cannot be {value!r}. It must be {_TABLE_WANTED}.")
    return table


def _is_table(value: object) -> TypeGuard[OptionsByDataset]:
    return isinstance(value, Mapping) and all(isinstance(options, Mapping) for options in value.values())


def _is_transform(value: object) -> bool:
    return all(value.rpartition(":")) if isinstance(value, str) else value is None or callable(value)


def _value_of(name: str, key: str, value: object) -> Any:
    """For the field of that name, from what was given as `key`."""
    if name == "min_image_scale":
        return "auto" if str(value).strip().lower() == "auto" else _convert(key, str(value), float)
    if name == "ignore_columns" and isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if name == "image_bits":
        return None if value is None else _convert(key, str(value), int)
    if name != "transform":
        return _convert(key, str(value), _TYPES[name])
    text = str(value).strip()
    return value if callable(value) else None if text.lower() in ("none", "") else text


def _convert(key: str, text: str, field_type: object) -> Any:
    """The text as a value for a field of this type. `key` is for the error."""
    if get_origin(field_type) is Literal:
        return text.strip().lower()
    if field_type is bool:
        word = text.strip().lower()
        if word not in _TRUTH_OF:
            raise StreamError(f"{key} cannot be {text!r}. It must be true or false.")
        return _TRUTH_OF[word]
    if field_type not in (int, float):
        return text
    try:
        number = float(text)
        return number if field_type is float else int(text.strip().removesuffix(".0"))
    except ValueError:
        wanted = "a number" if field_type is float else "a whole number"
        raise StreamError(f"{key} cannot be {text!r}. It must be {wanted}.") from None


def parse_memory_limit(text: str, total: int) -> int | None:
    """The limit in bytes, or None for `auto`. A percentage is of `total`."""
    if text.strip().lower() == "auto":
        return None
    share = _SHARE.fullmatch(text.strip())
    percent = float(share[1]) if share else 0
    size = int(total * percent / 100) if 0 < percent <= 100 else _bytes_in(text)
    if not size:
        raise StreamError(f"memory_limit cannot be {text!r}. Give auto, a size such as 200GiB, or a share such as 80%.")
    return size


def _bytes_in(text: str) -> int:
    """0 for what is not a size. GB counts in thousands, while G, Gi and GiB count in 1024s."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        return 0
    base = 1000 if match["suffix"] in ("B", "b") else 1024
    exponent = "KMGT".index(match["power"].upper()) + 1
    return int(float(match["number"]) * base**exponent)


def suggest(given: str, valid: Iterable[str]) -> str:
    """For an error message: the nearest valid name, and then all of them."""
    choices = list(valid)
    nearest = difflib.get_close_matches(given, choices, n=1, cutoff=0)[0]
    if len(choices) == 1:
        return f"Did you mean {nearest}?"
    return f"Did you mean {nearest}? The choices are {', '.join(choices)}."
