"""Saves the validation split, so that `swift infer --load_data_args true` scores the same rows without the plugin.

By default `swift infer` would draw a new split, and the model has trained on most rows of that split. So args.json sets
`val_dataset`, which takes precedence, to a file with the held-out rows.
"""

import contextlib
import io
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import xxhash
from PIL import Image
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import BadRow, Outage, Reason, UnusableRow
from vlm_data_plugin.fitting.placeholders import reveal_placeholders
from vlm_data_plugin.hosts.swift.rows import PreprocessorReader
from vlm_data_plugin.hosts.swift.versions import SftArguments
from vlm_data_plugin.log import announce, counted
from vlm_data_plugin.media.finding import fetched, remotes_in
from vlm_data_plugin.media.images import as_configured, looks_different_in_stock, open_header, open_image
from vlm_data_plugin.media.render import probe
from vlm_data_plugin.media.video_writer import seekable
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.storage.outages import with_retries
from vlm_data_plugin.storage.scratch import ScratchPath
from vlm_data_plugin.types import KINDS, Media, MediaSource, Record, describe, text_of

HELD_OUT_FILE = "val_dataset.jsonl"
_MEDIA_FOLDER = "val_media"
# `datasets` infers the columns from the start of a file, and fails on a column that first appears much later.
_SCHEMA_BYTES = 2**20


def held_out_path(args: SftArguments) -> Path:
    """Returns the absolute path of the file of held-out rows, in the run's output folder."""
    return Path(args.output_dir, HELD_OUT_FILE).absolute()


class HeldOutWriter:
    """Writes the held-out rows to `path` once. A run calls `write` at each checkpoint, and at the end of training.

    Writing reads the media of every held-out row, which would delay step 1 if it were done at start-up.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_written = False

    def write(self, dataset: LazyDataset) -> None:
        """Writes the rows of `dataset`, unless an earlier call has done so."""
        if self._is_written:
            return
        try:
            missing = len(dataset) - _write_lines(self._path, self._records(dataset))
        except Outage as outage:
            # Do not wait for the storage. The other ranks do not wait for this rank, and training needs no such file.
            announce(f"{outage.cause}, so {self._path} is put off until the next checkpoint.", logging.WARNING)
            return
        self._is_written = True
        if missing:
            announce(f"{self._path} leaves out {counted(missing, 'unusable row')}.", logging.WARNING)

    def _records(self, dataset: LazyDataset) -> Iterator[Record]:
        for position in range(len(dataset)):
            with contextlib.suppress(UnusableRow):
                yield with_retries(partial(self._record, dataset, *dataset.sampler.row_at(0, position)))

    def _record(self, dataset: LazyDataset, index: int, number: int) -> Record:
        """Returns a record in ms-swift's standard format, with a plain file's path for each image, video and audio."""
        component, config = dataset.components[index], dataset.configs[index]
        assert isinstance(component.reader, PreprocessorReader)
        standard = component.reader.standardise(component.record(number))
        row = component.row(number).with_text(lambda message: reveal_placeholders(text_of(message)))
        record = {name: value for name, value in standard.items() if _has_json_form(value)}
        if dataset.encoder.scores_sequences:  # a reranker's row has a document after the record's messages
            if row.all_media() and record.keys() != standard.keys():  # the row would be scored without its media
                raise BadRow(Reason.MEDIA_LOST, "the embedded media of a retrieval row cannot be written.")
            return record
        record["messages"] = row.messages
        for kind in KINDS:
            record.pop(f"{kind}s", None)
        for media in row.media:
            record.setdefault(f"{media.kind}s", []).append(self._column_item(media, config))
        return record

    def _column_item(self, media: Media, config: Config) -> MediaSource:
        """Returns the entry for `media` in the `images`, `videos` or `audios` column."""
        source = _as_trained(replace(media, source=fetched(media.source)), config)
        is_temporary = bool(remotes_in(media.source)) or isinstance(source, ScratchPath)
        if isinstance(source, list):
            return [self._file_of(frame, is_temporary) for frame in source]
        path = self._file_of(source, is_temporary)
        return {"bytes": None, "path": path} if media.kind == "image" else path

    def _file_of(self, source: MediaSource, is_temporary: bool) -> str:
        """Returns the path of a plain file with the content of `source`.

        Media that is embedded, stored in an archive or downloaded to the cache is copied next to the held-out rows.
        """
        if isinstance(source, str) and not is_temporary:
            return os.path.abspath(source)
        suffix = os.path.splitext(describe(source))[1][:8]
        if isinstance(source, Image.Image):
            encoded = io.BytesIO()
            source.convert("RGB").save(encoded, "PNG")
            source, suffix = encoded.getvalue(), ".png"
        if not isinstance(source, str | bytes):
            raise BadRow(Reason.MALFORMED_RECORD, "the row's audio is an array of samples, not a file.")
        content = Path(source).read_bytes() if isinstance(source, str) else source
        path = self._path.with_name(_MEDIA_FOLDER) / (xxhash.xxh3_128_hexdigest(content) + suffix)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
        return str(path)


class HeldOutCallback(TrainerCallback):  # type: ignore[misc]
    """Calls a `HeldOutWriter` for a Trainer, whose evaluation dataset may be replaced when the run resumes."""

    def __init__(self, trainer: Trainer, path: Path) -> None:
        self._trainer, self._writer = trainer, HeldOutWriter(path)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            self._writer.write(self._trainer.eval_dataset)

    on_train_end = on_save


def _as_trained(media: Media, config: Config) -> MediaSource:
    """Returns the source of `media`, or a converted copy if stock would decode the source differently."""
    shape = probe(media)
    source = as_configured(media, config).source
    if media.is_video_file and shape and shape.seconds:
        return seekable(source, shape)
    if media.kind == "image" and not isinstance(source, Image.Image):
        with open_header(source) as header:
            return open_image(source) if looks_different_in_stock(header) else source
    return source


def _write_lines(path: Path, records: Iterator[Record]) -> int:
    """Writes the records as JSON Lines, and returns how many records were written.

    A record that introduces a new field after `_SCHEMA_BYTES` is moved to the start, where `datasets` sees the field.
    """
    draft = path.with_suffix(".part")
    seen: set[str] = set()
    count = 0
    with draft.open("wb") as file, tempfile.TemporaryFile(dir=path.parent) as rest:
        for record in records:
            fields = set(_fields_of(record))
            line = json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
            if not seen.issuperset(fields) and rest.tell() > _SCHEMA_BYTES:
                file.write(line)
            else:
                rest.write(line)
            seen |= fields
            count += 1
        rest.seek(0)
        shutil.copyfileobj(rest, file)
    draft.replace(path)
    return count


def _fields_of(value: object, path: str = "") -> Iterator[str]:
    """Yields the path and the type of each value nested in `value`. All items of a list share one path."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _fields_of(inner, f"{path}/{key}")
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _fields_of(inner, f"{path}/")
    else:
        yield f"{path} {type(value).__name__}"


def _has_json_form(value: object) -> bool:
    try:
        json.dumps(value)
    except TypeError:
        return False
    return True
