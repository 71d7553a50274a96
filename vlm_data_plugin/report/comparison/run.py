"""Compares the splits of a run, and then a sample of each source's rows."""

from tqdm import tqdm

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.differences import Difference
from vlm_data_plugin.hosts.dry_run import DryRun
from vlm_data_plugin.hosts.stock import StockProcess
from vlm_data_plugin.loader.selfcheck import choose_decoding
from vlm_data_plugin.report.comparison.findings import Findings, SourceFindings, Verdict
from vlm_data_plugin.report.comparison.rows import RowComparison
from vlm_data_plugin.report.comparison.splits import split_differences, split_problems
from vlm_data_plugin.report.source_stats import all_rows, sampled_positions


def compare(dry_run: DryRun, stock: StockProcess, sample: int) -> Findings:
    """Raises if stock can use none of the rows, since that would prove nothing."""
    datasets = dry_run.datasets()
    parts = [(split, part) for split, dataset in datasets for part in dataset.components]
    splits = stock.splits({part.key: len(part.source) for _, part in parts})
    findings = Findings(split_problems=list(split_problems(parts, splits)))
    findings.examples = dict.fromkeys(split_differences(parts, splits), "")
    for split, dataset in datasets:
        choose_decoding(dataset, dry_run.collate)
        rows = all_rows(dataset)
        comparison = RowComparison(rows, split == "eval", dry_run.collate, dry_run.tokenizer, stock)
        sources = [SourceFindings(part.name, split, len(part.subset)) for part in rows.components]
        findings.sources += sources
        for position in tqdm(sampled_positions(rows, sample), f"Comparing {split} rows", delay=1):
            row = rows.sampler.row_at(0, position)
            if error := splits.unreadable.get(rows.components[row.component].key):
                verdict = Verdict("different on purpose", Difference.UNTIDY_DATASET, "", f"stock fails: {error}", False)
            else:
                verdict = comparison.verdict(position)
            findings.count(sources[row.component], rows.locate(row), verdict)
    if findings.agrees and not findings.compared:
        why = next(filter(None, [*findings.examples.values(), *(each.first_unusable for each in findings.sources)]), "")
        raise StreamError(f"No row is usable both by stock and here, so there is nothing to compare. {why}")
    return findings
