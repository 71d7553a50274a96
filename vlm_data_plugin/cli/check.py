"""Take every row through the code that training uses, and report what would become of it."""

import argparse
import json
import os
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from vlm_data_plugin.cli.config_arguments import add_config_arguments, dry_run_of, positive
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.log import printable

if TYPE_CHECKING:
    from vlm_data_plugin.report.source_stats import SourceStats


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--deep", action="store_true", help="decode every image, and not just its header")
    parser.add_argument("--sample", type=positive, metavar="N", help="estimate from N random rows of each source")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the report as one page")
    parser.add_argument("--ledger", type=Path, metavar="FILE", help="also write a line for each fitted or skipped row")


def run(arguments: argparse.Namespace) -> int:
    for path, suffixes in (arguments.html, (".html", ".htm")), (arguments.ledger, ()):
        _require_harmless(path, suffixes)
    process, processes = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    with dry_run_of(arguments) as dry_run:
        from vlm_data_plugin.loader.ledger import append_lines
        from vlm_data_plugin.report import examples, forecast, page, summary, words
        from vlm_data_plugin.report.source_stats import Inspection
        from vlm_data_plugin.report.steps import Steps
        from vlm_data_plugin.workers.cpus import default_workers

        workers, ranks = arguments.workers or default_workers(), max(arguments.ranks, dry_run.peers)
        datasets = dry_run.datasets()
        steps = Steps(dry_run, dry_run.training, ranks, workers) if dry_run.training else None
        collate = dry_run.collate if arguments.deep else None
        inspection = Inspection(collate, arguments.sample, workers, bool(arguments.ledger), process, processes)
        found = _gathered([inspection.of(dataset, split) for split, dataset in datasets], processes)
        if process > 0:
            return 0

        sources = [source for of_dataset in found for source in of_dataset]
        _, first_dataset = datasets[0]
        report = summary.summarise(
            sources,
            limit=first_dataset.encoder.limit,
            is_deep=arguments.deep,
            steps=steps.per_epoch if steps else 0,
            ranks=arguments.ranks,
            why_it_stops=forecast.why_run_stops(dry_run, steps, found, ranks, workers),
        )
        if arguments.html:
            longest = list(examples.longest_rows(first_dataset, found[0], workers))
            arguments.html.write_text(page.render_page(report, summary.all_lengths(sources), longest), "utf-8")
        if arguments.ledger:
            arguments.ledger.write_text("")
            for source in sources:
                append_lines(arguments.ledger, source.entries, split=source.split)
    print(json.dumps(report, indent=2) if arguments.json else printable("\n".join(words.for_terminal(report))))
    return int(report["skipped"] > 0)


def _require_harmless(path: Path | None, suffixes: tuple[str, ...]) -> None:
    """A slip on the command line must neither waste the whole pass nor overwrite a dataset."""
    if not path:
        return
    if not os.access(path.parent, os.W_OK) or path.is_dir():
        raise StreamError(f"{path} cannot be written. Give a file in a folder that exists.")
    if path.exists() and path.suffix.lower() not in suffixes:
        with path.open("rb") as file:
            line = file.readline(2**20)
        if line and not (line.startswith(b'{"source": ') and b'"action": ' in line):
            raise StreamError(f"{path} exists, and is no earlier report. Give another name, or remove it.")


def _gathered(found: list[list["SourceStats"]], processes: int) -> list[list["SourceStats"]]:
    """Under torchrun, each process has checked a share of the rows."""
    if processes == 1:
        return found
    import torch.distributed as dist

    dist.init_process_group("gloo", timeout=timedelta(days=1))
    shares = [found] * processes
    dist.all_gather_object(shares, found)
    dist.destroy_process_group()
    for share in shares[1:]:
        for sources, others in zip(shares[0], share, strict=True):
            for source, other in zip(sources, others, strict=True):
                source.add(other)
    return shares[0]
