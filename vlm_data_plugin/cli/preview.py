"""Show a row as the model sees it, or list the rows of training steps."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from vlm_data_plugin.cli.config_arguments import add_config_arguments, described_run, positive
from vlm_data_plugin.cli.output_folders import find_record
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.log import logger

if TYPE_CHECKING:
    from vlm_data_plugin.hosts.spec import RunSpec

_MOST_STEPS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `vlm-stream preview` to its parser."""
    add_config_arguments(parser)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--row", type=int, default=0, metavar="N", help="the row to show, counted from 0 as in the ledger"
    )
    choice.add_argument(
        "--step", type=_steps, metavar="N", help="the step to list, or a range such as 5-8, as in the trainer's log"
    )
    parser.add_argument(
        "--run", type=Path, metavar="FOLDER", help="the run of --step (default: the config's output_dir)"
    )
    parser.add_argument("--json", action="store_true", help="print the rows of --step as JSON")
    parser.add_argument("--source", metavar="NAME", help="the dataset or file of --row (default: the first dataset)")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="also write the images of --row to this folder")


def run(arguments: argparse.Namespace) -> int:
    """Prints the row or the steps. Returns 1 if the row of `--row` would be skipped, and otherwise 0."""
    if arguments.save and arguments.step:
        raise StreamError("--save writes the images of one row. Give --row in place of --step.")
    if (arguments.json or arguments.run) and not arguments.step:
        raise StreamError("--json and --run are for the rows of a step. Add --step.")
    in_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    with described_run(arguments) as spec:
        from vlm_data_plugin.report.previews import describe_row

        if arguments.step:
            text, is_usable = _list_steps(spec, arguments), True
        else:
            text, is_usable = describe_row(spec, arguments.source, arguments.row, in_colour, arguments.save)
    print(text)
    return 0 if is_usable else 1


def _list_steps(spec: "RunSpec", arguments: argparse.Namespace) -> str:
    """Returns the steps from the run's record. If the record has none of them, returns the steps of a new run."""
    from vlm_data_plugin.report import step_rows
    from vlm_data_plugin.workers.cpus import default_workers

    steps, output_dir = arguments.step, arguments.run or spec.output_dir
    folder = find_record(Path(output_dir)) if output_dir else None
    listing = step_rows.recorded_steps(spec, folder, steps) if folder else None
    if not listing or not listing["steps"]:
        if arguments.run:
            raise StreamError(f"{arguments.run} has no record of step {steps.start:,}. Check the folder and the step.")
        if folder:
            logger.warning(f"{folder} has no record of step {steps.start:,}. These are the rows of a new run.")
        listing = step_rows.predicted_steps(spec, steps, arguments.ranks, arguments.workers or default_workers())
    elif listing["steps"][-1]["step"] < steps[-1]:
        logger.warning(f"The record in {folder} ends with step {listing['steps'][-1]['step']:,}.")
    return json.dumps(listing, indent=2) if arguments.json else step_rows.as_text(listing)


def _steps(text: str) -> range:
    """Parses a step or a range of steps, such as 5-8, which includes both ends."""
    first, dash, last = text.partition("-")
    steps = range(positive(first.strip()), positive(last.strip() if dash else first.strip()) + 1)
    if not 0 < len(steps) <= _MOST_STEPS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a range of 1 to {_MOST_STEPS:,} steps, such as 5-8")
    return steps
