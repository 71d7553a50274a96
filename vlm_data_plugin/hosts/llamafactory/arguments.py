"""Takes the plugin's options out of a config before LLaMA-Factory parses it, and stores them in a `Request`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llamafactory.hparams import DataArguments, FinetuningArguments, ModelArguments

from vlm_data_plugin.config import YAML_PREFIX, Config, read_config
from vlm_data_plugin.hosts.flags import Arguments, is_on, take
from vlm_data_plugin.hosts.llamafactory.settings import DATA, DROPPED, refuse_unsupported_settings
from vlm_data_plugin.hosts.settings import mention_workarounds, warn_of_unknown
from vlm_data_plugin.log import show_messages

ParsedArguments = tuple[Any, ...]  # the model, data, training, fine-tuning and generating arguments
Parser = Callable[[Arguments], ParsedArguments]

ON = "vlm_stream"  # the value of `dataset_loader` that turns the plugin on

_HARMLESS = ("preprocessing_num_workers", "preprocessing_batch_size")


@dataclass(frozen=True)
class Request:
    """What a run asks of the plugin.

    The request is stored on the parsed `DataArguments`. It is a plain attribute and not a dataclass field, so that it
    is not saved with the arguments.

    Attributes:
        config: The plugin's options.
        shuffle: False if the config sets `disable_shuffling`.
        streaming: The user's `streaming` setting, which is removed before the host parses the config.
        spot_checks: Whether a few rows are read at start-up, so that missing media or a misspelled column is an error.
    """

    config: Config
    shuffle: bool
    streaming: bool
    spot_checks: bool


def request_of(data_args: DataArguments) -> Request | None:
    """Returns the request that `parse` stored on `data_args`, or None if the run does not use the plugin."""
    return getattr(data_args, ON, None)


def model_args_of(finetuning_args: FinetuningArguments) -> ModelArguments:
    """Returns the model's arguments, which `parse` stored on `finetuning_args` because a trainer does not get them."""
    return getattr(finetuning_args, ON)


def parse(arguments: Arguments, stock: Parser, spot_checks: bool = True) -> ParsedArguments:
    """Reads the plugin's options from a config, and lets the host parse the remaining settings.

    Args:
        arguments: The config, without `dataset_loader`.
        stock: The host's own parser.
        spot_checks: See `Request`.

    Returns:
        The result of `stock`, with a `Request` stored on the data arguments.

    Raises:
        StreamError: If an option is invalid, or the plugin cannot run with one of the host's settings.
    """
    options, rest = take(arguments, is_option)
    config = read_config(options)
    show_messages(config.log_level)
    dropped, rest = take(rest, lambda key: key in DROPPED)
    grouping, rest = take(rest, lambda key: key == "group_by_length")  # transformers 5 renamed this setting
    settings, _ = take(rest, lambda key: True)
    refuse_unsupported_settings(settings)

    parsed = stock(rest)
    model_args, data_args, training_args, finetuning_args, _ = parsed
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
    setattr(finetuning_args, ON, model_args)
    return parsed


def is_option(key: str) -> bool:
    """Returns whether a key of the config is one of the plugin's options."""
    return key.startswith(YAML_PREFIX)
