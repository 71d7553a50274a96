"""Load a sample of rows with and without the plugin, and compare their tensors."""

import argparse
import json
from contextlib import closing
from functools import partial

from vlm_data_plugin.cli.config_arguments import add_config_arguments, describe_run, host_module, offline, positive
from vlm_data_plugin.log import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `vlm-stream compare` to its parser."""
    add_config_arguments(parser)
    parser.add_argument(
        "--sample",
        type=positive,
        default=100,
        metavar="N",
        help="the number of rows to compare from each source (default 100)",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(arguments: argparse.Namespace) -> int:
    """Runs the comparison and prints the report. Returns 1 if any difference is unexplained, and otherwise 0."""
    with offline() as scratch:
        make_stock = partial(host_module(arguments, "stock").HostStock, arguments.config or arguments.flags, scratch)
        from vlm_data_plugin.hosts.stock import StockProcess

        # Fork the stock process first, because `describe_run` patches the host.
        with closing(StockProcess(make_stock)) as stock:
            spec = describe_run(arguments, scratch)
            from vlm_data_plugin.report.comparison.run import compare

            findings = compare(spec, stock, arguments.sample)

    if arguments.json:
        print(json.dumps(findings.to_json(), indent=2))
    else:
        print(printable("\n".join(findings.lines())))
    return 0 if findings.agrees else 1
