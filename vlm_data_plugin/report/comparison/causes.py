"""Finds the deliberate difference behind a row that differs.

Each needs evidence in the row itself, and excuses only what it can cause. Otherwise it could hide a fault.
"""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from PIL import Image

from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import Reason, UnusableRow
from vlm_data_plugin.fitting.placeholders import reveal_placeholders
from vlm_data_plugin.hosts.differences import SWIFT, Difference
from vlm_data_plugin.hosts.stock import StockRow
from vlm_data_plugin.media.finding import fetched
from vlm_data_plugin.media.images import is_16_bit, open_header, orientation_of
from vlm_data_plugin.media.video_reader import FrameReader, open_video
from vlm_data_plugin.media.video_writer import misleads_seeking
from vlm_data_plugin.rows.matching import Mismatch
from vlm_data_plugin.types import IGNORED_LABEL, Row

# What templates write just before a frame's tokens. A bare number among the labels is an answer.
_FRAME_LABEL = r"<[\d.]+ seconds>|Frame ?\d+:"
_FRAME_LABELS = {"input_ids": rf"({_FRAME_LABEL}|\d\d:\d\d|^[\d.]+)?\s*$", "labels": rf"({_FRAME_LABEL})?\s*$"}


def is_bad_in_stock_too(fault: UnusableRow, stock: StockRow) -> bool:
    """For a row that we skip, and that stock makes a batch of."""
    text = json.dumps([message["content"] for message in stock.messages], ensure_ascii=False, default=str)
    if fault.reason in (Reason.PLACEHOLDER_MISMATCH, Reason.MISSING_MEDIA):
        text = text.replace("<img>", "<image>")
        return any(text.count(f"<{kind}>") > count for kind, count in stock.media.items() if count or kind == "image")
    if fault.reason == Reason.NO_LABELS:
        return "labels" in stock.batch and bool((stock.batch["labels"] == IGNORED_LABEL).all())
    if fault.reason == Reason.MALFORMED_RECORD:
        return any(message["content"] in ("", None) for message in stock.messages)
    return fault.reason in (Reason.TRUNCATED_MEDIA, Reason.TOO_LARGE) or fault.detail.startswith("the text holds")


def cause_of(
    found: Sequence[Mismatch], row: Row, batch: Any, stock: StockRow, config: Config, tokenizer: Any
) -> Difference | None:
    """`row` is as it was read, before its media was turned or fitted."""
    if _hides_a_placeholder_before_a_real_one(row):
        return Difference.PLACEHOLDER_IN_TEXT
    if _has_media_that_stock_misses(stock):
        return Difference.UNTIDY_ROW
    special = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
    if any(
        _words(batch, key, tokenizer, special) != _words(stock.batch, key, tokenizer, special) for key in _FRAME_LABELS
    ):
        return None
    headers = list(_image_headers(row))
    is_in_pixels = all(mismatch.is_in_pixels for mismatch in found)
    videos = [fetched(video.source) for video in row.of_kind("video") if video.is_video_file]
    causes = {
        Difference.FAST_DECODING: config.decode == "fast" and all(mismatch.is_slight for mismatch in found),
        Difference.DEEP_IMAGE: is_in_pixels and any(map(is_16_bit, headers)),
        Difference.TURNED_TIFF: any(each.format == "TIFF" and orientation_of(each) > 1 for each in headers),
        Difference.EXIF_ROTATION: config.exif_rotation == "apply" and any(orientation_of(h) > 1 for h in headers),
        Difference.VIDEO_HEADER: any(_is_misread(video, stock.host) for video in videos),
        Difference.SEVERAL_VIDEOS: len(row.of_kind("video")) > 1
        and " seconds>" in tokenizer.decode(batch["input_ids"][0])
        and not any("pixel" in mismatch.key or "grid" in mismatch.key for mismatch in found),
    }
    return next((cause for cause, applies in causes.items() if applies and cause.concerns(stock.host)), None)


def _hides_a_placeholder_before_a_real_one(row: Row) -> bool:
    text = "".join(row.texts())
    return any(
        reveal_placeholders(before).count(tag) > before.count(tag)
        for tag in {media.placeholder for media in row.media}
        for before in [text[: text.rfind(tag)]]
    )


def _has_media_that_stock_misses(stock: StockRow) -> bool:
    """ms-swift looks for the file of a typed part only under the name of its type."""
    parts = [part for each in stock.messages if isinstance(each["content"], list) for part in each["content"]]
    return any(
        isinstance(part, Mapping) and not part.get(part.get("type")) and (part.get("url") or part.get("path"))
        for part in parts
    )


def _words(batch: Mapping[str, Any], key: str, tokenizer: Any, special: set[int]) -> list[str]:
    """The text between special tokens, without what stands for media."""
    tokens = batch[key].flatten().tolist() if key in batch else []
    runs = itertools.groupby(tokens, lambda token: token != IGNORED_LABEL and token not in special)
    texts = (re.sub(_FRAME_LABELS[key], "", tokenizer.decode(list(run))) for is_text, run in runs if is_text)
    return list(filter(None, texts))


def _image_headers(row: Row) -> Iterator[Image.Image]:
    for media in row.media:
        if media.kind == "image" or isinstance(media.source, list):
            for source in fetched(media.source if media.kind == "video" else [media.source]):
                yield source if isinstance(source, Image.Image) else open_header(source)


def _is_misread(source: str | bytes, host: str) -> bool:
    with open_video(source) as container:
        reader = FrameReader(source, container)
        if host == SWIFT:
            return misleads_seeking(container, reader)
        return bool(container.streams.video[0].frames != len(reader.times))
