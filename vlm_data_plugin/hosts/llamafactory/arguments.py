"""Takes our keys out of a config before LLaMA-Factory parses it, and leaves a request in their place."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vlm_data_plugin.hosts.api import (
    YAML_PREFIX,
    Config,
    is_on,
    mention_workarounds,
    read_config,
    show_messages,
    take,
    warn_of_unknown,
)
from vlm_data_plugin.hosts.llamafactory.settings import DATA, DROPPED, refuse_what_cannot_be_done

Arguments = dict[str, Any] | list[str]  # a yaml's keys, or command-line flags

ON = "vlm_stream"  # the switch's value

_HARMLESS = ("preprocessing_num_workers", "preprocessing_batch_size")


@dataclass(frozen=True)
class Request:
    """Rides on the parsed `DataArguments`, as an attribute and not a field, so that nothing saves it."""

    config: Config
    shuffle: bool
    streaming: bool
    spot_checks: bool  # whether missing media is an error at start-up


def request_of(data_args: Any) -> Request | None:
    return getattr(data_args, ON, None)


def parse(arguments: Arguments, stock: Callable[[Any], Any], spot_checks: bool = True) -> Any:
    """What `stock` makes of the host's own settings, with a request on its data arguments."""
    show_messages()
    options, rest = take(arguments, is_option)
    config = read_config(options)
    dropped, rest = take(rest, DROPPED.__contains__)
    refuse_what_cannot_be_done(take(rest, lambda key: True)[0])
    parsed = stock(rest)
    _, data_args, _, finetuning_args, _ = parsed
    warn_of_unknown(DATA.unknown_in(data_args))
    mention_workarounds([*dropped, *take(rest, _HARMLESS.__contains__)[0]])
    shuffle, streaming = not finetuning_args.disable_shuffling, is_on(dropped.get("streaming"))
    setattr(data_args, ON, Request(config, shuffle, streaming, spot_checks and config.max_bad_fraction < 1))
    return parsed


def is_option(key: str) -> bool:
    return key.startswith(YAML_PREFIX)
