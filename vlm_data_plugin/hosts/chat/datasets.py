"""Opens and scans lazy datasets for a user's own training script."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from vlm_data_plugin.config import Config, read_config
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.chat.rows import ChatReader, Samples
from vlm_data_plugin.hosts.per_dataset import options_by_dataset
from vlm_data_plugin.loader.scanner import scan_rows
from vlm_data_plugin.loader.work import RowVisitor
from vlm_data_plugin.log import logger, show_messages
from vlm_data_plugin.media.finding import MediaFinder
from vlm_data_plugin.media.frame_cache import FrameCache
from vlm_data_plugin.protocols import Encoder, Source
from vlm_data_plugin.rows.component import MixtureComponent, all_rows_of, sharing_the_cache
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.row_loader import LoadOptions
from vlm_data_plugin.sampling.phases import Strategy
from vlm_data_plugin.sources.files import Files, files_at
from vlm_data_plugin.sources.table import Table
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.storage.remote import redact
from vlm_data_plugin.types import Features, Record
from vlm_data_plugin.workers.cpus import default_workers

T = TypeVar("T")
Address = str | os.PathLike[str]
Data = Any  # an `Address` or a `datasets.Dataset`


def open_dataset(
    data: Data | Sequence[Data],
    encoder: Encoder,
    *,
    shares: Sequence[float] | None = None,
    shuffle: bool = True,
    seed: int = 42,
    media_dir: Address = "",
    convert: Callable[[Record], Record] = dict,
    config: Config | None = None,
) -> LazyDataset:
    """Opens one or more sources of conversations, and mixes them into one lazy dataset.

    A record has `messages` or `conversations`, or else a `prompt` and a `completion`. docs/api.md describes these
    forms. A few records of each source are read at once, to check that their media can be found.

    Args:
        data: A file, a folder, a URL or a Hugging Face `Dataset`, or a sequence of these. Files may be JSON, JSONL,
            parquet or tar. A `Dataset` is named by its index in the sequence, as in "dataset 0".
        encoder: Converts each row to model input. Use a `ChatEncoder`, or your own subclass of `Encoder`.
        shares: Each source's share of an epoch. The epoch ends when one source runs out of rows. With None, an epoch
            has every row once.
        shuffle: Whether the rows are shuffled in each epoch.
        seed: Determines the order of the rows, and seeds any random choices in encoding them.
        media_dir: The folder that relative media paths start from. The annotation file's folder is tried next.
        convert: Converts one of your records to one of the forms above.
        config: The plugin's options. With None, they are read from environment variables. A `Config` that you pass
            takes nothing from the environment.

    Returns:
        A dataset that has a length, and can be a trainer's `train_dataset` or `eval_dataset`.

    Raises:
        StreamError: If `encoder` is not an `Encoder`, a source cannot be opened, `shares` or an option is invalid, or
            there are no rows. Also if the records that were checked have missing media or an unread media column.
    """
    if not hasattr(encoder, "pack_length"):
        raise StreamError(
            f"A {type(encoder).__name__} is not an Encoder. For a processor, use ChatEncoder(processor, max_length)."
        )
    config = config or read_config()
    show_messages(config.log_level)
    cache = Cache(config.cache_dir, config.cache_bytes)
    is_chat_encoder = hasattr(encoder, "_frame_cache")  # `isinstance` would need ChatEncoder, which imports torch
    if hasattr(encoder, "_frame_cache"):
        encoder._frame_cache = FrameCache.of(config)
    items = [data] if isinstance(data, str | os.PathLike) or is_table(data) else list(data)
    names = [f"dataset {index}" if is_table(item) else str(item) for index, item in enumerate(items)]
    options = options_by_dataset(config, {name: [name] for name in names}, lists_all=False)
    components = []
    for name, item in zip(names, items, strict=True):
        source = ScriptsTable(item, name) if is_table(item) else _open_files(name, cache)
        rows, own_config = all_rows_of(source), config.overridden(options[name])
        finder = MediaFinder(cache)
        samples = Samples(finder, os.fspath(media_dir))
        reader = ChatReader(finder, os.fspath(media_dir), convert, own_config, reads_all_media=is_chat_encoder)
        component = MixtureComponent(
            redact(name), source, reader, rows, options[name], sample_format=samples, witnesses=finder.witnesses
        ).with_functions(config)
        component.require_media(config, "Set media_dir to the folder that the paths start from.")
        components.append(component)
    strategy: Strategy = "under" if shares else "concat"
    return LazyDataset(
        sharing_the_cache(components), encoder, config, seed=seed, shuffle=shuffle, strategy=strategy, weights=shares
    )


def _open_files(address: str, cache: Cache) -> Source:
    files = files_at(address)
    if not files:
        raise StreamError(f"{redact(address)} is not a JSON, JSONL, parquet or tar file, nor a folder of them.")
    return Files(files, cache, parses_json=False)  # `convert` may parse columns of JSON text itself


def scan(dataset: LazyDataset, function: Callable[[Features], T], *, workers: int | None = None) -> Iterator[T]:
    """Yields `function(features)` for every row of `dataset`, once and in the order of the files.

    Rows are fitted to the length limit as in training, but no transform is applied. An unusable row is logged and left
    out.

    Args:
        dataset: A dataset from `open_dataset`.
        function: Takes the features of one row. It runs in the worker processes, which send its result back.
        workers: The maximum number of worker processes. With None, the number is chosen from the available CPUs.
    """
    rows = dataset.each_row_once()
    visitor = RowVisitor(rows, lambda sample: function(sample.features), LoadOptions(transform=False))
    for outcome, result in scan_rows(visitor, range(len(rows)), workers or default_workers()):
        if outcome.tokens:
            yield result
        else:
            logger.warning(f"Skipped {outcome.entry}")


def is_table(data: object) -> bool:
    """Returns whether `data` is a Hugging Face `Dataset`.

    Raises:
        StreamError: If `data` is a dictionary of splits or an `IterableDataset`.
    """
    library = sys.modules.get("datasets")  # a script that has such an object has already imported the library
    if library and isinstance(data, library.DatasetDict | library.IterableDatasetDict):
        raise StreamError(f"This is a dictionary of splits ({', '.join(data)}). Pass one of the splits.")
    if library and isinstance(data, library.IterableDataset):
        raise StreamError("An IterableDataset has no random access. Load it without `streaming`, or pass its files.")
    return bool(library and isinstance(data, library.Dataset))


class ScriptsTable(Table):
    """A script's Hugging Face `Dataset` as a source. Records are read as the script sees them, after `with_transform`.

    Arrow adds to each dictionary in a column the keys of all the other dictionaries, with null values. `read` removes
    the null values again.
    """

    def __init__(self, dataset: Any, name: str) -> None:
        super().__init__(dataset, name, keeps_transform=True)
        self._padded = [column for column, feature in dataset.features.items() if "Json" not in repr(feature)]

    def read(self, row: int) -> Record:
        record = super().read(row)
        return record | {column: _without_nulls(record[column]) for column in self._padded if column in record}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
