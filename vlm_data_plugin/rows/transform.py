"""Applies the option `transform`, a user's function that is called on each training row before it is encoded."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vlm_data_plugin.config import TransformFunction, suggest
from vlm_data_plugin.errors import BadRow, StreamError
from vlm_data_plugin.fitting.placeholders import reveal_placeholders
from vlm_data_plugin.media.images import open_image
from vlm_data_plugin.media.lazy_image import LazyImage
from vlm_data_plugin.protocols import SampleFormat
from vlm_data_plugin.rows.seeding import seed_globals
from vlm_data_plugin.rows.user_functions import call
from vlm_data_plugin.types import KINDS, Decoding, Location, Media, MediaSource, Record, Row, text_of


@dataclass(frozen=True)
class Transform:
    """The user's function, bound to one row at one position in the run.

    The function's result is converted like a record, so it passes through the same checks. The row is bad if those
    checks fail, or if the function raises BadRow. Any other error in the function becomes a StreamError, except for
    Outage and MemoryError.

    Attributes:
        function: The user's function, which takes a sample and a NumPy random generator.
        sample_format: Converts between a row and the sample that the function sees.
        seed: Seeds that generator and the global random generators.
        home: The folder or archive that holds the record, where its media may be too.
        locate: Returns the record's location, for error messages.
    """

    function: TransformFunction
    sample_format: SampleFormat
    seed: int
    home: str
    locate: Callable[[], Location]

    def __call__(self, row: Row, how: Decoding | None) -> Row:
        """Returns the transformed row.

        An image is decoded only if the function accesses its pixels, or if the decoding `how` allows no lazy images.
        """
        given = [(_opened(media, how), media) for media in row.media]
        sample = copy.deepcopy(
            self.sample_format.to_sample(row.with_all_text(lambda each: reveal_placeholders(text_of(each))))
        )
        sample |= {f"{kind}s": [item for item, media in given if media.kind == kind] for kind in KINDS}
        keys = _Keys.of(sample, self.sample_format)  # read the keys now, since the function may modify the sample

        result = self._call(sample)
        problem = _problem_with(result, keys)
        if problem:
            raise StreamError(f"{self.locate()}: the transform {problem}")
        columns = {f"{kind}s": [_as_read(item, given) for item in result.get(f"{kind}s") or ()] for kind in KINDS}
        fields = {key: value for key, value in result.items() if value is not None}
        try:
            return self.sample_format.to_row(fields | columns, self.home)
        except BadRow as fault:
            raise after_the_transform(fault) from None

    def _call(self, sample: Record) -> Any:
        seed_globals(self.seed)  # torchvision uses torch's global generator
        return call("transform", self.locate, self.function, sample, np.random.default_rng(self.seed))


def after_the_transform(fault: BadRow) -> BadRow:
    """Returns a copy of the error whose detail starts with "after the transform, "."""
    prefix = "after the transform, "
    return type(fault)(fault.reason, prefix + fault.detail.removeprefix(prefix), fault.media)


def _opened(media: Media, how: Decoding | None) -> MediaSource:
    """Returns a copy of an image, video or audio source, which the transform can safely modify in place."""
    return open_image(media.source, how).convert("RGB") if media.kind == "image" else copy.copy(media.source)


def _as_read(item: MediaSource, given: Sequence[tuple[MediaSource, Media]]) -> MediaSource:
    """Returns the original `Media` if the transform returned `item` untouched, and otherwise `item` itself.

    The original `Media` keeps its file name and its faster decoding.
    """
    for original, media in given:
        if item is not original:
            continue
        is_untouched = isinstance(item, LazyImage) and item.is_lazy if media.kind == "image" else item == media.source
        if np.all(is_untouched):
            return media
    return item


class _Keys(NamedTuple):
    """The keys that a transform's result must have, the keys that it may have, and the keys its messages may have."""

    required: list[str]
    known: set[str]
    of_messages: set[str]

    @classmethod
    def of(cls, sample: Record, sample_format: SampleFormat) -> "_Keys":
        return cls(
            [key for key, value in sample.items() if not isinstance(value, str | list | dict | None) or value],
            {*sample, *sample_format.optional_keys},
            {"role", "content", *sample_format.optional_message_keys}.union(*sample["messages"]),
        )


def _problem_with(result: object, keys: _Keys) -> str | None:
    """Returns what is wrong with a transform's result, or None. The text follows the words "the transform"."""
    if not isinstance(result, Mapping):
        return f"returned {type(result).__name__}. It must return the sample."
    messages = result.get("messages")
    if not isinstance(messages, list) or not all(map(_is_message, messages)):
        return "must leave `messages` a list of dictionaries, each with a `role` and a `content`."
    for part, known in (result, keys.known), *((message, keys.of_messages) for message in messages):
        for key in part:
            if key not in known:
                return f"added `{key}`, which nothing reads. {suggest(str(key), sorted(known))}"
    for key in keys.required:
        if key not in result:
            return f"left out `{key}`. It must return the whole sample, with None for any value to drop."
    for kind in KINDS:
        if not isinstance(result.get(f"{kind}s"), list | tuple | None):
            return f"must leave `{kind}s` a list."
    for image in result.get("images") or ():
        if not isinstance(image, Image.Image):
            return (
                f"returned a {type(image).__name__} among `images`. They must stay PIL images, since the model's "
                "processor makes the tensors."
            )
    return None


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and {"role", "content"} <= message.keys()
