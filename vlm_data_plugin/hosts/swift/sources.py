"""Finds the records behind an ms-swift dataset name, and the preprocessor that is still to be run on them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from datasets.data_files import get_data_patterns, resolve_pattern

from vlm_data_plugin.hosts import refusals
from vlm_data_plugin.hosts.swift.versions import dataset as host
from vlm_data_plugin.hosts.swift.versions import load_table
from vlm_data_plugin.sources.base import Source
from vlm_data_plugin.sources.files import Files, data_files, files_at
from vlm_data_plugin.sources.table import Table
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.storage.remote import is_url

# These give one row for each record. Any other may drop or split records, or need the whole table.
_ONE_TO_ONE = (host.AutoPreprocessor, host.AlpacaPreprocessor, host.MessagesPreprocessor, host.ResponsePreprocessor)


def open_source(syntax: Any, args: Any, cache: Cache, streaming: bool) -> tuple[Source, Any]:
    """The preprocessor is None if ms-swift has run it already."""
    if is_url(syntax.dataset):
        return Files(files_at(syntax.dataset), cache), host.AutoPreprocessor()
    use_hf = args.use_hf if syntax.use_hf is None else syntax.use_hf
    meta, place = _resolve(syntax, use_hf)
    if streaming and not Path(place.dataset).exists():
        refusals.refuse_download(syntax.dataset)
    options = args.get_dataset_kwargs() | {"interleave_prob": None, "use_hf": use_hf}
    is_plain = all(subset.preprocess_func is None for subset in meta.subsets) and len(syntax.subsets) <= 1
    if not (
        is_plain
        and type(meta.preprocess_func) in _ONE_TO_ONE
        and getattr(meta.preprocess_func, "dataset_sample", None) is None
    ):
        hub = {True: "hf::", False: "ms::", None: ""}[syntax.use_hf]
        name = hub + syntax.dataset + (f":{'/'.join(syntax.subsets)}" if syntax.subsets else "")
        return Table(host.load_dataset([name], **options)[0], syntax.dataset), None
    if not syntax.subsets and meta.split == ["train"] and (files := _training_files(Path(place.dataset))):
        return Files(files, cache), meta.preprocess_func
    return Table(load_table(place, meta, options, _with_images_undecoded), place.dataset), meta.preprocess_func


def _resolve(syntax: Any, use_hf: bool) -> tuple[Any, Any]:
    """The dataset's registration, and its syntax with a registered name replaced by the path or id."""
    if not (meta := host.DATASET_MAPPING.get(syntax.dataset)):
        return syntax.get_dataset_meta(use_hf), syntax
    hub_id = meta.hf_dataset_id if use_hf else meta.ms_dataset_id
    return meta, replace(syntax, dataset=(syntax.use_hf is None and meta.dataset_path) or hub_id)


def _training_files(path: Path) -> list[str]:
    """Empty unless they can be read in place. In a folder, `datasets` decides which files are for training."""
    if not path.is_dir():
        return files_at(str(path)) if path.exists() else []
    card = path / "README.md"
    if card.exists() and "configs:" in card.read_text(errors="replace"):
        return []
    patterns = get_data_patterns(str(path.absolute())).get("train", [])
    return data_files(list({file for pattern in patterns for file in _matches(pattern, path)}))


def _matches(pattern: str, folder: Path) -> list[str]:
    try:
        return list(resolve_pattern(pattern, str(folder.absolute())))
    except FileNotFoundError:
        return []


def _with_images_undecoded(table: Any, **_: Any) -> Any:
    """As stock leaves them. Decoding here would apply EXIF rotation."""
    for name, feature in table.features.items():
        if type(feature).__name__ == "Image":
            table = table.cast_column(name, type(feature)(decode=False))
    return table
