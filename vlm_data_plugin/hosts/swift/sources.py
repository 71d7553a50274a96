"""Opens the records of an ms-swift dataset.

Files are read in place if that produces the same rows as ms-swift. Otherwise the records come from the table that
ms-swift loads.
"""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from datasets.data_files import get_data_patterns, resolve_pattern
from datasets.load import infer_module_for_data_files_list

from vlm_data_plugin.errors import BadRow, StreamError
from vlm_data_plugin.hosts.settings import refuse_download, warn_of_unknown
from vlm_data_plugin.hosts.swift.settings import REGISTRATION
from vlm_data_plugin.hosts.swift.tables import HostDataset
from vlm_data_plugin.hosts.swift.versions import SftArguments, has_own_loader
from vlm_data_plugin.hosts.swift.versions import dataset as host
from vlm_data_plugin.log import logger
from vlm_data_plugin.protocols import Source
from vlm_data_plugin.sources.files import Files, files_at
from vlm_data_plugin.sources.folders import announce_unused_files, data_files, is_media, is_readable, plain_data_files
from vlm_data_plugin.sources.table import Table
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.storage.remote import is_url, redact

# The extensions of the files that `datasets` reads in each format.
_EXTENSIONS = {
    "json": re.compile(r"\.(json|jsonl|ndjson)(\.(gz|zst|zstd|bz2|xz|lz4))?$", re.IGNORECASE),
    "parquet": re.compile(r"\.(parquet|geoparquet|gpq)$", re.IGNORECASE),
}
# `datasets` picks one of these loaders if media, text files or tar shards outnumber the annotation files in a folder.
# It then finds no conversations at all.
_NO_CONVERSATIONS = (None, "audiofolder", "imagefolder", "pdffolder", "text", "videofolder", "webdataset")
_FILE_COLUMN = re.compile(r"(.*_)?file_names?")


class Opened(NamedTuple):
    """The records of a dataset, and the preprocessing that the records still need.

    Attributes:
        source: The records.
        preprocessor: The preprocessor to run on each record, or None if ms-swift has already run it.
        listed_files: The files found for the dataset, including any that are not read.
        is_folder: Whether the dataset is a folder, and not a single file.
    """

    source: Source
    preprocessor: host.RowPreprocessor | None
    listed_files: Sequence[str] = ()
    is_folder: bool = False


def open_source(syntax: host.DatasetSyntax, args: SftArguments, cache: Cache, streaming: bool) -> Opened:
    """Opens a dataset, in place where possible and otherwise through ms-swift's table.

    Args:
        syntax: The parsed name of the dataset.
        args: ms-swift's arguments.
        cache: Stores the indexes of files that are read in place.
        streaming: Whether the user passed `--streaming`, which forbids downloading a dataset from a hub.

    Raises:
        StreamError: If a data file does not exist, or the dataset is on a hub and `streaming` is set.
    """
    name = redact(syntax.dataset)
    if is_url(syntax.dataset):
        logger.debug("%s is read in place, as every URL is", name)
        files = files_at(syntax.dataset)
        return Opened(Files(files, cache), host.AutoPreprocessor(), files, files != [syntax.dataset])
    dataset = HostDataset(syntax, args)
    meta, path = dataset.meta, Path(dataset.place.dataset)
    if is_readable(str(path)) and not path.exists():  # ms-swift would look for the missing file on a hub
        raise StreamError(f"{path.absolute()} does not exist. Check the path in --dataset or --val_dataset.")
    if streaming and not path.exists():
        refuse_download(syntax.dataset)
    if not dataset.is_row_by_row:
        logger.debug("%s is read through ms-swift's table, because the preprocessor needs the whole table", name)
        return Opened(Table(dataset.preprocessed(), syntax.dataset), None)

    candidates = _training_files(path) if not syntax.subsets and meta.split == ["train"] else []
    unknown = REGISTRATION.unknown_in(meta)
    warn_of_unknown(unknown)
    is_ordinary = not unknown and not has_own_loader(meta) and all(map(_is_whole, meta.subsets))
    files = []
    if is_ordinary and (plain_data_files(candidates) if path.is_dir() else candidates):
        files = _choose(candidates, cache) if path.is_dir() else candidates
    if files:
        source = Files(files, cache)
        if source.has_known_features and not _card_adds_features(path, source):
            logger.debug("%s is read in place, from %d file(s)", name, len(files))
            announce_unused_files(str(path), candidates, files)
            return Opened(source, meta.preprocess_func, candidates, path.is_dir())
        reason = "`datasets` would cast or decode its columns"
    elif is_ordinary:
        reason = "the dataset has no local files from which the plugin would read the same rows"
    else:
        reason = "the dataset is registered with its own loader, subsets or settings"

    logger.debug("%s is read through ms-swift's table: %s", name, reason)
    table = Table(dataset.records(), dataset.place.dataset)
    return Opened(table, meta.preprocess_func, candidates, path.is_dir())


def _is_whole(subset: "host.SubsetDataset") -> bool:
    """Returns whether `subset` is the default subset with the default training split."""
    return subset.subset == "default" and subset.split in (None, ["train"])


def _training_files(path: Path) -> list[str]:
    """Returns the training files at `path`.

    In a folder, the file name patterns of `datasets` select the files. The result is empty if the folder's dataset card
    defines configs, because the card then selects the files.
    """
    if not path.is_dir():
        return files_at(str(path)) if path.exists() else []
    if "configs:" in _card(path):
        return []
    files: set[str] = set()
    for pattern in get_data_patterns(str(path.absolute())).get("train", []):
        with contextlib.suppress(FileNotFoundError):
            files.update(resolve_pattern(pattern, str(path.absolute())))
    return sorted(files)


def _choose(candidates: list[str], cache: Cache) -> list[str]:
    """Returns the data files in the format that `datasets` would pick for a folder.

    The result is empty if `datasets` would build different rows from the folder than the plugin can.
    """
    files = data_files(candidates)
    module = infer_module_for_data_files_list(candidates)[0]
    has_media = any(is_media(file) or file.endswith(".zip") for file in candidates)
    if has_media and any(_lists_media(file, cache) for file in files):
        return []
    if module in _NO_CONVERSATIONS or files[0].lower().endswith(".tar"):
        return files
    theirs = list(filter(_EXTENSIONS[module].search, candidates)) if module in _EXTENSIONS else []
    return sorted(set(files) & set(theirs)) if all(map(is_readable, theirs)) else []


def _lists_media(file: str, cache: Cache) -> bool:
    """Returns whether `file` is the metadata of a media folder, which `datasets` joins with the media files."""
    if Path(file).stem != "metadata":
        return False
    records = Files([file], cache)
    if len(records):
        with contextlib.suppress(BadRow):
            return any(map(_FILE_COLUMN.fullmatch, records.read(0)))
    return False


def _card(path: Path) -> str:
    """Returns the text of a folder's dataset card, or an empty string if the folder has no card."""
    card = path / "README.md"
    return card.read_text(errors="replace") if card.is_file() else ""


def _card_adds_features(path: Path, source: Files) -> bool:
    """Returns whether the folder's dataset card declares column types that `datasets` would cast the columns to.

    A parquet file that `datasets` wrote already has those types, and needs no cast.
    """
    has_them = bool(source.features) and all(features.are_declared for features in source.features)
    return ("dataset_info:" in _card(path) and not has_them) or (path / ".huggingface.yaml").is_file()
