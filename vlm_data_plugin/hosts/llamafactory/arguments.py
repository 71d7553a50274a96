"""Takes our keys out of a yaml before LLaMA-Factory parses it, and turns the plugin on if they ask for it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from vlm_data_plugin.config import YAML_PREFIX, Config, read_config, suggest
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts import refusals
from vlm_data_plugin.hosts.seams import wrap
from vlm_data_plugin.log import show_messages

Arguments = dict[str, Any] | list[str]

_SWITCH, _ON = "dataset_loader", "vlm_stream"
_DROPPED = ("streaming", "buffer_size", "dataset_shards", "dispatch_batches", "lazy_tokenize")
_HARMLESS = ("preprocessing_num_workers", "preprocessing_batch_size")


@dataclass(frozen=True)
class Request:
    """Rides on the parsed `DataArguments`, as an attribute and not a field, so that nothing saves it."""

    config: Config
    shuffle: bool
    streaming: bool


def request_of(data_args: Any) -> Request | None:
    return getattr(data_args, _ON, None)


def extend_parser(parser: Any) -> None:
    # Without these, LLaMA-Factory itself rejects `dataset_loader` as an unknown key.
    if hasattr(parser, "get_train_args") and hasattr(parser, "read_args"):
        wrap(parser, "get_train_args", partial(_get_train_args, parser.read_args))


def _get_train_args(read_args: Callable[[Any], Arguments], stock: Callable[[Any], Any], args: Any = None) -> Any:
    switch, rest = take(read_args(args), lambda key: key == _SWITCH)
    if not switch:
        return stock(args)
    options, rest = take(rest, lambda key: key.startswith(YAML_PREFIX))
    if switch[_SWITCH] in (None, ""):
        return stock(rest)
    if switch[_SWITCH] != _ON:
        raise StreamError(f"{_SWITCH} cannot be {switch[_SWITCH]!r}. {suggest(str(switch[_SWITCH]), [_ON])}")

    from vlm_data_plugin.hosts.llamafactory.workflow import install

    show_messages()
    config = read_config(options)
    dropped, rest = take(rest, _DROPPED.__contains__)
    _refuse_what_cannot_be_done(take(rest, lambda key: True)[0])
    install()
    parsed = stock(rest)
    _, data_args, _, finetuning_args, _ = parsed
    refusals.mention_workarounds([*dropped, *take(rest, _HARMLESS.__contains__)[0]])
    setattr(data_args, _ON, Request(config, not finetuning_args.disable_shuffling, _is_on(dropped.get("streaming"))))
    return parsed


def _refuse_what_cannot_be_done(settings: dict[str, Any]) -> None:
    def is_on(*keys: str) -> bool:
        return any(_is_on(settings.get(key)) for key in keys)

    from llamafactory.extras.misc import is_env_enabled

    stage = settings.get("stage", "sft")
    grouped = is_on("group_by_length") or settings.get("train_sampling_strategy") == "group_by_length"
    reasons = {
        f"stage: {stage}": stage != "sft" and refusals.NOT_ROW_BY_ROW.get(stage, refusals.NOT_SFT),
        "USE_MCA": is_env_enabled("USE_MCA") and refusals.MEGATRON,
        "use_hyper_parallel": is_on("use_hyper_parallel") and "HyperParallel has its own trainer",
        "group_by_length": grouped and refusals.NEEDS_ALL_LENGTHS,
        "packing": is_on("packing", "neat_packing") and refusals.NEEDS_ALL_LENGTHS,
        "tokenized_path": bool(settings.get("tokenized_path")) and refusals.ALREADY_TOKENIZED,
    }
    refusals.refuse(reasons, f"remove {_SWITCH}")


def take(arguments: Arguments, wanted: Callable[[str], bool]) -> tuple[dict[str, Any], Arguments]:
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


def _is_on(value: Any) -> bool:
    return str(value).lower() in ("true", "yes", "t", "y", "1")
