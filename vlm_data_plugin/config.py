"""Defines, parses and validates the plugin's options.

The names of the YAML keys and of the environment variables are derived from the fields of `Config`.
"""

import difflib
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
_TABLE_WANTED = 'a mapping of datasets with their options, such as {"ocr": {"overflow": "skip"}}'

_SCHEDULE_WANTED = "a mapping of steps with the share of each dataset, such as {1000: [0.2, 0.8]}"
_FUNCTIONS = ("transform", "convert", "filter")

OptionsByDataset = Mapping[str, Mapping[str, Any]]
TransformFunction = Callable[[dict[str, Any], Any], Any]  # takes a sample and a numpy Generator, and returns the sample
RecordFunction = Callable[[dict[str, Any]], Any]


class MediaLimits(NamedTuple):
    """Limits on images and videos that replace the host's limits for one dataset. None keeps the host's limit."""

    image_max_pixels: int | None = None
    video_max_pixels: int | None = None
    video_fps: float | None = None
    video_max_frames: int | None = None

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> "MediaLimits":
        """Returns the media limits in a dataset's options. Raises StreamError if a limit is not a positive number."""
        limits = {}
        for name in cls._fields:
            if options.get(name) is not None:
                limits[name] = _convert(name, str(options[name]), float if name == "video_fps" else int)
                if not 0 < limits[name] < math.inf:
                    raise StreamError(f"{name} cannot be {options[name]!r}. It must be above 0.")
        return cls(**limits)

    def given(self) -> dict[str, float]:
        """Returns the limits that are set, by name."""
        return {name: value for name, value in self._asdict().items() if value}


# The options that `per_dataset` can set for a single dataset.
PER_DATASET = (
    *("overflow", "coordinates", "min_image_tokens", "min_image_scale", "max_bad_fraction", *_FUNCTIONS),
    *("trust_row_order", "text_only", "ignore_columns", "image_bits", "cut_audio"),
    *MediaLimits._fields,
)


@dataclass(frozen=True, kw_only=True)
class Config:
    """The plugin's options, which cover only what the hosts have no setting for. docs/options.md has the details.

    Attributes:
        overflow: What happens to a row that is over the length limit. `fit` shrinks its media and then cuts its end,
            `left` fits it with left truncation, `skip` replaces it with another row, and `error` stops the run.
        min_image_tokens: Fitting shrinks no image below this many tokens, and no pair of video frames below a quarter
            of this number.
        min_image_scale: The smallest fraction of each side that fitting leaves of an image or a frame. `auto` keeps
            printed text legible and lets photos shrink freely.
        coordinates: Whether the text of a row holds pixel coordinates: always (`pixels`), never (`relative`), or as
            judged from the text and the model (`auto`).
        transform: A function that augments each training row, or its name as `module:function` or `file.py:function`.
        convert: A function that turns a record into the host's format, or its name as for `transform`.
        filter: A function that returns whether to keep a record, or its name as for `transform`.
        mix_schedule: The share of each dataset from given steps on, by the number of finished steps.
        balance: How the rows of a step are rearranged to reduce padding and waiting: only in ways that leave the
            gradient unchanged (`auto`), row by row (`rows`), or not at all (`none`).
        max_bad_fraction: The run stops when a larger fraction of any dataset is bad. 0 stops at the first bad row.
        trust_row_order: Declares that every row has kept its position, although records were rewritten since a
            checkpoint or differ between nodes. If that is not true, held-out rows can be trained on.
        row_timeout: The seconds that a worker may spend on one row before the worker counts as hung.
        outage_timeout: The seconds to wait for unavailable storage before the run saves and stops.
        memory_limit: The memory for the whole job on one node: `auto`, a size such as `200GiB`, or a percentage.
        in_process: Whether rows are loaded in the trainer's process, without workers, the memory guard or
            `row_timeout`. This is slow, and is meant for debuggers and for code that cannot be forked.
        decode: `exact` produces the same pixels as the host. `fast` accepts invisible differences to gain speed.
        exif_rotation: `apply` rotates every image by its EXIF orientation. `host` does so only where the host does.
        image_bits: The bit depth of 16-bit images, such as 12. None uses the depth that each file declares.
        cut_audio: Whether to accept audio that is longer than the model can take, so that its end is lost.
        text_only: Whether to train on the text alone, leaving out all media and its placeholders.
        ignore_columns: The columns to leave out of every record, separated by commas.
        cache_dir: The folder for indexes, downloads and video frames. None uses the user's cache folder.
        cache_limit: The disk space for downloaded media, unpacked parquet data and video frames, such as `20GiB`.
        cache_frames: Whether to cache the sampled and resized frames of each video for later epochs.
        log_level: `debug` also logs, on every rank, each decision about workers, memory, the cache, fitting and
            resuming.
        per_dataset: Options for single datasets, by the name of the dataset. `PER_DATASET` lists the allowed options.

    Raises:
        StreamError: If a value is invalid. The message says which values are valid.
    """

    overflow: Literal["fit", "left", "skip", "error"] = "fit"
    min_image_tokens: int = 64
    min_image_scale: float | Literal["auto"] = "auto"
    coordinates: Literal["auto", "pixels", "relative"] = "auto"
    transform: str | TransformFunction | None = field(default=None, hash=False)
    convert: str | RecordFunction | None = field(default=None, hash=False)
    filter: str | RecordFunction | None = field(default=None, hash=False)
    mix_schedule: Mapping[int, Sequence[float]] = field(default_factory=dict, hash=False)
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
        for name in _FUNCTIONS:
            self._require(name, _is_function(getattr(self, name)), "module:function or file.py:function")
        self._require("mix_schedule", _is_schedule(self.mix_schedule), _SCHEDULE_WANTED)
        self._require("min_image_tokens", self.min_image_tokens >= 1, "1 or more")
        self._require("image_bits", self.image_bits in (None, *range(8, 33)), "from 8 to 32, such as 12")
        scale = self.min_image_scale
        is_share = isinstance(scale, Real) and 0 <= float(scale) <= 1
        self._require("min_image_scale", is_share or scale == "auto", "auto, or from 0 to 1, such as 0.5")
        self._require("max_bad_fraction", 0 <= self.max_bad_fraction <= 1, "from 0 to 1, such as 0.05")
        self._require("row_timeout", self.row_timeout > 0, "a number of seconds above 0")
        self._require("outage_timeout", self.outage_timeout >= 0, "a number of seconds, 0 or more")
        parse_memory_limit(self.memory_limit, total=2**40)  # only validates the text, so the total does not matter
        self._require("cache_limit", self.cache_bytes > 0, "a size such as 20GiB")
        self._require("per_dataset", _is_table(self.per_dataset), _TABLE_WANTED)
        for name, options in self.per_dataset.items():
            try:
                self.overridden(options)
            except StreamError as error:
                raise StreamError(f"In per_dataset, for {name}: {error}") from None

    def overridden(self, options: Mapping[str, Any]) -> "Config":
        """Returns the config of one dataset, in which that dataset's `options` replace the options of the run.

        Media limits in `options` are validated, but are not part of the result. `MediaLimits.among` returns them.

        Raises:
            StreamError: If an option cannot be set for a single dataset, or has an invalid value.
        """
        for name in options:
            if name not in PER_DATASET:
                raise StreamError(f"{name} cannot be set for one dataset. {suggest(str(name), PER_DATASET)}")
        MediaLimits.among(options)  # only validates the limits
        values = {name: _value_of(name, name, value) for name, value in options.items() if name in _TYPES}
        return replace(self, per_dataset={}, **values)

    @property
    def fits_long_rows(self) -> bool:
        """Whether a row that is over the length limit is shortened to fit."""
        return self.overflow in ("fit", "left")

    @property
    def cache_bytes(self) -> int:
        """`cache_limit` in bytes."""
        return _bytes_in(self.cache_limit)

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise StreamError(f"{name} cannot be {getattr(self, name)!r}. It must be {expected}.")


_TYPES = {option.name: option.type for option in fields(Config)}


def read_config(keys: Mapping[str, Any] | None = None, **defaults: Any) -> Config:
    """Returns the options from `vlm_stream_*` keys and `VLM_STREAM_*` environment variables. The environment wins.

    Args:
        keys: The keys of the host's YAML config. Keys without the plugin's prefix are ignored.
        **defaults: Values that the host's own settings imply, for options that no key and no variable sets.

    Raises:
        StreamError: If a name with the prefix is not an option, or a value is invalid.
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
    """Yields the field name, the key as written, and the value of each non-empty setting that has the prefix."""
    names = {spell(prefix + name): name for name in _TYPES}
    for key, value in settings.items():
        if not key.startswith(prefix):
            continue
        if key not in names:
            raise StreamError(f"{key} is not an option. {suggest(key, names)}")
        if value not in (None, ""):
            yield names[key], key, value


def _read_table(key: str, value: object) -> OptionsByDataset:
    """Returns the value of `per_dataset` as a mapping.

    Text is parsed as YAML, which also accepts JSON and the Python syntax in which ms-swift exports --model_kwargs.
    """
    try:
        table = yaml.safe_load(value) if isinstance(value, str) else value
    except yaml.YAMLError:
        table = None
    if not _is_table(table):
        raise StreamError(f"{key} cannot be {value!r}. It must be {_TABLE_WANTED}.")
    return table


def _is_table(value: object) -> TypeGuard[OptionsByDataset]:
    return isinstance(value, Mapping) and all(isinstance(options, Mapping) for options in value.values())


def _read_schedule(key: str, value: object) -> dict[int, list[float]]:
    """Returns the value of `mix_schedule` as a mapping. Steps may be text, and shares may be text with commas."""
    try:
        # YAML needs a space after each colon, and would read 1000:0.2 as a number in base 60.
        table = yaml.safe_load(value.replace(":", ": ")) if isinstance(value, str) else value
        if isinstance(table, Mapping):
            lists = {step: each.split(",") if isinstance(each, str) else each for step, each in table.items()}
            return {int(str(step)): list(map(float, shares)) for step, shares in lists.items()}
    except (yaml.YAMLError, ValueError, TypeError):
        pass
    raise StreamError(f"{key} cannot be {value!r}. It must be {_SCHEDULE_WANTED}.")


def _is_schedule(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(step, int)
        and step >= 0
        and isinstance(shares, list | tuple)
        and all(isinstance(share, Real) and 0 <= float(share) < math.inf for share in shares)
        and any(shares)
        for step, shares in value.items()
    )


def _is_function(value: object) -> bool:
    return all(value.rpartition(":")) if isinstance(value, str) else value is None or callable(value)


def _value_of(name: str, key: str, value: object) -> Any:
    """Converts `value` to the type of the field `name`. `key` names the option in error messages."""
    if name == "min_image_scale":
        return "auto" if str(value).strip().lower() == "auto" else _convert(key, str(value), float)
    if name == "ignore_columns" and isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if name == "image_bits":
        return None if value is None else _convert(key, str(value), int)
    if name == "mix_schedule":
        return _read_schedule(key, value)
    if name not in _FUNCTIONS:
        return _convert(key, str(value), _TYPES[name])
    text = str(value).strip()
    return value if callable(value) else None if text.lower() in ("none", "") else text


def _convert(key: str, text: str, field_type: object) -> Any:
    """Parses `text` as a value of `field_type`. `key` names the option in error messages."""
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
    """Returns the `memory_limit` option in bytes, or None for `auto`. A percentage is taken of `total` bytes.

    Raises:
        StreamError: If `text` is not `auto`, a size or a percentage.
    """
    if text.strip().lower() == "auto":
        return None
    share = _SHARE.fullmatch(text.strip())
    percent = float(share[1]) if share else 0
    size = int(total * percent / 100) if 0 < percent <= 100 else _bytes_in(text)
    if not size:
        raise StreamError(
            f"memory_limit cannot be {text!r}. It must be auto, a size such as 200GiB, or a percentage such as 80%."
        )
    return size


def _bytes_in(text: str) -> int:
    """Returns a size in bytes, or 0 if `text` is not a size. GB uses powers of 1000, and G, Gi and GiB of 1024."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        return 0
    base = 1000 if match["suffix"] in ("B", "b") else 1024
    exponent = "KMGT".index(match["power"].upper()) + 1
    return int(float(match["number"]) * base**exponent)


def suggest(given: str, valid: Iterable[str]) -> str:
    """Returns sentences for an error message that suggest the valid name nearest to `given`, and list all of them."""
    choices = list(valid)
    nearest = difflib.get_close_matches(given, choices, n=1, cutoff=0)[0]
    if len(choices) == 1:
        return f"Did you mean {nearest}?"
    return f"Did you mean {nearest}? The choices are {', '.join(choices)}."
