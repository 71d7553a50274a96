"""Finds the deliberate difference that explains why a row differs between the plugin and stock.

A difference is accepted only if the row itself shows evidence of it, and only for mismatches that it can cause. A
looser rule could hide a bug.
"""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from PIL import Image

from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import MediaTokenInText, Reason, UnusableRow
from vlm_data_plugin.fitting.placeholders import reveal_placeholders
from vlm_data_plugin.hosts.differences import SWIFT, Difference
from vlm_data_plugin.hosts.pairs import UnclearPair
from vlm_data_plugin.hosts.records import is_typed_part
from vlm_data_plugin.hosts.stock import StockRow
from vlm_data_plugin.hosts.tokenizer import Tokenizer
from vlm_data_plugin.media.appearance import is_deep
from vlm_data_plugin.media.audio import audio_delay
from vlm_data_plugin.media.finding import fetched
from vlm_data_plugin.media.images import looks_different_in_stock, open_header, orientation_of
from vlm_data_plugin.media.video_reader import FrameReader, open_video
from vlm_data_plugin.media.video_writer import misleads_seeking
from vlm_data_plugin.rows.matching import Mismatch, mismatches
from vlm_data_plugin.types import CALL_ROLES, IGNORED_LABEL, Batch, Row

_AUDIO_FRAMES_OF_PADDING = 25
_SIDE_COLUMNS = ("images", "videos", "audios", "tools", "objects")
# The caption, such as a timestamp, that a template writes just before a video frame's tokens. A bare number counts as
# a caption only in `input_ids`, because in `labels` it is an answer.
_FRAME_LABEL = r"<[\d.]+ seconds>|Frame ?\d+:"
_FRAME_LABELS = {"input_ids": rf"({_FRAME_LABEL}|\d\d:\d\d|^[\d.]+)?\s*$", "labels": rf"({_FRAME_LABEL})?\s*$"}
_FAULTS_THAT_STOCK_IGNORES = (
    Reason.TRUNCATED_MEDIA,
    Reason.TOO_LARGE,
    Reason.EMPTY_AUDIO,
    Reason.INVISIBLE_IMAGE,
    Reason.UNREAD_COLUMN,
    Reason.UNREAD_SETTING,
    Reason.MEDIA_LOST,
)


def is_bad_in_stock_too(fault: UnusableRow, stock: StockRow) -> bool:
    """Returns whether stock's version of a row has the fault for which the plugin skipped the row.

    Call this function only for a row that stock turned into a batch.
    """
    if isinstance(fault, MediaTokenInText | UnclearPair):
        return True
    if fault.reason in (Reason.PLACEHOLDER_MISMATCH, Reason.MISSING_MEDIA):
        return _has_surplus_placeholder(stock)
    if fault.reason == Reason.NO_LABELS:
        return "labels" in stock.batch and bool((stock.batch["labels"] == IGNORED_LABEL).all())
    if fault.reason == Reason.MALFORMED_RECORD:
        has_lost_calls = _messages_with_calls(stock) and not any(each["role"] in CALL_ROLES for each in stock.messages)
        return bool(has_lost_calls) or any(message["content"] in ("", None) for message in stock.messages)
    return fault.reason in _FAULTS_THAT_STOCK_IGNORES


def cause_of(
    found: Sequence[Mismatch], row: Row, batch: Batch, stock: StockRow, config: Config, tokenizer: Tokenizer
) -> Difference | None:
    """Returns the first deliberate difference that explains a row's mismatches, or None if no difference does.

    Args:
        found: The mismatches between the plugin's batch and stock's batch.
        row: The row as it was read, before any rotation or fitting.
        batch: The plugin's batch for this row alone.
        stock: Stock's result for the same row.
        config: The options of the row's dataset.
        tokenizer: Decodes both batches, so that their text can be compared.
    """
    if _hides_a_placeholder_before_a_real_one(row):
        return Difference.PLACEHOLDER_IN_TEXT
    if _has_media_that_stock_misses(stock):
        return Difference.UNTIDY_ROW
    if config.text_only:
        return Difference.TEXT_ONLY
    if _has_tool_messages_that_stock_misreads(stock):
        return Difference.TOOL_MESSAGES
    if (
        row.of_kind("video")
        and not row.of_kind("image")
        and "<video>" not in str(stock.messages)
        and "<image>" in str(stock.messages)
    ):
        return Difference.VIDEO_AT_IMAGE_TAG
    if stock.host == SWIFT and _has_other_rejected_side(row, stock):
        return Difference.REJECTED_SIDE
    if not _have_the_same_text(batch, stock.batch, tokenizer):
        return None  # the remaining causes change only media tokens and features, never the text

    headers = list(_image_headers(row))
    is_in_pixels = all(mismatch.is_in_pixels for mismatch in found)
    videos = [fetched(video.source) for video in row.of_kind("video") if video.is_video_file]
    causes = {
        Difference.FAST_DECODING: config.decode == "fast" and all(mismatch.is_slight for mismatch in found),
        Difference.DEEP_IMAGE: is_in_pixels and any(map(is_deep, headers)),
        Difference.TRANSPARENT_IMAGE: is_in_pixels and any(map(looks_different_in_stock, headers)),
        Difference.VIDEO_AUDIO: _differs_in_audio(found) and _hears_other_audio(row, batch, stock),
        Difference.TURNED_TIFF: any(header.format == "TIFF" and _is_turned(header) for header in headers),
        Difference.EXIF_ROTATION: config.exif_rotation == "apply" and any(map(_is_turned, headers)),
        Difference.VIDEO_HEADER: any(_is_misread(video, stock.host) for video in videos),
        Difference.SEVERAL_VIDEOS: len(row.of_kind("video")) > 1 and _may_be_in_timestamps(found, batch, tokenizer),
        Difference.TILE_ORDER: is_in_pixels and _has_video_before_image(row) and _have_the_same_tiles(found, config),
    }
    for cause, applies in causes.items():
        if applies and cause.concerns(stock.host):
            return cause
    return None


def _has_surplus_placeholder(stock: StockRow) -> bool:
    """Returns whether stock's messages have more placeholders of some kind than the row has files of that kind.

    A video or audio placeholder counts only if the row has at least one file of that kind.
    """
    text = json.dumps([message["content"] for message in stock.messages], ensure_ascii=False, default=str)
    text = text.replace("<img>", "<image>")
    return any(text.count(f"<{kind}>") > count for kind, count in stock.media.items() if count or kind == "image")


def _hides_a_placeholder_before_a_real_one(row: Row) -> bool:
    """Returns whether a placeholder that the plugin keeps as text comes before a placeholder that marks a file.

    Stock would insert the file at the earlier placeholder.
    """
    text = "".join(row.texts())
    for placeholder in {media.placeholder for media in row.media}:
        before_last = text[: text.rfind(placeholder)]
        if reveal_placeholders(before_last).count(placeholder) > before_last.count(placeholder):
            return True
    return False


def _has_media_that_stock_misses(stock: StockRow) -> bool:
    """Returns whether a typed part of a message names its file only under `url` or `path`.

    ms-swift looks for the file only under the key that equals the part's type, such as `image`.
    """
    contents = [message["content"] for message in stock.messages if isinstance(message["content"], list)]
    parts = [part for content in contents for part in content if isinstance(part, Mapping)]
    return any(not part.get(part.get("type")) and (part.get("url") or part.get("path")) for part in parts)


def _messages_with_calls(stock: StockRow) -> list[Mapping[str, Any]]:
    """Returns the messages of stock's record that have OpenAI's `tool_calls`."""
    columns = [column for column in (stock.record or {}).values() if isinstance(column, list)]
    return [each for column in columns for each in column if isinstance(each, Mapping) and each.get("tool_calls")]


def _has_tool_messages_that_stock_misreads(stock: StockRow) -> bool:
    if stock.host == SWIFT:
        results = [message["content"] for message in stock.messages if message["role"] in ("tool", "tool_response")]
        return any(isinstance(each, list) and each and all(map(is_typed_part, each)) for each in results)
    asking = _messages_with_calls(stock)
    has_plain_calls = any(message["role"] == "function" for message in stock.messages) and not any(
        each.get("content") or re.search(r"'arguments': ['\"]", str(each["tool_calls"])) for each in asking
    )
    return bool(asking) and not has_plain_calls


def _has_other_rejected_side(row: Row, stock: StockRow) -> bool:
    """Returns whether stock copies fewer or more columns from the chosen to the rejected side than the plugin does."""
    record = stock.record or {}
    lacks_columns = any(record.get(name) and not record.get(f"rejected_{name}") for name in _SIDE_COLUMNS)
    if not row.replies or not lacks_columns:
        return False
    is_padded = any(record.get(f"rejected_{name}") == [] for name in _SIDE_COLUMNS)
    has_own_media = any(name.startswith("rejected_") for name in row.fields)
    return bool(record.get("rejected_messages")) or is_padded or has_own_media


def _differs_in_audio(found: Sequence[Mismatch]) -> bool:
    return any("input_features" in mismatch.key for mismatch in found) and not any(
        "pixel" in each.key for each in found
    )


def _hears_other_audio(row: Row, batch: Batch, stock: StockRow) -> bool:
    """Returns whether the row has a video segment or a delayed audio track, or stock's audio has another length."""
    if row.media_settings.keys() & {"video_start", "video_end"}:
        return True
    if any(audio_delay(fetched(media.source)) for media in row.media if media.is_video_file):
        return True
    ours, theirs = (each.get("feature_attention_mask") for each in (batch, stock.batch))
    return (
        ours is not None and theirs is not None and abs(int(ours.sum()) - int(theirs.sum())) > _AUDIO_FRAMES_OF_PADDING
    )


def _have_the_same_text(ours: Batch, theirs: Batch, tokenizer: Tokenizer) -> bool:
    """Returns whether two batches have the same plain text, in both `input_ids` and `labels`."""
    special = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
    return all(
        _plain_texts(ours, key, tokenizer, special) == _plain_texts(theirs, key, tokenizer, special)
        for key in _FRAME_LABELS
    )


def _plain_texts(batch: Batch, key: str, tokenizer: Tokenizer, special: set[int]) -> list[str]:
    """Returns the pieces of text between special tokens in `batch[key]`, without the captions of video frames."""
    tokens = batch[key].flatten().tolist() if key in batch else []
    runs = itertools.groupby(tokens, lambda token: token != IGNORED_LABEL and token not in special)
    decoded = [tokenizer.decode(list(run)) for is_text, run in runs if is_text]
    texts = [re.sub(_FRAME_LABELS[key], "", text) for text in decoded]
    return [text for text in texts if text]


def _may_be_in_timestamps(found: Sequence[Mismatch], batch: Batch, tokenizer: Tokenizer) -> bool:
    """Returns whether the template writes frame timestamps, and the frames themselves match stock's frames."""
    has_timestamps = " seconds>" in tokenizer.decode(batch["input_ids"][0])
    return has_timestamps and not any("pixel" in mismatch.key or "grid" in mismatch.key for mismatch in found)


def _has_video_before_image(row: Row) -> bool:
    """Returns whether a video comes before an image in the row's batch.

    That is always so for a preference pair with both kinds, because the pair's batch holds the row's media twice.
    """
    images, videos = row.of_kind("image"), row.of_kind("video")
    if not images or not videos:
        return False
    text = "".join(row.texts())
    return bool(row.replies) or text.find(videos[0].placeholder) < text.rfind(images[0].placeholder)


def _have_the_same_tiles(found: Sequence[Mismatch], config: Config) -> bool:
    """Returns whether the two batches differ only in the order of their image tiles.

    Each of the plugin's tiles is matched with the most similar stock tile that is still unmatched.
    """
    if len(found) != 1 or found[0].value.ndim != 4:
        return False
    ours, theirs = found[0].value, found[0].expected
    left, order = list(range(len(theirs))), []
    for tile in ours:
        distances = [float((theirs[number] - tile).abs().sum()) for number in left]
        order.append(left.pop(distances.index(min(distances))))
    return all(config.decode == "fast" and mismatch.is_slight for mismatch in mismatches(ours, theirs[order]))


def _image_headers(row: Row) -> Iterator[Image.Image]:
    """Yields the header of each image of the row, and of each frame of a video that is given as a list of images."""
    for media in row.media:
        if media.kind == "image" or media.is_frame_list:
            sources = media.source if media.kind == "video" else [media.source]
            for source in fetched(sources):
                yield source if isinstance(source, Image.Image) else open_header(source)


def _is_turned(header: Image.Image) -> bool:
    return orientation_of(header) > 1


def _is_misread(source: str | bytes, host: str) -> bool:
    """Returns whether the video's header makes this host pick the wrong frames."""
    with open_video(source) as container:
        reader = FrameReader(source, container)
        if host == SWIFT:
            return misleads_seeking(container, reader)
        return bool(container.streams.video[0].frames != len(reader.times))
