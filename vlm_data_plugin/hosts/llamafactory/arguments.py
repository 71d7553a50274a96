"""Takes our keys out of a config before LLaMA-Factory parses it, and leaves a request in their place."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llamafactory.hparams import DataArguments

from vlm_data_plugin.config import YAML_PREFIX, Config, read_config
from vlm_data_plugin.hosts.flags import Arguments, is_on, take
from vlm_data_plugin.hosts.llamafactory.settings import DATA, DROPPED, refuse_what_cannot_be_done
from vlm_data_plugin.hosts.settings import mention_workarounds, warn_of_unknown
from vlm_data_plugin.log import show_messages

ParsedArguments = tuple[Any, ...]  # the model's, data, training, fine-tuning and generating arguments
Parser = Callable[[Arguments], ParsedArguments]

ON = "vlm_stream"  # the switch's value

_HARMLESS = ("preprocessing_num_workers", "preprocessing_batch_size")


@dataclass(frozen=True)
class Request:
    """What a run asks of the plugin.

    It is kept on the parsed `DataArguments`, as an attribute and not a field, so that nothing saves it.
    """

    config: Config
    shuffle: bool
    streaming: bool  # as the user set it; the host never sees that
    spot_checks: bool  # whether missing media is an error at start-up


def request_of(data_args: DataArguments) -> Request | None:
    """None for a run that did not ask for the plugin."""
    return getattr(data_args, ON, None)


def parse(arguments: Arguments, stock: Parser, spot_checks: bool = True) -> ParsedArguments:
    """What `stock` makes of the host's own settings, with a request on its data arguments."""
    options, rest = take(arguments, is_option)
    config = read_config(options)
    show_messages(config.log_level)
    dropped, rest = take(rest, lambda key: key in DROPPED)
    grouping, rest = take(rest, lambda key: key == "group_by_length")  # which transformers 5 has renamed
    settings, _ = take(rest, lambda key: True)
    refuse_what_cannot_be_done(settings)

    parsed = stock(rest)
    _, data_args, training_args, finetuning_args, _ = parsed
    training_args.group_by_length = is_on(grouping.get("group_by_length"))
    warn_of_unknown(DATA.unknown_in(data_args))
    harmless, _ = take(rest, lambda key: key in _HARMLESS)
    mention_workarounds([*dropped, *harmless])
    request = Request(
        config,
        shuffle=not finetuning_args.disable_shuffling,
        streaming=is_on(dropped.get("streaming")),
        spot_checks=spot_checks,
    )
    setattr(data_args, ON, request)
    return parsed


def is_option(key: str) -> bool:
    return key.startswith(YAML_PREFIX)
