"""Show a row as the model sees it, or list the rows of one training step."""

import argparse
import os
import sys
from pathlib import Path

from vlm_data_plugin.cli.config_arguments import add_config_arguments, described_run, positive
from vlm_data_plugin.errors import StreamError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `vlm-stream preview` to its parser."""
    add_config_arguments(parser)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--row", type=int, default=0, metavar="N", help="the row to show, counted from 0 as in the ledger"
    )
    choice.add_argument(
        "--step", type=positive, metavar="N", help="the step to list, counted from 1 as in the trainer's log"
    )
    parser.add_argument("--source", metavar="NAME", help="the dataset or file of --row (default: the first dataset)")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="also write the images of --row to this folder")


def run(arguments: argparse.Namespace) -> int:
    """Prints the row or the step. Returns 1 if the row of `--row` would be skipped, and otherwise 0."""
    if arguments.save and arguments.step:
        raise StreamError("--save writes the images of one row. Give --row in place of --step.")
    in_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    with described_run(arguments) as spec:
        from vlm_data_plugin.report.previews import describe_row, describe_step
        from vlm_data_plugin.workers.cpus import default_workers

        if arguments.step:
            workers = arguments.workers or default_workers()
            text = describe_step(spec, arguments.step, arguments.ranks, workers)
            is_usable = True
        else:
            text, is_usable = describe_row(spec, arguments.source, arguments.row, in_colour, arguments.save)
    print(text)
    return 0 if is_usable else 1
