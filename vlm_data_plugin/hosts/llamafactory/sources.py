"""Finds the records behind an entry of dataset_info.json: in place where that gives the host's rows, else its table."""

import copy
import os
import re
from collections.abc import Sequence
from pathlib import Path

from datasets import ReadInstruction
from llamafactory.data import loader
from llamafactory.data.parser import DatasetAttr
from llamafactory.hparams import DataArguments, ModelArguments, TrainingArguments

from vlm_data_plugin.hosts.api import (
    Cache,
    Correction,
    Files,
    Slices,
    Source,
    StreamError,
    Table,
    correction_of,
    entries_at,
    files_at,
    is_url,
    legacy_data_files,
    logger,
    redact,
    refuse_download,
)
from vlm_data_plugin.hosts.llamafactory.patches import Patches
from vlm_data_plugin.hosts.llamafactory.settings import ENTRY


def open_in_place(
    name: str, attributes: DatasetAttr, dataset_dir: str, cache: Cache
) -> tuple[Source | None, Correction | None]:
    """The source, or None if the host has to load it, and how the dataset differs from what 0.1.0 read."""
    origin = origin_of(attributes, dataset_dir)
    is_readable_url = attributes.load_from == "cloud_file" and is_url(origin)
    if attributes.load_from != "file" and not is_readable_url:
        logger.debug("%s is not read in place: it is loaded from %s", name, attributes.load_from)
        return None, None
    entries = entries_at(origin)
    legacy_files = entries if entries == [origin] else legacy_data_files(entries)
    if not legacy_files and not is_url(origin):
        logger.debug("%s is not read in place: %s has no files that we read", name, origin)
        return None, None
    files = files_at(origin)
    is_sliced = not re.fullmatch(r"\w*", attributes.split or "")
    if is_sliced:  # which rows a slice holds depends on the order in which the host meets the files
        places = {entry: place for place, entry in enumerate(entries)}
        files.sort(key=lambda file: places[file])
    whole = Files(files, cache)
    is_known = whole.has_known_features and not ENTRY.unknown_in(attributes)
    if not is_known and not is_url(origin) and not files[0].lower().endswith(".tar"):  # stock cannot load those
        logger.debug("%s is not read in place: it has column types or settings that we do not know", name)
        return None, correction_of(legacy_files, files, cache, "LLaMA-Factory now loads it")

    slices = _slices(name, attributes, len(whole))
    source = whole if slices == [range(len(whole))] else Slices(whole, slices)
    logger.debug("%s is read in place from %s: %d of %d rows", name, redact(origin), len(source), len(whole))
    if not is_sliced:
        return source, correction_of(legacy_files, files, cache)
    change = f"its split {attributes.split} is now obeyed, which leaves {len(source):,} of {len(whole):,} rows"
    return source, correction_of(legacy_files, files, cache, change)


def open_table(
    name: str,
    attributes: DatasetAttr,
    model_args: ModelArguments,
    data_args: DataArguments,
    args: TrainingArguments,
    streaming: bool,
) -> Table:
    """All the rows as the host loads them, neither sampled nor converted."""
    origin = origin_of(attributes, data_args.dataset_dir)
    if streaming and attributes.load_from.endswith("_hub") and not Path(origin).exists():
        refuse_download(name)
    logger.debug("%s is read through LLaMA-Factory's table of %s", name, redact(origin))
    attributes, data_args = copy.copy(attributes), copy.copy(data_args)
    attributes.num_samples = data_args.max_samples = None
    in_turn = args.main_process_first(desc="load dataset", local=not data_args.data_shared_file_system)
    with in_turn, Patches.ALIGN_DATASET.replaced(lambda table, *args, **kwargs: table):
        return Table(loader._load_single_dataset(attributes, model_args, data_args, args), origin)


def origin_of(attributes: DatasetAttr, dataset_dir: str) -> str:
    """An absolute path, a URL or a name on a hub."""
    origin: str = attributes.dataset_name
    is_path = attributes.load_from == "file" and not is_url(origin)
    return os.path.abspath(os.path.join(dataset_dir, origin)) if is_path else origin


def _slices(name: str, attributes: DatasetAttr, rows: int) -> Sequence[range]:
    """By the arithmetic of `datasets`, which knows the rows of files only as `train`."""
    split = attributes.split or "train"
    if split in ("train", "all") or (attributes.load_from == "cloud_file" and split.isidentifier()):  # a mere label
        return [range(rows)]
    try:
        instructions = ReadInstruction.from_spec(split).to_absolute({"train": rows})
        slices = [range(each.from_, each.to) for each in instructions]
    except ValueError as error:
        raise StreamError(
            f"{name} has the split {split!r} in dataset_info.json. {error} "
            "For files, write train or a slice of it, such as train[:90%]."
        ) from None
    if not any(slices):
        raise StreamError(
            f"The split {split!r} of {name} holds none of its {rows:,} rows. Widen it in dataset_info.json."
        )
    return slices
