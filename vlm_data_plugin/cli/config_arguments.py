"""Handles the arguments that tell `check`, `compare` and `preview` which training run to look at."""

import argparse
import importlib.util
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from vlm_data_plugin.cli.swift_command import CONFIG_SUFFIXES, expand_command, read_config_file
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.log import logger, show_messages

if TYPE_CHECKING:
    from vlm_data_plugin.hosts.spec import RunSpec

_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_QUIET = {"LLAMAFACTORY_VERBOSITY": "ERROR", "LOG_LEVEL": "ERROR", "TRANSFORMERS_VERBOSITY": "error"}


def positive(text: str) -> int:
    """Parses a whole number of 1 or more, as an argparse `type`. Raises ArgumentTypeError for any other text."""
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments that describe a training run: its config, its ranks and its workers."""
    parser.epilog = "For ms-swift without a CONFIG, put -- at the end, followed by your training command or its flags."
    parser.add_argument(
        "config",
        nargs="*",
        metavar="CONFIG",
        help="the YAML or JSON file that you train with, followed by any key=value overrides for LLaMA-Factory",
    )
    parser.add_argument("--ranks", type=positive, metavar="N", help="the number of GPUs of the run, over all nodes")
    parser.add_argument(
        "--workers", type=positive, metavar="N", help="the maximum number of workers (default: based on the CPUs)"
    )


def settle_host(arguments: argparse.Namespace) -> None:
    """Decides which host the arguments are for, and updates `arguments` in place.

    Afterwards either `config` is set, for LLaMA-Factory, or `flags` is set, for ms-swift. `ranks` gets its default. An
    ms-swift command may also set environment variables.

    Raises:
        StreamError: If the config or the command is invalid, or if both or neither are given.
    """
    config = arguments.config
    if config and not Path(config[0]).is_file():
        raise StreamError(f"There is no file {config[0]}. Give the config file that you train with.")
    if config and not config[0].endswith(CONFIG_SUFFIXES):
        raise StreamError(f"{config[0]} is not a YAML or JSON file. Give the config file that you train with.")
    if (
        len(config) == 1
        and {"model", "mcore_model"} & read_config_file(config[0]).keys()
        and importlib.util.find_spec("swift")
    ):
        arguments.config, arguments.flags = [], [*config, *arguments.flags]
    if bool(arguments.config) == bool(arguments.flags):
        raise StreamError("Give either the config file that you train with, or -- followed by ms-swift's flags.")
    if arguments.flags:
        arguments.flags = expand_command(arguments.flags)
    launched = int(os.environ.get("NPROC_PER_NODE", "1")) * int(os.environ.get("NNODES", "1"))
    arguments.ranks = arguments.ranks or launched


@contextmanager
def described_run(arguments: argparse.Namespace) -> Iterator["RunSpec"]:
    """Yields the `RunSpec` of the run that the arguments name, inside an `offline` context.

    The launcher's variables, such as RANK, are hidden only while the host reads its config.
    """
    launcher = {name: os.environ[name] for name in _LAUNCHER_VARIABLES if name in os.environ}
    with offline() as scratch:
        spec = describe_run(arguments, scratch)
        os.environ.update(launcher)
        yield spec


@contextmanager
def offline() -> Iterator[str]:
    """Hides the GPUs and the launcher's variables from the host, and yields a temporary folder for the host.

    Inside the context, standard output is redirected to standard error, because the hosts log to standard output.
    """
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    for name in _LAUNCHER_VARIABLES:
        os.environ.pop(name, None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    show_messages()
    logger.setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch, _output_diverted():
        yield scratch


def describe_run(arguments: argparse.Namespace, scratch: str) -> "RunSpec":
    """Returns the `RunSpec` of the run that the arguments name. The host may write to the folder `scratch`.

    Raises:
        StreamError: If the host is not installed, or cannot use the config.
    """
    module = host_module(arguments, "describe")
    with _blaming_the_config():
        spec: RunSpec = module.describe(arguments.config or arguments.flags, scratch)
        spec.datasets()  # builds the datasets now, so that an error is reported as a problem of the config
    return spec


def host_module(arguments: argparse.Namespace, name: str) -> ModuleType:
    """Imports and returns the module `name` from the adapter of the host that the arguments are for.

    Raises:
        StreamError: If the host is not installed, or the import fails.
    """
    package, host = ("llamafactory", "LLaMA-Factory") if arguments.config else ("swift", "ms-swift")
    if not importlib.util.find_spec(package):
        raise StreamError(
            f"{host} is not installed for {sys.executable}. Run this command in the environment that you train in."
        )
    with _blaming_the_config():
        return importlib.import_module(f"vlm_data_plugin.hosts.{package}.{name}")


@contextmanager
def _blaming_the_config() -> Iterator[None]:
    """Converts any exception into a StreamError that says that the trainer cannot use the config."""
    try:
        yield
    except StreamError:
        raise
    except Exception as error:  # the hosts raise many types of exception for a bad config
        raise StreamError(f"The trainer cannot use this config. {type(error).__name__}: {error}") from error


@contextmanager
def _output_diverted() -> Iterator[None]:
    """Redirects standard output to standard error, at the level of file descriptors."""
    sys.stdout.flush()
    output = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(output, 1)
        os.close(output)
