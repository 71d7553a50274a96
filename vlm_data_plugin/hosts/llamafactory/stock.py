"""Runs LLaMA-Factory's own data path from a config to tensors, one row at a time, as the reference for `compare`."""

import glob
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import datasets
from llamafactory.data import loader
from llamafactory.data.parser import DatasetAttr
from llamafactory.hparams import parser

from vlm_data_plugin.config import YAML_PREFIX
from vlm_data_plugin.hosts.differences import LLAMAFACTORY, Difference
from vlm_data_plugin.hosts.flags import take
from vlm_data_plugin.hosts.llamafactory.offline import load_tools, read_settings
from vlm_data_plugin.hosts.llamafactory.patches import Patches
from vlm_data_plugin.hosts.llamafactory.settings import DROPPED
from vlm_data_plugin.hosts.stock import Stock, StockRow
from vlm_data_plugin.patching import assigned
from vlm_data_plugin.types import KINDS

_NO_CUTOFF = 2**40


class HostStock(Stock):
    """LLaMA-Factory's data path without the plugin, and with truncation and packing turned off.

    Args:
        words: The path of the config file, followed by any `key=value` overrides.
        scratch: A temporary folder that replaces the config's `output_dir`.
    """

    host = LLAMAFACTORY

    def __init__(self, words: Sequence[str], scratch: str) -> None:
        super().__init__()
        settings, _ = read_settings(words, scratch)
        _, settings = take(settings, lambda key: key.startswith(YAML_PREFIX) or key in DROPPED)
        self._model_args, data_args, self._args, finetuning_args, _ = parser._parse_train_args(settings)
        self._tools = load_tools(self._model_args, data_args, finetuning_args)
        self._collate = self._tools.collator()
        data_args.cutoff_len = _NO_CUTOFF
        data_args.packing = False
        data_args.preprocessing_num_workers = None
        self._data_args = data_args
        names = [*(data_args.dataset or ()), *(data_args.eval_dataset or ())]
        self._attributes = dict(zip(names, loader.get_dataset_list(names, data_args.dataset_dir), strict=True))

    def load(self, name: str) -> datasets.Dataset:
        attributes = replace(self._attributes[name], num_samples=None)
        is_sliced = "[" in (attributes.split or "")

        def load_dataset(stock: Callable[..., Any], data_files: list[str] | None, **settings: Any) -> Any:
            """Passes stock the files in the plugin's order, because the order of a folder listing is arbitrary."""
            files = data_files
            if files:
                visible = [file for file in files if not os.path.basename(file).startswith(".")]
                files = [glob.escape(file) for file in (visible if is_sliced else sorted(visible))]
            if files != data_files:
                self.found.differences.add(Difference.FOLDER_FILES)
            return stock(data_files=files, **settings)

        with assigned(self._data_args, "max_samples", None), Patches.LOAD_DATASET.wrapped(load_dataset):
            table = self._unconverted(attributes)
        if is_sliced and attributes.load_from == "cloud_file":
            self.found.differences.add(Difference.CLOUD_SPLIT)
            slices = datasets.ReadInstruction.from_spec(attributes.split).to_absolute({"train": len(table)})
            return table.select([row for each in slices for row in range(each.from_, each.to)])
        return table

    def split(self, numbers: Mapping[str, datasets.Dataset]) -> None:
        data_args, found = self._data_args, self.found

        def sampled(name: str) -> datasets.Dataset:
            with Patches.LOAD_DATASET.replaced(lambda **_: numbers[name]):
                table = self._unconverted(replace(self._attributes[name], load_from="hf_hub"))
            return table.add_column("name", [name] * len(table))

        def joined(names: Sequence[str] | None) -> datasets.Dataset | None:
            if not names:
                return None
            return datasets.concatenate_datasets([sampled(name) for name in dict.fromkeys(names)])

        training, evaluation = joined(data_args.dataset), joined(data_args.eval_dataset)
        splits = loader.split_dataset(training, evaluation, data_args, self._args.seed)
        for split, tables in zip(("train", "eval"), splits, strict=True):
            for table in tables.values():
                columns = table.to_dict()
                for name, row in zip(columns["name"], columns["row"], strict=True):
                    found.rows.setdefault((split, name), []).append(row)
        found.holds_out = data_args.val_size > 1e-6
        found.sampled = {name for name, each in self._attributes.items() if each.num_samples or found.holds_out}
        if data_args.mix_strategy != "concat":
            found.differences.add(Difference.MIXING)

    def encode(self, name: str, table: datasets.Dataset, is_evaluation: bool, found: StockRow) -> None:
        columns = loader.align_dataset(table, self._attributes[name], self._data_args, self._args)[:]
        found.messages = [*columns["_prompt"][0], *columns["_response"][0]]
        found.media = {kind: len(columns[f"_{kind}s"][0] or ()) for kind in KINDS}
        template, tokenizer, processor, stage = self._tools
        generates = is_evaluation and self._args.predict_with_generate
        host = loader._get_dataset_processor(self._data_args, stage, template, tokenizer, processor, generates)
        encoded = host.preprocess_dataset(columns)
        if not encoded:
            raise ValueError("LLaMA-Factory drops the row as an invalid example.")
        found.batch = dict(self._collate([{key: values[0] for key, values in encoded.items()}]))

    def _unconverted(self, attributes: DatasetAttr) -> datasets.Dataset:
        """Returns the host's table of a dataset, with the records in their original format."""
        with Patches.ALIGN_DATASET.replaced(lambda table, *args, **kwargs: table):
            return loader._load_single_dataset(attributes, self._model_args, self._data_args, self._args)
