"""What `swift export --to_cached_dataset` writes: rows in the standard form, each with its length."""

import os

from datasets import Dataset, load_from_disk

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.swift.versions import SftArguments
from vlm_data_plugin.hosts.swift.versions import dataset as host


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
