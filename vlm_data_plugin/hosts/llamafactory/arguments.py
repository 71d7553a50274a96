"""Takes our keys out of a yaml before LLaMA-Factory parses it, and turns the plugin on if they ask for it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from vlm_data_plugin.config import YAML_PREFIX, Config, read_config, suggest
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts import settings as refusals
from vlm_data_plugin.hosts.llamafactory.settings import DATA, DROPPED, SWITCH, refuse_what_cannot_be_done
from vlm_data_plugin.hosts.settings import is_on, take, warn_of_unknown
from vlm_data_plugin.log import show_messages
from vlm_data_plugin.patching import wrap

Arguments = dict[str, Any] | list[str]

_ON = "vlm_stream"
_HARMLESS = ("preprocessing_num_workers", "preprocessing_batch_size")


@dataclass(frozen=True)
class Request:
    """Rides on the parsed `DataArguments`, as an attribute and not a field, so that nothing saves it."""

    config: Config
    shuffle: bool
    streaming: bool
    spot_checks: bool  # whether missing media is an error at start-up


def request_of(data_args: Any) -> Request | None:
    return getattr(data_args, _ON, None)


def extend_parser(parser: Any) -> None:
    # Without these, LLaMA-Factory itself rejects `dataset_loader` as an unknown key.
    if hasattr(parser, "get_train_args") and hasattr(parser, "read_args"):
        wrap(parser, "get_train_args", partial(_get_train_args, parser.read_args))


def _get_train_args(read_args: Callable[[Any], Arguments], stock: Callable[[Any], Any], args: Any = None) -> Any:
    switch, rest = take(read_args(args), lambda key: key == SWITCH)
    if not switch:
        return stock(args)
    if switch[SWITCH] in (None, ""):
        return stock(take(rest, _is_option)[1])
    if switch[SWITCH] != _ON:
        raise StreamError(f"{SWITCH} cannot be {switch[SWITCH]!r}. {suggest(str(switch[SWITCH]), [_ON])}")

    from vlm_data_plugin.hosts.llamafactory.workflow import install

    parsed = parse(rest, stock)
    install(parsed[3].stage)
    return parsed


def parse(arguments: Arguments, stock: Callable[[Any], Any], spot_checks: bool = True) -> Any:
    """What `stock` makes of the host's own settings, with a request on its data arguments."""
    show_messages()
    options, rest = take(arguments, _is_option)
    config = read_config(options)
    dropped, rest = take(rest, DROPPED.__contains__)
    refuse_what_cannot_be_done(take(rest, lambda key: True)[0])
    parsed = stock(rest)
    _, data_args, _, finetuning_args, _ = parsed
    warn_of_unknown(DATA.unknown_in(data_args))
    refusals.mention_workarounds([*dropped, *take(rest, _HARMLESS.__contains__)[0]])
    shuffle, streaming = not finetuning_args.disable_shuffling, is_on(dropped.get("streaming"))
    setattr(data_args, _ON, Request(config, shuffle, streaming, spot_checks and config.max_bad_fraction < 1))
    return parsed


def _is_option(key: str) -> bool:
    return key.startswith(YAML_PREFIX)
