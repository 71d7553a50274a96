"""Print the path to give to ms-swift's --custom_register_path or --external_plugins."""

import argparse
from pathlib import Path


def run(arguments: argparse.Namespace) -> int:
    print(Path(__file__).parents[1] / "hosts" / "swift" / "register" / "vlm_stream_register.py")
    return 0
