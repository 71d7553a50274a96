"""The arguments by which `check`, `compare` and `preview` are given a training run."""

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
    """The type of an argument."""
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "For ms-swift without a CONFIG, end with -- and the command or the flags that you train with."
    parser.add_argument("config", nargs="*", metavar="CONFIG", help="a yaml, then any key=value of LLaMA-Factory's")
    parser.add_argument("--ranks", type=positive, metavar="N", help="GPUs of the run, on all nodes")
    parser.add_argument("--workers", type=positive, metavar="N", help="a ceiling; by default from the CPUs")


def settle_host(arguments: argparse.Namespace) -> None:
    """Leaves either `config` for LLaMA-Factory or `flags` for ms-swift, whose command may set the environment."""
    config = arguments.config
    if config and not (Path(config[0]).is_file() and config[0].endswith(CONFIG_SUFFIXES)):
        raise StreamError(f"{config[0]} is not a yaml or JSON file. Give the one that you train with.")
    if len(config) == 1 and "model" in read_config_file(config[0]) and importlib.util.find_spec("swift"):
        arguments.config, arguments.flags = [], [*config, *arguments.flags]
    if bool(arguments.config) == bool(arguments.flags):
        raise StreamError("Give either a trainer's yaml, or -- and then ms-swift's flags.")
    if arguments.flags:
        arguments.flags = expand_command(arguments.flags)
    launched = int(os.environ.get("NPROC_PER_NODE", "1")) * int(os.environ.get("NNODES", "1"))
    arguments.ranks = arguments.ranks or launched


@contextmanager
def described_run(arguments: argparse.Namespace) -> Iterator["RunSpec"]:
    """The run that the arguments name. The launcher is hidden only while the host reads its config."""
    launcher = {name: os.environ[name] for name in _LAUNCHER_VARIABLES if name in os.environ}
    with offline() as scratch:
        spec = describe_run(arguments, scratch)
        os.environ.update(launcher)
        yield spec


@contextmanager
def offline() -> Iterator[str]:
    """Hides the GPUs and the launcher from the host, and yields a scratch folder for it.

    While it is open, standard output goes to standard error, since the hosts log to it.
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
    module = host_module(arguments, "describe")
    with _blaming_the_config():
        spec: RunSpec = module.describe(arguments.config or arguments.flags, scratch)
        spec.datasets()  # builds them, so that a fault in the config shows here
    return spec


def host_module(arguments: argparse.Namespace, name: str) -> ModuleType:
    """That module of the adapter for the host that the arguments are for."""
    package, host = ("llamafactory", "LLaMA-Factory") if arguments.config else ("swift", "ms-swift")
    if not importlib.util.find_spec(package):
        raise StreamError(f"{host} is not installed for {sys.executable}. Run this where you train.")
    with _blaming_the_config():
        return importlib.import_module(f"vlm_data_plugin.hosts.{package}.{name}")


@contextmanager
def _blaming_the_config() -> Iterator[None]:
    try:
        yield
    except StreamError:
        raise
    except Exception as error:  # the hosts raise any type on a bad config
        raise StreamError(f"The trainer cannot use this config. {type(error).__name__}: {error}") from error


@contextmanager
def _output_diverted() -> Iterator[None]:
    sys.stdout.flush()
    output = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(output, 1)
        os.close(output)
