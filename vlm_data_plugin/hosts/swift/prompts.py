"""Reads and encodes the prompts of GRPO and GKD.

Their trainers take rows that are not encoded. They pass each row to a rollout engine, which may be a server on another
machine, and later encode the row with its completion. So a worker makes two things of a prompt. The first is a record
that gives the same media to any reader. The second is an `Encoding` of that record, which splicing.py reuses.
"""

import base64
import io
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
from PIL import Image

from vlm_data_plugin.config import MediaLimits
from vlm_data_plugin.errors import BadRow, OverlongRow, Reason, StreamError, UnusableRow
from vlm_data_plugin.fitting.placeholders import reveal_placeholders
from vlm_data_plugin.hosts.records import without_nulls
from vlm_data_plugin.hosts.swift.encoder import TemplateEncoder
from vlm_data_plugin.hosts.swift.rows import PreprocessorReader, renamed, to_inputs
from vlm_data_plugin.hosts.swift.splicing import Encoding, ForVllm, as_text_only, key_of
from vlm_data_plugin.hosts.swift.versions import INFERENCE_MODE, SftArguments, Template, stage_of
from vlm_data_plugin.hosts.swift.versions import dataset as host
from vlm_data_plugin.hosts.swift.videos import explaining_missing_frames, pixel_settings
from vlm_data_plugin.media.faults import blaming_the_row
from vlm_data_plugin.media.finding import fetched
from vlm_data_plugin.media.frame_cache import FrameCache
from vlm_data_plugin.media.images import as_configured, looks_different_in_stock, open_header, render_image
from vlm_data_plugin.patching import assigned
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.rows.matching import mismatches
from vlm_data_plugin.rows.seeding import keeping_random_state
from vlm_data_plugin.types import (
    KINDS,
    Columns,
    Decoding,
    Encoded,
    Features,
    ImageCell,
    Kind,
    Media,
    MediaSource,
    Message,
    Record,
    Row,
    describe,
    text_of,
)

_FOR_THE_TEMPLATE = ("tools", "objects", "chat_template_kwargs")  # the trainers pass no other columns, apart from media
_ANY_ANSWER, _ANOTHER_ANSWER = ({"role": "assistant", "content": text} for text in ("Yes.", "It is hard to say, so no"))
_LEADING_PLACEHOLDERS = re.compile("^(<video>)*(<audio>)*(<image>)*")  # in the order in which the template adds them

_Run = Callable[[Sequence[Message], str], Features]  # encodes these messages with a row's media, in this template mode


def trains_on_answers(args: SftArguments) -> bool:
    """Returns whether some steps train on the dataset's own answers, as in GKD with `--lmbda` below 1."""
    return stage_of(args) == "gkd" and bool(args.lmbda < 1)


def has_teacher_view(record: Mapping[str, Any]) -> bool:
    """Returns whether the teacher gets a prompt or images of its own."""
    return bool(record.get("teacher_prompt")) or record.get("teacher_images") is not None


class PromptReader(PreprocessorReader):
    """Reads a record as a prompt. All its other columns are kept as they are, because reward functions read them."""

    def standardise(self, record: Record) -> Record:
        if self._args.remove_unused_columns:
            return super().standardise(record)
        columns = renamed(record, self._args.columns or {})
        nulls = columns.keys() - without_nulls(columns).keys() - set(host.RowPreprocessor.standard_keys)
        return {name: columns[name] for name in sorted(nulls)} | super().standardise(record)

    def row_of(self, fields: Record, home: str) -> Row:
        objects = fields.get("objects")
        row = self.side_of(fields, home)
        if row.messages[-1]["role"] != "assistant" and trains_on_answers(self._args):
            detail = "the row has no answer, but GKD also trains on the dataset's answers. For prompts, pass --lmbda 1."
            raise BadRow(Reason.NO_LABELS, detail)
        if not any(message["role"] != "assistant" for message in row.messages):
            raise BadRow(Reason.MALFORMED_RECORD, "the row has an answer but no prompt.")
        if self._generates and _split(list(row.messages))[0][-1]["role"] == "tool_call":
            detail = "the prompt ends with a tool call, which the trainer cannot continue. Add the tool's response."
            raise BadRow(Reason.WRONG_ROLES, detail)
        if has_teacher_view(row.fields):
            row = self._with_teacher_checked(row, home)
        return replace(row, fields={**row.fields, "objects": objects}) if row.marks else row

    @property
    def _generates(self) -> bool:
        return stage_of(self._args) == "grpo" or bool(self._args.lmbda)

    def _with_teacher_checked(self, row: Row, home: str) -> Row:
        """Returns the row with `teacher_images` that any process can read. Raises BadRow if the teacher would fail."""
        prompt, images = row.fields.get("teacher_prompt"), row.fields.get("teacher_images")
        messages = _record_of(row, {})["messages"]
        questions = [message for message in messages if message["role"] == "user"]
        if prompt and questions:
            questions[-1]["content"] = prompt
        media = {f"{kind}s": row.of_kind(kind) for kind in KINDS} | ({} if images is None else {"images": images})
        view = self.side_of({"messages": messages, **media}, home)
        if images is None:
            return row
        own = [
            as_configured(replace(each, source=fetched(each.source)), self._config) for each in view.of_kind("image")
        ]
        portable = [_portable(each, render_image(each)) for each in own]
        return replace(row, fields={**row.fields, "teacher_images": portable})


def columns_of(components: Sequence[MixtureComponent]) -> list[str]:
    """Returns the columns of all datasets, which every row must have, as it does in stock's table."""
    columns: set[str] = set()
    for component in components:
        assert isinstance(component.reader, PromptReader)
        for record in component.records_with_each_column():
            with suppress(UnusableRow):
                columns.update(component.reader.standardise(record))
    return sorted(columns - {"messages", "images", "videos", "audios", *_FOR_THE_TEMPLATE})


class PromptEncoder(TemplateEncoder):
    """Fits a prompt by shrinking its media, and prepares the prompt for the rollout engine and for the trainer.

    The features of a prompt have these keys:

        row: The record for the trainer.
        encoding: The `Encoding` of that record.
        input_ids, labels: The tokens that count towards the length limit, and their labels if they have an answer.

    Args:
        template: The run's template.
        args: ms-swift's arguments.
        columns: The columns that a record gets as None if it lacks them.
        frame_cache: Stores decoded video frames.
    """

    never_cut = "a prompt for generation"

    def __init__(
        self, template: Template, args: SftArguments, columns: Collection[str], frame_cache: FrameCache
    ) -> None:
        super().__init__(template, frame_cache=frame_cache)
        self.drop_oldest = False  # `left` is only GRPO's default, and a prompt without its start asks another question
        self._columns = columns
        self._trains_on_answers = trains_on_answers(args)
        self._has_colocated_vllm = bool(args.use_vllm and args.vllm_mode == "colocate")
        self._can_splice: dict[frozenset[Kind], bool] = {}

    def decoding_of(self, kind: Kind) -> Decoding | None:
        """Never approximates, because a rollout server decodes the same file with the host's own code."""
        how = super().decoding_of(kind)
        return "exact" if how == "fast" else how

    def _require_own_limits(self, limits: MediaLimits) -> None:
        raise StreamError(
            f"GRPO and GKD cannot obey {', '.join(limits.given())} in per_dataset, because the rollout engine would "
            "not know that limit. Remove it. A row can have its own limits in `chat_template_kwargs`."
        )

    def encode(self, row: Row) -> Encoded:
        _require_same_boxes(row)
        return super().encode(_with_video_limit(row))

    def _run_template(self, row: Row, media: Columns) -> Features:
        record = _record_of(row, media)
        prompt, answer = _split(record["messages"])
        answered = [*prompt, answer if answer and self._trains_on_answers else _ANY_ANSWER]
        run = partial(self._run, row, media, record)
        if not row.media or any(item.blank for item in row.media):  # nothing is worth reusing
            counted = run(answered, "train") if self._trains_on_answers else run(prompt, INFERENCE_MODE)
            return _features(counted, Encoding(None, counted, {}))

        encoding = Encoding(None, run(answered, "train"), self._text_of(record, answered, "train"))
        kinds = frozenset(item.kind for item in row.media)
        if kinds not in self._can_splice:
            self._can_splice[kinds] = self._splices_exactly(encoding, record, prompt, run)
        asked = self._can_splice[kinds] and encoding.with_text(self._text_of(record, prompt, INFERENCE_MODE))
        counted = asked or run(prompt, INFERENCE_MODE)
        if self._trains_on_answers:
            counted = max(encoding.features, counted, key=lambda features: len(features["input_ids"]))
        return _features(counted, encoding if asked else encoding._replace(text={}))

    def _encoded(self, row: Row, features: Features, media: Columns) -> Encoded:
        def load() -> Features:
            if any(item.blank for item in row.media):
                return features
            portable = {kind: list(map(_portable, row.of_kind(kind), opened)) for kind, opened in media.items()}
            with blaming_the_row(Reason.MALFORMED_RECORD):
                record = dict.fromkeys(self._columns) | _with_images_decoded(_record_of(row, portable))
            encoding = features["encoding"]._replace(key=key_of(record))
            if encoding.key and self._has_colocated_vllm:
                encoding = encoding._replace(for_vllm=self._for_vllm(record))
            return features | {"row": record, "encoding": encoding}

        return Encoded(features["input_ids"], True, load)

    def _splices_exactly(self, encoding: Encoding, record: Record, prompt: list[Message], run: _Run) -> bool:
        """Tests on one real row whether splicing gives the template's own features, with and without an answer."""
        return not any(
            any(mismatches(encoding.with_text(self._text_of(record, messages, mode)), run(messages, mode)))
            for messages, mode in (([*prompt, _ANOTHER_ANSWER], "train"), (prompt, INFERENCE_MODE))
        )

    def _run(self, row: Row, media: Columns, record: Record, messages: Sequence[Message], mode: str) -> Features:
        unread = next((describe(item.source) for item in row.media if item.kind != "image"), None)
        with (
            keeping_random_state(),  # a template that samples frames at random takes the same frames in each call
            self._decoding_once(row.of_kind("video"), media["video"]),
            explaining_missing_frames(row),
            self._in_mode(mode, unread),
        ):
            return self._template.encode(_template_inputs(record, messages), return_length=True)

    def _text_of(self, record: Record, messages: Sequence[Message], mode: str) -> Features:
        with self._in_mode(mode):
            return self._template.encode(as_text_only(_template_inputs(record, messages)), return_length=True)

    def _for_vllm(self, record: Record) -> ForVllm:
        """Returns what vLLM's engine gets from the template. That is the decoded media, which vLLM processes itself."""
        prompt, _ = _split(record["messages"])
        with self._in_mode("vllm"):
            features = self._template.encode(_template_inputs(record, prompt), return_template_inputs=True)
        return ForVllm(self._text_of(record, prompt, "vllm")["input_ids"], features)

    @contextmanager
    def _in_mode(self, mode: str, unread: str | None = None) -> Iterator[None]:
        with (
            blaming_the_row(Reason.REJECTED_BY_TEMPLATE, unread),
            assigned(self._template, "max_length", None),
            assigned(self._template, "mode", mode),
        ):
            yield


def _features(counted: Features, encoding: Encoding) -> Features:
    return {"input_ids": counted["input_ids"], "labels": counted.get("labels", ()), "encoding": encoding}


def _split(messages: list[Message]) -> tuple[list[Message], Message | None]:
    """Returns the prompt and the answer, if there is one. As in the trainers, the answer is only the last message."""
    return (messages[:-1], messages[-1]) if messages[-1]["role"] == "assistant" else (messages, None)


def _record_of(row: Row, media: Columns) -> Record:
    record = to_inputs(row.with_text(lambda message: reveal_placeholders(text_of(message))), media)
    if record.get("teacher_images") is not None:
        # The teacher reuses these messages for another number of images. The template adds the placeholders back.
        first = next(message for message in record["messages"] if message["role"] != "system")
        first["content"] = _LEADING_PLACEHOLDERS.sub("", first["content"])
    return record | {"objects": row.fields["objects"]} if row.marks else record


def _with_images_decoded(value: Any) -> Any:
    """Returns the value with a PIL image for each `ImageCell` in it, such as a mask that a reward function reads."""
    if isinstance(value, ImageCell):
        return datasets.Image(mode=value.mode).decode_example(value)
    if isinstance(value, dict):
        return {name: _with_images_decoded(inner) for name, inner in value.items()}
    return list(map(_with_images_decoded, value)) if isinstance(value, list) else value


def _template_inputs(record: Record, messages: Sequence[Message]) -> Record:
    names = ("images", "videos", "audios", *_FOR_THE_TEMPLATE)
    return {name: record[name] for name in names if record.get(name)} | {"messages": list(map(dict, messages))}


def _require_same_boxes(row: Row) -> None:
    """Raises OverlongRow if fitting has changed what the row's `objects` refer to."""
    objects = row.fields["objects"] if row.marks else {}
    has_lost_marks = sum(map(len, row.marks.values())) < sum(len(objects.get(name) or ()) for name in ("bbox", "ref"))
    is_shrunk = objects.get("bbox") and objects.get("bbox_type") != "norm1" and any(each.target for each in row.media)
    if has_lost_marks or is_shrunk:
        detail = "its `objects` must reach the reward functions unchanged. Raise the length limit to keep the row."
        raise OverlongRow(Reason.CANNOT_BE_FITTED, detail)


def _with_video_limit(row: Row) -> Row:
    """Returns the row with the pixel limit of its shrunk videos in `chat_template_kwargs`, where a server finds it."""
    most = min((video.max_pixels for video in row.of_kind("video") if video.max_pixels), default=None)
    if not most:
        return row
    sizes = (image.target or image.shape for image in row.of_kind("image"))
    if any(size and size.width * size.height > most for size in sizes):
        detail = "a limit for its video would shrink its images too. Raise the length limit to keep the row."
        raise OverlongRow(Reason.CANNOT_BE_FITTED, detail)
    return replace(row, media_settings=pixel_settings(row.media_settings, most))


def _portable(media: Media, opened: MediaSource) -> MediaSource:
    """Returns media that any process reads as `opened`: the path of the user's own file, or else the content itself."""
    if media.kind == "image":
        file = _image_file(media.source, opened, is_resized=bool(media.target))
        return {"bytes": None, "path": file} if isinstance(file, str) else {"bytes": file, "path": None}
    if media.is_frame_list:
        frames = map(partial(_image_file, is_resized=bool(media.target)), media.source, opened)
        return [frame if isinstance(frame, str) else _data_url("image", frame) for frame in frames]
    if not isinstance(opened, str):  # audio that is an array of samples
        return opened
    is_own_file = type(media.source) is str and opened == media.source  # a download is a subclass of str
    return media.source if is_own_file else _data_url(media.kind, Path(opened).read_bytes())


def _image_file(source: MediaSource, opened: MediaSource, is_resized: bool) -> str | bytes:
    """Returns the image's own path or bytes if the host reads those as `opened`, and otherwise a lossless copy."""
    if not is_resized and isinstance(source, str | bytes):
        with open_header(source) as header:
            if isinstance(opened, str) or not (header.format == "TIFF" or looks_different_in_stock(header)):
                return source if type(source) is str else bytes(_content_of(source))
    assert isinstance(opened, Image.Image)
    encoded = io.BytesIO()
    opened.convert("RGB").save(encoded, "PNG", compress_level=1)
    return encoded.getvalue()


def _content_of(source: str | bytes) -> bytes:
    return source if isinstance(source, bytes) else Path(source).read_bytes()


def _data_url(kind: Kind, content: bytes) -> str:
    return f"data:{kind}/*;base64,{base64.b64encode(content).decode()}"
