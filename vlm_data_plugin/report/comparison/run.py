"""Compares the splits of a run, and then a sample of each source's rows."""

from dataclasses import replace

from tqdm import tqdm

from vlm_data_plugin.config import MediaLimits
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.spec import RunSpec
from vlm_data_plugin.hosts.stock import StockProcess
from vlm_data_plugin.loader.selfcheck import choose_decoding
from vlm_data_plugin.log import logger
from vlm_data_plugin.report.comparison.findings import Findings, SourceFindings, not_compared
from vlm_data_plugin.report.comparison.rows import RowComparison
from vlm_data_plugin.report.comparison.splits import split_differences, split_problems
from vlm_data_plugin.report.source_stats import all_rows, sampled_positions
from vlm_data_plugin.rows.dataset import LazyDataset


def compare(spec: RunSpec, stock: StockProcess, sample: int) -> Findings:
    """Compares the splits of a run with stock's, and then up to `sample` random rows of each source.

    Raises:
        StreamError: If no difference was found but no row could be compared either, because that proves nothing.
    """
    if spec.schedule.generation or spec.data.encoder.borrows_answers:
        raise StreamError(
            "`compare` does not take GRPO, GKD or KTO, whose batches depend on generated or borrowed answers. "
            "Use `check` and `preview`."
        )
    datasets = spec.datasets()
    components = [(split, component) for split, dataset in datasets for component in dataset.components]
    splits = stock.splits({component.key: len(component.source) for _, component in components})
    findings = Findings(
        split_problems=list(split_problems(components, splits)),
        examples=dict.fromkeys(split_differences(components, splits), ""),
    )
    for split, dataset in datasets:
        rows = all_rows(_as_in_stock(dataset))
        choose_decoding(rows, spec.collate)
        comparison = RowComparison(rows, split == "eval", spec.collate, spec.tokenizer, stock)
        sources = [SourceFindings(component.name, split, len(component.subset)) for component in rows.components]
        findings.sources += sources
        for position in tqdm(sampled_positions(rows, sample), f"Comparing {split} rows", delay=1):
            row = rows.sampler.row_at(0, position)
            stock_error = splits.unreadable.get(rows.components[row.component].key)
            if rows.components[row.component].convert:
                verdict = not_compared("it does not have the option convert.")
            elif stock_error:
                verdict = not_compared(f"it cannot load the dataset. {stock_error}")
            else:
                verdict = comparison.verdict(position)
            findings.count(sources[row.component], rows.locate(row), verdict)

    if findings.agrees and not findings.compared:
        reasons = [source.first_not_compared or source.first_unusable for source in findings.sources]
        reasons += findings.examples.values()
        why = next((reason for reason in reasons if reason), "")
        raise StreamError(f"No row is usable both with and without the plugin, so there is nothing to compare. {why}")
    return findings


def _as_in_stock(dataset: LazyDataset) -> LazyDataset:
    """Returns the dataset without its transforms, filters and per-dataset media limits, which stock does not have."""
    for component, config in zip(dataset.components, dataset.configs, strict=True):
        functions = [name for name in ("transform", "filter") if getattr(config, name) is not None]
        names = [*MediaLimits.among(component.options).given(), *functions]
        if names:
            logger.warning(f"{component.name} is compared without its {', '.join(names)}, which only the plugin has.")
    plain = [replace(each, dropped=None) for each in dataset.components]
    return dataset.with_components([each.without("transform", *MediaLimits._fields) for each in plain])
