"""Lazy datasets for a script of one's own.

A Hugging Face `Dataset`, as a source for `open_dataset`.
"""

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
from vlm_data_plugin.rows.component import MixtureComponent, all_rows_of
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.row_loader import LoadOptions
from vlm_data_plugin.sampling.mixture import Strategy
from vlm_data_plugin.sources.files import Files, files_at
from vlm_data_plugin.sources.table import Table
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.storage.remote import redact
from vlm_data_plugin.types import Features, Record
from vlm_data_plugin.workers.cpus import default_workers

T = TypeVar("T")
Address = str | os.PathLike[str]
Data = Any  # an Address, or a `datasets.Dataset`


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
    """Files, folders, URLs or Hugging Face datasets of conversations, mixed. docs/api.md describes each argument."""
    if not hasattr(encoder, "pack_length"):
        raise StreamError(
            f"A {type(encoder).__name__} is no Encoder. For a processor, use ChatEncoder(processor, max_length)."
        )
    config = config or read_config()
    show_messages(config.log_level)
    cache = Cache(config.cache_dir, config.cache_bytes)
    is_chat_encoder = hasattr(encoder, "_frame_cache")  # that class takes torch to import
    if hasattr(encoder, "_frame_cache"):
        encoder._frame_cache = FrameCache.of(config)
    finder = MediaFinder(cache)
    samples = Samples(finder, os.fspath(media_dir))
    items = [data] if isinstance(data, str | os.PathLike) or is_table(data) else list(data)
    names = [f"dataset {place}" if is_table(item) else str(item) for place, item in enumerate(items)]
    options = options_by_dataset(config, {name: [name] for name in names}, lists_all=False)
    components = []
    for name, item in zip(names, items, strict=True):
        source = ScriptsTable(item, name) if is_table(item) else _open_files(name, cache)
        rows, own_config = all_rows_of(source), config.overridden(options[name])
        reader = ChatReader(finder, os.fspath(media_dir), convert, own_config, reads_all_media=is_chat_encoder)
        component = MixtureComponent(redact(name), source, reader, rows, options[name], sample_format=samples)
        component.require_media(config, "Set media_dir to the folder that the paths start from.")
        components.append(component)
    strategy: Strategy = "under" if shares else "concat"
    return LazyDataset(components, encoder, config, seed=seed, shuffle=shuffle, strategy=strategy, weights=shares)


def _open_files(address: str, cache: Cache) -> Source:
    files = files_at(address)
    if not files:
        raise StreamError(f"{redact(address)} is not a JSON, JSONL, parquet or tar file, nor a folder of them.")
    return Files(files, cache, parses_json=False)  # `convert` may do that itself


def scan(dataset: LazyDataset, function: Callable[[Features], T], *, workers: int | None = None) -> Iterator[T]:
    """What `function` makes of each row, once and in the order of the files. It runs in the workers.

    Rows are fitted as in training, but not transformed. An unusable one is logged and left out.
    """
    rows = dataset.each_row_once()
    visitor = RowVisitor(rows, lambda sample: function(sample.features), LoadOptions(transform=False))
    for outcome, result in scan_rows(visitor, range(len(rows)), workers or default_workers()):
        if outcome.tokens:
            yield result
        else:
            logger.warning(f"Skipped {outcome.entry}")


def is_table(data: object) -> bool:
    """Raises StreamError for the other classes of `datasets`, which a script that has one has imported."""
    library = sys.modules.get("datasets")
    if library and isinstance(data, library.DatasetDict | library.IterableDatasetDict):
        raise StreamError(f"This is a dictionary of splits ({', '.join(data)}). Give one of them.")
    if library and isinstance(data, library.IterableDataset):
        raise StreamError("An IterableDataset has no random access. Load it without `streaming`, or give its files.")
    return bool(library and isinstance(data, library.Dataset))


class ScriptsTable(Table):
    """Gives the rows that the script itself would get, through any `with_transform`.

    Arrow gives each dictionary of a column the keys of all the others, as nulls. Those are left out again.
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
