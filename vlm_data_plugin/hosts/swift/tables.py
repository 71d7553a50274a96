"""A dataset's name as ms-swift understands it, and its table as ms-swift loads it.

What `swift export --to_cached_dataset` writes: rows in the standard form, each with its length.
"""

import os
from dataclasses import replace
from typing import Any

from datasets import Dataset, load_from_disk

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.swift.versions import SftArguments, load_table
from vlm_data_plugin.hosts.swift.versions import dataset as host

# These give one row for each record. Any other may drop or split records, or need the whole table.
_ONE_TO_ONE = (host.AutoPreprocessor, host.AlpacaPreprocessor, host.MessagesPreprocessor, host.ResponsePreprocessor)


class HostDataset:
    """One dataset as ms-swift resolves its name. Nothing is loaded until `records` or `preprocessed` is called.

    `meta` is its registration, and `place` its syntax with a registered name replaced by the path or id.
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
        """Whether its preprocessor can be run on one record at a time."""
        preprocessor = self.meta.preprocess_func
        return (
            all(subset.preprocess_func is None for subset in self.meta.subsets)
            and len(self._syntax.subsets) <= 1
            and type(preprocessor) in _ONE_TO_ONE
            and getattr(preprocessor, "dataset_sample", None) is None
        )

    def records(self) -> Dataset:
        """The table with all its columns, before preprocessing."""
        return load_table(self.place, self.meta, self._options, _with_images_undecoded)

    def preprocessed(self) -> Dataset:
        """The table in the standard form, after ms-swift has gone through all of it."""
        syntax = self._syntax
        hub = {True: "hf::", False: "ms::", None: ""}[syntax.use_hf]
        name = hub + syntax.dataset + (f":{'/'.join(syntax.subsets)}" if syntax.subsets else "")
        return host.load_dataset([name], **self._options)[0]


def parse_name(name: str) -> host.DatasetSyntax:
    """As the user listed it, such as `train.jsonl#500`. Unlike ms-swift, it takes a URL too."""
    if "://" not in name:
        return host.DatasetSyntax.parse(name)
    url, _, sample = name.partition("#")  # ms-swift would take the URL's colon for the start of a subset
    return host.DatasetSyntax(url, dataset_sample=int(sample) if sample else None)


def _with_images_undecoded(table: Dataset, **_: Any) -> Dataset:
    """As the preprocessor leaves a column of single images. Decoding would apply EXIF rotation."""
    for name, feature in table.features.items():
        if type(feature).__name__ == "Image":
            table = table.cast_column(name, type(feature)(decode=False))
    return table


def cached_names(args: SftArguments) -> list[str]:
    return [*args.cached_dataset, *args.cached_val_dataset]


def parse_cached_name(name: str) -> host.DatasetSyntax:
    """A folder, perhaps with `#N`."""
    path, _, sample = name.rpartition("#")
    if os.path.exists(name) or not sample.isdigit():
        return host.DatasetSyntax(name)
    return host.DatasetSyntax(path, dataset_sample=int(sample))


def load_cached(path: str) -> Dataset:
    """Without the lengths, which hold only for the template and the pixel limits that they were counted with."""
    if not os.path.isfile(os.path.join(path, "state.json")):
        raise StreamError(f"{path} is no cached dataset. Give the `train` or `val` folder that `swift export` wrote.")
    table = load_from_disk(path)
    if "messages" not in table.column_names:
        raise StreamError(
            f"{path} holds tokens and no messages, as after an export with --truncation_strategy split. "
            "Export it without that, or train without vlm-stream."
        )
    return table.remove_columns([name for name in ("length", "lengths") if name in table.column_names])
