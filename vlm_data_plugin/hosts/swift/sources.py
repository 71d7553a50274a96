"""Finds the records behind an ms-swift dataset name: in place where that gives the host's rows, else its table."""

import contextlib
import re
from pathlib import Path
from typing import Any, NamedTuple

from datasets.data_files import get_data_patterns, resolve_pattern
from datasets.load import infer_module_for_data_files_list

from vlm_data_plugin.hosts.api import (
    BadRow,
    Cache,
    Correction,
    Files,
    Source,
    StreamError,
    Table,
    announce_unused_files,
    correction_of,
    data_files,
    files_at,
    is_media,
    is_readable,
    is_url,
    legacy_data_files,
    refuse_download,
    warn_of_unknown,
)
from vlm_data_plugin.hosts.swift.settings import REGISTRATION
from vlm_data_plugin.hosts.swift.tables import HostDataset
from vlm_data_plugin.hosts.swift.versions import dataset as host
from vlm_data_plugin.hosts.swift.versions import has_own_loader

_EXTENSIONS = {"json": re.compile(r"\.(json|jsonl|ndjson)(\.(gz|zst|zstd|bz2|xz|lz4))?$", re.IGNORECASE)}
_EXTENSIONS["parquet"] = re.compile(r"\.(parquet|geoparquet|gpq)$", re.IGNORECASE)
# Where media, notes or shards outnumber the annotation files, `datasets` finds no conversations at all.
_NO_CONVERSATIONS = (None, "audiofolder", "imagefolder", "pdffolder", "text", "videofolder", "webdataset")
_FILE_COLUMN = re.compile(r"(.*_)?file_names?")


class Opened(NamedTuple):
    source: Source
    preprocessor: Any  # that is still to be run on each record; None if ms-swift has run it
    correction: Correction | None = None


def open_source(syntax: Any, args: Any, cache: Cache, streaming: bool) -> Opened:
    if is_url(syntax.dataset):
        files = files_at(syntax.dataset)
        plain = files if files == [syntax.dataset] else legacy_data_files(files)
        return Opened(Files(files, cache), host.AutoPreprocessor(), correction_of(plain, files, cache))
    dataset = HostDataset(syntax, args)
    meta, path = dataset.meta, Path(dataset.place.dataset)
    if is_readable(str(path)) and not path.exists():  # ms-swift would look for it on a hub
        raise StreamError(f"{path.absolute()} does not exist. Check that path among the datasets.")
    if streaming and not path.exists():
        refuse_download(syntax.dataset)
    if not dataset.is_row_by_row:
        return Opened(Table(dataset.preprocessed(), syntax.dataset), None)

    candidates = _training_files(path) if not syntax.subsets and meta.split == ["train"] else []
    plain = legacy_data_files(candidates) if path.is_dir() else candidates
    warn_of_unknown(unknown := REGISTRATION.unknown_in(meta))
    is_ordinary = not unknown and not has_own_loader(meta) and all(map(_is_whole, meta.subsets))
    if plain and is_ordinary and (files := _choose(candidates, cache) if path.is_dir() else candidates):
        source = Files(files, cache)
        if source.has_known_features and not _card_adds_features(path, source):
            announce_unused_files(str(path), candidates, files)
            return Opened(source, meta.preprocess_func, correction_of(plain, files, cache))
    change = "ms-swift now loads it, so its rows get the media and columns that it gives them"
    table = Table(dataset.records(), dataset.place.dataset)
    return Opened(table, meta.preprocess_func, correction_of(plain, plain, cache, change))


def _is_whole(subset: Any) -> bool:
    return subset.subset == "default" and subset.split in (None, ["train"])


def _training_files(path: Path) -> list[str]:
    """In a folder, `datasets` decides which files are for training, unless a dataset card does."""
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
    """Those of the format that `datasets` picks. Empty if it would make other rows of the folder than we can."""
    files, module = data_files(candidates), infer_module_for_data_files_list(candidates)[0]
    has_media = any(is_media(file) or file.endswith(".zip") for file in candidates)
    if has_media and any(_lists_media(file, cache) for file in files):
        return []
    if module in _NO_CONVERSATIONS or files[0].lower().endswith(".tar"):
        return files
    theirs = list(filter(_EXTENSIONS[module].search, candidates)) if module in _EXTENSIONS else []
    return sorted(set(files) & set(theirs)) if all(map(is_readable, theirs)) else []


def _lists_media(file: str, cache: Cache) -> bool:
    """Whether it is the metadata of an image, audio or video folder, which `datasets` joins to the files."""
    if Path(file).stem == "metadata" and len(records := Files([file], cache)):
        with contextlib.suppress(BadRow):
            return any(map(_FILE_COLUMN.fullmatch, records.read(0)))
    return False


def _card(path: Path) -> str:
    card = path / "README.md"
    return card.read_text(errors="replace") if card.is_file() else ""


def _card_adds_features(path: Path, source: Files) -> bool:
    """`datasets` casts the columns to them. A parquet file that it wrote has them already."""
    has_them = bool(source.features) and all(features.are_declared for features in source.features)
    return ("dataset_info:" in _card(path) and not has_them) or (path / ".huggingface.yaml").is_file()
