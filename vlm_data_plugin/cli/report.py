"""Write one page about a finished or running job: its losses, its mix, and the rows with the highest loss."""

import argparse
from pathlib import Path

from vlm_data_plugin.cli.output_folders import find_record, require_safe_to_write
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.log import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `vlm-stream report` to its parser."""
    parser.add_argument("output_dir", type=Path, metavar="OUTPUT_DIR", help="the output folder of the run")
    parser.add_argument(
        "--html", type=Path, metavar="FILE", help="the page to write (default: OUTPUT_DIR/vlm_stream/report.html)"
    )


def run(arguments: argparse.Namespace) -> int:
    """Writes the page, and prints its path."""
    folder = find_record(arguments.output_dir)
    if folder is None:
        raise StreamError(
            f"{arguments.output_dir} has no record of training steps. Give the output_dir of a run that trained with "
            "this version of the plugin."
        )
    page = arguments.html or folder / "report.html"
    require_safe_to_write(page, replaceable_suffixes=(".html", ".htm"))
    from vlm_data_plugin.report.training.history import History
    from vlm_data_plugin.report.training.page import render_page

    page.write_text(render_page(History(folder)), "utf-8")
    print(printable(f"The report is in {page}"))
    return 0
