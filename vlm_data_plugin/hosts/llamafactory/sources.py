"""Opens the records of an entry of dataset_info.json.

The files are read in place, without conversion, if that is known to produce the same rows as the host. Otherwise the
host loads the dataset as a `datasets` table.
"""

import copy
import os
import re
from collections.abc import Sequence
from pathlib import Path

from datasets import ReadInstruction, load_dataset_builder
from llamafactory.data import loader
from llamafactory.data.parser import DatasetAttr
from llamafactory.hparams import DataArguments, ModelArguments, TrainingArguments

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.llamafactory.patches import Patches
from vlm_data_plugin.hosts.llamafactory.settings import ENTRY
from vlm_data_plugin.hosts.settings import refuse_download
from vlm_data_plugin.log import logger
from vlm_data_plugin.protocols import Source
from vlm_data_plugin.sources.files import Files, Slices, entries_at, files_at
from vlm_data_plugin.sources.folders import is_readable, plain_data_files
from vlm_data_plugin.sources.table import Table
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.storage.remote import is_url, redact

# Matches the file names that `datasets` assigns to a split other than `train`.
_OTHER_SPLIT = re.compile(r"(^|[-._ ])(dev|eval|test|val|valid|validation)[-._ 0-9]")


def list_files(attributes: DatasetAttr, dataset_dir: str) -> tuple[list[str], bool]:
    """Returns all the files at the path or URL of an entry, and whether that path or URL is a folder."""
    origin = origin_of(attributes, dataset_dir)
    is_in_files = attributes.load_from == "file" or (attributes.load_from == "cloud_file" and is_url(origin))
    entries = entries_at(origin) if is_in_files else []
    return entries, entries != [origin]


def open_in_place(
    name: str, attributes: DatasetAttr, dataset_dir: str, entries: list[str], cache: Cache
) -> Source | None:
    """Returns a source that reads the entry's files directly, or None if the host has to load the dataset.

    Args:
        name: The dataset's name, for messages.
        attributes: The dataset's entry of dataset_info.json.
        dataset_dir: The folder that a relative `file_name` starts from.
        entries: The files from `list_files`.
        cache: Stores the indexes of the files.

    Raises:
        StreamError: If the files cannot be opened, or the entry's `split`, `subset` or `folder` is invalid.
    """
    origin = origin_of(attributes, dataset_dir)
    is_readable_url = attributes.load_from == "cloud_file" and is_url(origin)
    if attributes.load_from != "file" and not is_readable_url:
        logger.debug("%s is not read in place: it is loaded from %s", name, attributes.load_from)
        return None
    is_sliced = not re.fullmatch(r"\w*", attributes.split or "")
    split = "train"
    if _is_repository(origin):
        split, files = _repository_files(name, origin, attributes)
        if not files:
            logger.debug("%s is not read in place: its split is not in files that the plugin can read", name)
            return None
    elif entries != [origin] and not plain_data_files(entries) and not is_url(origin):
        logger.debug("%s is not read in place: %s has no files that the plugin can read", name, origin)
        return None
    else:
        files = files_at(origin)
        if is_sliced:  # which rows a slice holds depends on the order in which the host lists the files
            indexes = {entry: index for index, entry in enumerate(entries)}
            files.sort(key=lambda file: indexes[file])
    whole = Files(files, cache)
    is_known = whole.has_known_features and not ENTRY.unknown_in(attributes)
    # Stock cannot load these URLs or tar files, so they are always read in place.
    if not is_known and not is_url(origin) and not files[0].lower().endswith(".tar"):
        logger.debug("%s is not read in place: the plugin does not know some of its column types or settings", name)
        return None

    slices = _slices(name, attributes, split, len(whole))
    source = whole if slices == [range(len(whole))] else Slices(whole, slices, attributes.split)
    logger.debug("%s is read in place from %s: %d of %d rows", name, redact(origin), len(source), len(whole))
    return source


def open_table(
    name: str,
    attributes: DatasetAttr,
    model_args: ModelArguments,
    data_args: DataArguments,
    args: TrainingArguments,
    streaming: bool,
) -> Table:
    """Lets the host load a dataset, and returns all of its records, without sampling or converting them.

    Raises:
        StreamError: If the user set `streaming` and the dataset is on a hub, because all of it would be downloaded.
    """
    origin = origin_of(attributes, data_args.dataset_dir)
    if streaming and attributes.load_from.endswith("_hub") and not Path(origin).exists():
        refuse_download(name)
    logger.debug("%s is read through LLaMA-Factory's table of %s", name, redact(origin))
    attributes, data_args = copy.copy(attributes), copy.copy(data_args)
    # `datasets` loads a local repository in the same way as a repository on the hub.
    if attributes.load_from == "file" and _is_repository(origin):
        attributes.load_from, attributes.dataset_name = "hf_hub", origin
    attributes.num_samples = data_args.max_samples = None
    in_turn = args.main_process_first(desc="load dataset", local=not data_args.data_shared_file_system)
    with in_turn, Patches.ALIGN_DATASET.replaced(lambda table, *args, **kwargs: table):
        return Table(loader._load_single_dataset(attributes, model_args, data_args, args), origin)


def origin_of(attributes: DatasetAttr, dataset_dir: str) -> str:
    """Returns where an entry's data is: an absolute path, a URL or a name on a hub."""
    origin: str = attributes.dataset_name
    is_path = attributes.load_from == "file" and not is_url(origin)
    return os.path.abspath(os.path.join(dataset_dir, origin)) if is_path else origin


def _is_repository(origin: str) -> bool:
    """Returns whether a folder is a downloaded dataset repository, whose card or file names define its splits."""
    card = Path(origin, "README.md")
    if is_url(origin) or not card.is_file():
        return False
    names = list(filter(is_readable, os.listdir(origin)))
    return b"\nconfigs:" in card.read_bytes() or not names or any(map(_OTHER_SPLIT.search, names))


def _repository_files(name: str, origin: str, attributes: DatasetAttr) -> tuple[str, list[str]]:
    """Returns the name of the entry's split, and its files if they can all be read in place."""
    try:
        splits = load_dataset_builder(origin, attributes.subset, attributes.folder).config.data_files
    except (ValueError, FileNotFoundError) as error:
        advice = "Check `subset` and `folder` in dataset_info.json."
        raise StreamError(f"{name} cannot be opened as a dataset repository. {advice} {error}") from None
    wanted = set(re.findall(r"[^\W\d]\w*", attributes.split or "train"))
    if not wanted <= {"all", *splits}:
        raise StreamError(
            f"{name} has no split {attributes.split!r}. In dataset_info.json, give one of: {', '.join(splits)}."
        )
    split = min(wanted)
    files = list(map(str, splits[split])) if len(wanted) == 1 and split in splits else []
    return split, files if all(map(is_readable, files)) else []


def _slices(name: str, attributes: DatasetAttr, whole: str, rows: int) -> Sequence[range]:
    """Returns the ranges of rows that the entry's `split` selects, computed by `datasets` itself.

    `whole` is the name of the split that has all `rows` rows. For plain files, that name is `train`.
    """
    split = attributes.split or "train"
    # For a cloud file, a plain split name is only a label, and selects all rows.
    if split in (whole, "all") or (attributes.load_from == "cloud_file" and split.isidentifier()):
        return [range(rows)]
    try:
        instructions = ReadInstruction.from_spec(split).to_absolute({whole: rows})
        slices = [range(each.from_, each.to) for each in instructions]
    except ValueError as error:
        raise StreamError(
            f"{name} has the split {split!r} in dataset_info.json. {error} "
            "For files, write train or a slice of it, such as train[:90%]."
        ) from None
    if not any(slices):
        raise StreamError(
            f"The split {split!r} of {name} holds none of its {rows:,} rows. Take a larger slice in dataset_info.json."
        )
    return slices
