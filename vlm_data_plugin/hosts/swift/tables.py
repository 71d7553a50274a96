"""Parses dataset names and loads dataset tables as ms-swift does.

This includes cached datasets, which `swift export --to_cached_dataset` writes. A cached dataset holds rows in the
standard format, each with its length.
"""

import os
from dataclasses import replace
from typing import Any

from datasets import Dataset, load_from_disk

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.swift.versions import SftArguments, load_table
from vlm_data_plugin.hosts.swift.versions import dataset as host

# These preprocessors return one row for each record. Any other may drop or split records, or need the whole table.
_ONE_TO_ONE = (host.AutoPreprocessor, host.AlpacaPreprocessor, host.MessagesPreprocessor, host.ResponsePreprocessor)


class HostDataset:
    """One dataset, resolved from its name as ms-swift does it.

    Nothing is loaded until `records` or `preprocessed` is called.

    Attributes:
        meta: The dataset's registration in ms-swift.
        place: The parsed name, with a registered name replaced by the dataset's path or hub ID.
    """

    def __init__(self, syntax: host.DatasetSyntax, args: SftArguments) -> None:
        use_hf = args.use_hf if syntax.use_hf is None else syntax.use_hf
        self._syntax = self.place = syntax
        self._options = args.get_dataset_kwargs() | {"interleave_prob": None, "use_hf": use_hf}
        self.meta = host.DATASET_MAPPING.get(syntax.dataset)
        if self.meta:
            if syntax.use_hf is None and self.meta.dataset_path:
                path_or_id = self.meta.dataset_path
            else:
                path_or_id = self.meta.hf_dataset_id if use_hf else self.meta.ms_dataset_id
            self.place = replace(syntax, dataset=path_or_id)
        else:
            self.meta = syntax.get_dataset_meta(use_hf)

    @property
    def is_row_by_row(self) -> bool:
        """Whether the dataset's preprocessor can run on one record at a time."""
        preprocessor = self.meta.preprocess_func
        return (
            all(subset.preprocess_func is None for subset in self.meta.subsets)
            and len(self._syntax.subsets) <= 1
            and type(preprocessor) in _ONE_TO_ONE
            and getattr(preprocessor, "dataset_sample", None) is None
        )

    def records(self) -> Dataset:
        """Loads the table with all its columns, without preprocessing."""
        return load_table(self.place, self.meta, self._options, _with_images_undecoded)

    def preprocessed(self) -> Dataset:
        """Loads the table in the standard format. ms-swift preprocesses every record before this method returns."""
        syntax = self._syntax
        hub = {True: "hf::", False: "ms::", None: ""}[syntax.use_hf]
        name = hub + syntax.dataset + (f":{'/'.join(syntax.subsets)}" if syntax.subsets else "")
        return host.load_dataset([name], **self._options)[0]


def parse_name(name: str) -> host.DatasetSyntax:
    """Parses a dataset name such as `train.jsonl#500`. Unlike ms-swift's parser, this function accepts a URL too."""
    if "://" not in name:
        return host.DatasetSyntax.parse(name)
    url, _, sample = name.partition("#")  # ms-swift would read the URL's colon as the start of a subset name
    return host.DatasetSyntax(url, dataset_sample=int(sample) if sample else None)


def _with_images_undecoded(table: Dataset, **_: Any) -> Dataset:
    """Returns the table with decoding turned off for each column of single images.

    ms-swift's preprocessor leaves such columns undecoded too. Decoding would apply the EXIF rotation.
    """
    for name, feature in table.features.items():
        if type(feature).__name__ == "Image":
            table = table.cast_column(name, type(feature)(decode=False))
    return table


def cached_names(args: SftArguments) -> list[str]:
    """Returns the names in `--cached_dataset` and `--cached_val_dataset`."""
    return [*args.cached_dataset, *args.cached_val_dataset]


def parse_cached_name(name: str) -> host.DatasetSyntax:
    """Parses the name of a cached dataset, which is a folder with an optional `#N` sample size."""
    path, _, sample = name.rpartition("#")
    if os.path.exists(name) or not sample.isdigit():
        return host.DatasetSyntax(name)
    return host.DatasetSyntax(path, dataset_sample=int(sample))


def load_cached(path: str) -> Dataset:
    """Loads a cached dataset without its stored lengths.

    The lengths are valid only for the template and the pixel limits that the export used.

    Raises:
        StreamError: If `path` is not a cached dataset, or the dataset holds tokens instead of messages.
    """
    if not os.path.isfile(os.path.join(path, "state.json")):
        raise StreamError(
            f"{path} is not a cached dataset. Give the `train` or `val` folder that `swift export` wrote."
        )
    table = load_from_disk(path)
    if "messages" not in table.column_names:
        raise StreamError(
            f"{path} holds tokens and no messages, as after an export with --truncation_strategy split. "
            "Export the dataset again without that flag, or train without vlm-stream."
        )
    return table.remove_columns([name for name in ("length", "lengths") if name in table.column_names])
