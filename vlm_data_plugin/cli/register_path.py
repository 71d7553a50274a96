"""Print the path to give to ms-swift's --custom_register_path or --external_plugins."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds a usage example to the help text. The subcommand has no arguments."""
    parser.epilog = 'Use it as --custom_register_path "$(vlm-stream register-path)".'


def run(arguments: argparse.Namespace) -> int:
    """Prints the path of the file that registers the plugin with ms-swift, and returns 0."""
    print(Path(__file__).parents[1] / "hosts" / "swift" / "register" / "vlm_stream_register.py")
    return 0
