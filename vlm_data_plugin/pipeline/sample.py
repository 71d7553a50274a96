"""Takes one row from its record to features that fit."""

import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import BadRow, OverlongRow
from vlm_data_plugin.fit.fitter import Fitter
from vlm_data_plugin.fit.row import Row
from vlm_data_plugin.fit.ruler import Ruler
from vlm_data_plugin.media.awkward import made_ordinary, upright
from vlm_data_plugin.media.finding import fetched, remotes_in
from vlm_data_plugin.media.render import probe
from vlm_data_plugin.pipeline.encoder import Encoded, Encoder, Features
from vlm_data_plugin.pipeline.sizing import Size, Sizer

Reserve = Callable[[int], None]  # is told the bytes that a row needs, before any of its media is decoded

_FITTING_ROUNDS = 4


@dataclass(frozen=True)
class Sample:
    row: Row  # as it was fitted
    features: Features
    tokens: int
    tokens_before: int
    changes: Sequence[str] = ()
    paired_tokens: int = 0
    text_tokens: int = 0  # before fitting; counted only by `measure`


class _Version(NamedTuple):
    row: Row
    encoded: Encoded
    changes: list[str]


class SampleMaker:
    def __init__(self, encoder: Encoder, config: Config) -> None:
        self._encoder = encoder
        self._overflow = config.overflow
        self._applies_exif = config.exif_rotation == "apply"
        self.has_downloaded = False
        ruler = Ruler(lambda row: encoder.encode(row).tokens)
        self._fitter = Fitter(ruler, config, encoder.drop_oldest)
        self._sizer = Sizer(encoder, ruler)

    def make(self, read: Callable[[], Row], seed: int, reserve: Reserve, room: int | None = None) -> Sample:
        """`room` is what a pack has kept for the row. It is a second limit, for a row that was measured wrongly."""
        row = self._open(read, seed, reserve)
        version = self._encode(row)
        before = len(version.encoded.tokens)
        for limit in self._encoder.limit, room or self._encoder.limit:
            if len(version.encoded.tokens) > limit:
                del version  # it may hold pixels at full size
                version = self._fit(row, before, limit, seed)
        row, encoded, changes = version
        _require_labels(encoded.has_labels)
        return Sample(row, encoded.load(), len(encoded.tokens), before, changes, encoded.paired_tokens)

    def measure(self, read: Callable[[], Row], seed: int, reserve: Reserve) -> Sample:
        """What `make` would come to, with no features. Of an image, only the header is read."""
        row = self._open(read, seed, reserve)
        row = replace(row, media=tuple(replace(media, blank=media.kind == "image") for media in row.media))
        changes: list[str] = []
        if not (size := self._sizer.size(row)):
            _, encoded, changes = self._encode(row)
            size = Size(len(encoded.tokens), self._sizer.text_tokens(row, encoded), encoded.has_labels)
        tokens, has_labels = size.tokens, size.has_labels
        if tokens > self._encoder.limit:
            row, encoded, changes = self._fit(row, tokens, self._encoder.limit, seed)
            tokens, has_labels = len(encoded.tokens), encoded.has_labels
        _require_labels(has_labels)
        return Sample(row, {}, tokens, size.tokens, changes, text_tokens=size.text_tokens)

    def _open(self, read: Callable[[], Row], seed: int, reserve: Reserve) -> Row:
        _seed_globals(seed)
        self.start_downloads(row := read())
        media = [replace(item, source=fetched(item.source)) for item in row.media]
        media = [replace(item, shape=probe(item)) for item in media]
        reserve(sum(map(self._encoder.footprint, media)))
        return replace(row, media=tuple(map(upright, media) if self._applies_exif else media))

    def start_downloads(self, row: Row) -> None:
        for remote in (remote for media in row.media for remote in remotes_in(media.source)):
            self.has_downloaded = True
            remote.start()

    def _encode(self, row: Row) -> _Version:
        try:
            return _Version(row, self._encoder.encode(row), [])
        except BadRow:
            if (media := tuple(map(made_ordinary, row.media))) == row.media:
                raise
        row = replace(row, media=media)
        return _Version(row, self._encoder.encode(row), ["media stretched"])

    def _fit(self, row: Row, length: int, limit: int, seed: int) -> _Version:
        budget = limit
        if self._overflow != "fit":
            raise OverlongRow("too long", f"it has {length:,} tokens, over the limit of {limit:,}.", None, length)
        for _ in range(_FITTING_ROUNDS):
            try:
                fitted = self._fitter.fit(row, budget)
            except OverlongRow as error:
                raise OverlongRow(error.reason, error.detail, None, length) from None
            _seed_globals(seed)  # measuring draws numbers too, and how many depends on what is cached
            encoded = self._encoder.encode(fitted.row)
            if len(encoded.tokens) <= limit:
                return _Version(fitted.row, encoded, fitted.changes)
            # Media can cost more together than apart, as when a processor pads images to a common size.
            budget -= len(encoded.tokens) - limit
        detail = f"it has {length:,} tokens, and no version within {limit:,} was found."
        raise OverlongRow("cannot be fitted", detail, None, length)


def _require_labels(has_labels: bool) -> None:
    if not has_labels:
        raise BadRow("no labels", "the row has no answer to learn from.")


def _seed_globals(seed: int) -> None:
    """Hosts draw from the global generators, and a row must not depend on the process that loads it."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """For loading in the trainer's own process, whose generators drive dropout."""
    torch = sys.modules.get("torch")
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)
