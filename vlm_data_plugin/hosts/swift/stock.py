"""Runs ms-swift's own data path from flags to tensors, one row at a time, as the reference for `compare`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from datasets import Dataset

from vlm_data_plugin.hosts.differences import SWIFT, Difference
from vlm_data_plugin.hosts.flags import scan_flags, take
from vlm_data_plugin.hosts.stock import Stock, StockRow
from vlm_data_plugin.hosts.swift.hook import REGISTER_FILE
from vlm_data_plugin.hosts.swift.offline import collator_of, load_template, parse_flags
from vlm_data_plugin.hosts.swift.tables import HostDataset, cached_names, load_cached, parse_cached_name, parse_name
from vlm_data_plugin.hosts.swift.versions import IS_3, generates_to_evaluate, preprocess_table
from vlm_data_plugin.hosts.swift.versions import dataset as host
from vlm_data_plugin.types import KINDS

_REGISTER_FLAGS = ("custom_register_path", "external_plugins")


class HostStock(Stock):
    """ms-swift's data path without the plugin, and with truncation turned off.

    Args:
        words: The subcommand, such as `sft`, followed by its flags.
        scratch: A temporary folder that replaces `--output_dir`.
    """

    host = SWIFT

    def __init__(self, words: Sequence[str], scratch: str) -> None:
        super().__init__()
        _, flags = take(_without_the_plugin(words), lambda key: key in ("streaming", "lazy_tokenize"))
        self._args, _ = parse_flags(flags, scratch)
        self._template = template = load_template(self._args)
        template.max_length = None
        template.random_state = np.random  # seeded for each row; the reranker samples documents with it
        if self._args.packing:
            template.packing = template.padding_free = True
        self._datasets: dict[str, HostDataset] = {}

    def load(self, name: str) -> Dataset:
        if name in cached_names(self._args):
            return load_cached(parse_cached_name(name).dataset)
        if "://" in name:
            raise ValueError("ms-swift cannot read a dataset from a URL.")
        self._datasets[name] = dataset = HostDataset(parse_name(name), self._args)
        return dataset.records() if dataset.is_row_by_row else dataset.preprocessed()

    def split(self, numbers: Mapping[str, Dataset]) -> None:
        args, found = self._args, self.found
        lists = (
            (args.cached_dataset, 0, args.dataset_shuffle),
            (args.cached_val_dataset, 1, args.dataset_shuffle),
            (args.dataset, args.split_dataset_ratio, args.dataset_shuffle),
            (args.val_dataset, 1, args.val_dataset_shuffle),
        )
        for names, ratio, shuffle in lists:
            for name in names:
                if name not in numbers:
                    continue
                sample = (parse_cached_name if name in cached_names(args) else parse_name)(name).dataset_sample
                tables = host.loader.DatasetLoader.post_process(
                    numbers[name],
                    dataset_sample=sample,
                    split_dataset_ratio=ratio,
                    shuffle=shuffle,
                    random_state=np.random.RandomState(args.data_seed),
                )
                for split, table in zip(("train", "eval"), tables, strict=True):
                    if table is not None:
                        found.rows.setdefault((split, name), []).extend(table.to_dict()["row"])
                if shuffle and (sample or (args.split_dataset_ratio and name in args.dataset)):
                    found.sampled.add(name)
        found.holds_out = bool(args.dataset and args.split_dataset_ratio)
        if args.interleave_prob:
            found.differences.add(Difference.MIXING)

    def encode(self, name: str, table: Dataset, is_evaluation: bool, found: StockRow) -> None:
        dataset = self._datasets.get(name)  # None for a cached dataset, whose rows are already preprocessed
        if dataset and dataset.is_row_by_row:
            table = preprocess_table(table, dataset.meta, self._args)
        if not len(table):
            raise ValueError("ms-swift drops this row.")
        row = table[0]
        if dataset and not IS_3:
            row["dataset"] = dataset.place.dataset  # ms-swift's `load_dataset` adds this column too
        found.messages = row["messages"]
        found.media = {kind: len(row.get(f"{kind}s") or ()) for kind in KINDS}
        if not (is_evaluation and generates_to_evaluate(self._args)):
            row = self._template.encode(row, return_length=True)
        found.batch = collator_of(self._template, self._args)([row])


def _without_the_plugin(words: Sequence[str]) -> list[str]:
    """Returns the command without the plugin's register file.

    Other files under the same flags are kept, since those files may register models and datasets.
    """
    kept = []
    for flag in scan_flags(words):
        files = [value for value in flag.values if Path(value).name != REGISTER_FILE]
        if flag.name not in _REGISTER_FLAGS:
            kept += flag.words
        elif files:
            kept += [f"--{flag.name}", *files]
    return kept
