"""Takes one row from its record to features that fit."""

import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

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

_FITTING_ROUNDS = 4


@dataclass(frozen=True)
class Sample:
    features: Features
    tokens: int
    tokens_before: int
    changes: Sequence[str] = ()


class SampleMaker:
    def __init__(self, encoder: Encoder, config: Config) -> None:
        self._encoder = encoder
        self._overflow = config.overflow
        self._applies_exif = config.exif_rotation == "apply"
        self.has_downloaded = False
        ruler = Ruler(lambda row: encoder.encode(row).tokens)
        self._fitter = Fitter(ruler, config, encoder.drop_oldest, encoder.may_cut_text)

    def make(self, read: Callable[[], Row], seed: int, reserve: Callable[[int], None]) -> Sample:
        """`reserve` is told the bytes that the row's media needs, before any of it is decoded."""
        _seed_globals(seed)
        row = self._probed(read())
        reserve(sum(map(self._encoder.footprint, row.media)))
        if self._applies_exif:
            row = replace(row, media=tuple(map(upright, row.media)))
        encoded, changes = self._encode(row)
        if (before := len(encoded.tokens)) > self._encoder.limit:
            del encoded  # it may hold pixels at full size
            encoded, changes = self._fit(row, before, seed)
        if not encoded.has_labels:
            raise BadRow("no labels", "the row has no answer to learn from.")
        return Sample(encoded.load(), len(encoded.tokens), before, changes)

    def _probed(self, row: Row) -> Row:
        self.start_downloads(row)
        media = (replace(item, source=fetched(item.source)) for item in row.media)
        return replace(row, media=tuple(replace(item, shape=probe(item)) for item in media))

    def start_downloads(self, row: Row) -> None:
        for remote in (remote for media in row.media for remote in remotes_in(media.source)):
            self.has_downloaded = True
            remote.start()

    def _encode(self, row: Row) -> tuple[Encoded, list[str]]:
        try:
            return self._encoder.encode(row), []
        except BadRow:
            if (media := tuple(map(made_ordinary, row.media))) == row.media:
                raise
        return self._encoder.encode(replace(row, media=media)), ["media stretched"]

    def _fit(self, row: Row, length: int, seed: int) -> tuple[Encoded, list[str]]:
        limit = budget = self._encoder.limit
        if self._overflow != "fit":
            raise OverlongRow("too long", f"it has {length:,} tokens, over the limit of {limit:,}.")
        for _ in range(_FITTING_ROUNDS):
            fitted = self._fitter.fit(row, budget)
            _seed_globals(seed)  # measuring draws numbers too, and how many depends on what is cached
            encoded = self._encoder.encode(fitted.row)
            if len(encoded.tokens) <= limit:
                return encoded, fitted.changes
            # Media can cost more together than apart, as when a processor pads images to a common size.
            budget -= len(encoded.tokens) - limit
        raise OverlongRow("cannot be fitted", f"it has {length:,} tokens, and no version within {limit:,} was found.")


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
