"""Load every row with the code that training uses, and report which rows would be fitted or skipped."""

import argparse
import json
import os
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from vlm_data_plugin.cli.config_arguments import add_config_arguments, described_run, positive
from vlm_data_plugin.cli.output_folders import require_safe_to_write
from vlm_data_plugin.log import printable

if TYPE_CHECKING:
    from vlm_data_plugin.report.source_stats import SourceStats


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `vlm-stream check` to its parser."""
    add_config_arguments(parser)
    parser.add_argument("--deep", action="store_true", help="decode every image instead of reading only its header")
    parser.add_argument("--sample", type=positive, metavar="N", help="estimate from N random rows of each source")
    parser.add_argument("--verbose", action="store_true", help="also print the lengths, the steps and skipped rows")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the report as an HTML page")
    parser.add_argument("--ledger", type=Path, metavar="FILE", help="also write a line for each fitted or skipped row")


def run(arguments: argparse.Namespace) -> int:
    """Checks the rows and prints the report. Returns 1 if any row would be skipped, and otherwise 0."""
    if arguments.html:
        require_safe_to_write(arguments.html, replaceable_suffixes=(".html", ".htm"))
    if arguments.ledger:
        require_safe_to_write(arguments.ledger)
    process = int(os.environ.get("RANK", "0"))
    processes = int(os.environ.get("WORLD_SIZE", "1"))

    with described_run(arguments) as spec:
        from vlm_data_plugin.loader.selfcheck import choose_decoding
        from vlm_data_plugin.plan.planner import Measuring
        from vlm_data_plugin.report import balance, examples, forecast, page, summary, words
        from vlm_data_plugin.report.host_scale import host_scales
        from vlm_data_plugin.report.source_stats import Inspection, all_rows
        from vlm_data_plugin.report.steps import Steps
        from vlm_data_plugin.workers.cpus import default_workers

        workers = arguments.workers or default_workers()
        ranks = max(arguments.ranks, spec.peers)
        datasets = spec.datasets()
        if arguments.deep:  # decode as training does, so that training later finds the video frames in the cache
            for _, dataset in datasets:
                choose_decoding(dataset, spec.collate)
        steps = Steps(spec, spec.training, ranks, workers) if spec.training else None
        inspection = Inspection(
            collate=spec.collate if arguments.deep else None,
            sample=arguments.sample,
            workers=workers,
            keeps_entries=bool(arguments.ledger),
            process=process,
            processes=processes,
        )
        keeps_lengths = bool(steps and steps.planner.measuring is Measuring.OWN_ROWS)
        by_dataset = [inspection.of(dataset, split, keeps_lengths and split == "train") for split, dataset in datasets]
        if processes > 1:
            by_dataset = _gather(by_dataset, processes)
        if process > 0:
            return 0

        for (_, dataset), of_dataset in zip(datasets, by_dataset, strict=True):
            if any(source.images for source in of_dataset):
                for source, scales in zip(
                    of_dataset, host_scales(all_rows(dataset), spec.collate, workers), strict=True
                ):
                    source.host_scales = scales
        sources = [source for of_dataset in by_dataset for source in of_dataset]
        _, first_dataset = datasets[0]
        report = summary.summarise(
            sources,
            limit=first_dataset.encoder.limit,
            is_deep=arguments.deep,
            steps=steps.per_epoch * steps.span if steps else 0,
            ranks=ranks,
            why_it_stops=forecast.why_run_stops(spec, steps, by_dataset, ranks, workers),
            useful_shares=balance.useful_shares(spec, steps, arguments.sample) if steps else None,
        )
        if arguments.html:
            longest = [
                example
                for (_, dataset), of_dataset in zip(datasets, by_dataset, strict=True)
                for example in examples.longest_rows(dataset, of_dataset, len(sources), workers)
            ]
            arguments.html.write_text(page.render_page(report, summary.all_lengths(sources), longest), "utf-8")
        if arguments.ledger:
            _write_ledger(arguments.ledger, sources)

    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        print(printable("\n".join(words.for_terminal(report, arguments.verbose))))
    return 1 if report["skipped"] > 0 else 0


def _gather(by_dataset: list[list["SourceStats"]], processes: int) -> list[list["SourceStats"]]:
    """Returns the sum of the statistics of all torchrun processes, each of which checked a part of the rows."""
    import torch.distributed as dist

    dist.init_process_group("gloo", timeout=timedelta(days=1))
    shares = [by_dataset] * processes  # the all-gather overwrites these items
    dist.all_gather_object(shares, by_dataset)
    dist.destroy_process_group()
    total = shares[0]
    for share in shares[1:]:
        for sources, others in zip(total, share, strict=True):
            for source, other in zip(sources, others, strict=True):
                source.add(other)
    return total


def _write_ledger(path: Path, sources: list["SourceStats"]) -> None:
    from vlm_data_plugin.loader.ledger import append_lines

    path.write_text("")
    for source in sources:
        append_lines(path, source.entries, split=source.split)
