"""Print the path to give to ms-swift's --custom_register_path or --external_plugins."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = 'Use it as --custom_register_path "$(vlm-stream register-path)".'


def run(arguments: argparse.Namespace) -> int:
    print(Path(__file__).parents[1] / "hosts" / "swift" / "register" / "vlm_stream_register.py")
    return 0
