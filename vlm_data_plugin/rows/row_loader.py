"""Takes one row from its record to features that fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import BadRow, OverlongRow, Reason
from vlm_data_plugin.fitting.fitter import Fitter
from vlm_data_plugin.fitting.token_counter import RowSize, Sizer, TokenCounter, encode_flat
from vlm_data_plugin.fitting.truncation import truncated
from vlm_data_plugin.media.finding import fetched, remotes_in
from vlm_data_plugin.media.images import upright
from vlm_data_plugin.media.render import made_ordinary, probe
from vlm_data_plugin.protocols import Encoder
from vlm_data_plugin.rows.seeding import seed_globals
from vlm_data_plugin.types import Encoded, Features, Row, format_tokens

Reserve = Callable[[int], None]  # is told the bytes that a row needs, before any of its media is decoded

_FITTING_ROUNDS = 4


@dataclass(frozen=True)
class Sample:
    row: Row  # as it was fitted, but for the cut in its answer
    features: Features
    tokens: int
    tokens_before: int
    changes: Sequence[str] = ()
    paired_tokens: int = 0
    text_tokens: int = 0  # before fitting; counted only by `measure`
    is_answer_cut: bool = False
    media_dropped: int = 0


class _Version(NamedTuple):
    row: Row
    encoded: Encoded
    changes: list[str]
    is_answer_cut: bool = False
    media_dropped: int = 0

    def sample(self, features: Features, tokens_before: int, text_tokens: int = 0) -> Sample:
        return Sample(
            self.row,
            features,
            len(self.encoded.tokens),
            tokens_before,
            self.changes,
            self.encoded.paired_tokens,
            text_tokens,
            self.is_answer_cut,
            self.media_dropped,
        )


class RowLoader:
    """Loads rows under one set of options, and remembers what it has measured for them."""

    def __init__(self, encoder: Encoder, config: Config) -> None:
        self._encoder = encoder
        self._config = config
        self.has_downloaded = False
        self._counter = TokenCounter(lambda row: encode_flat(encoder, row).tokenized())
        self._sizer = Sizer(encoder, self._counter)

    def make(self, read: Callable[[], Row], seed: int, reserve: Reserve, room: int | None = None) -> Sample:
        """`room` is what a pack has kept for the row. It is a second limit, for a row that was measured wrongly."""
        row, limit = self._open(read, seed, reserve), self._encoder.limit
        if estimate := self._sizer.estimate(row, limit):
            before = estimate.tokens
            version = self._fit(row, before, limit, seed)
        else:
            version = self._encode(row)
            row, before = version.row, len(version.encoded.tokens)
        for most in limit, room or limit:
            if len(version.encoded.tokens) > most:
                del version  # it may hold pixels at full size
                version = self._fit(row, before, most, seed)
        _require_labels(version.encoded.has_labels)
        return version.sample(version.encoded.load(), before)

    def measure(self, read: Callable[[], Row], seed: int, reserve: Reserve) -> Sample:
        """What `make` would come to, with no features. Of an image, only the header is read."""
        row, limit = self._open(read, seed, reserve), self._encoder.limit
        row = replace(row, media=tuple(replace(media, blank=media.kind == "image") for media in row.media))
        if not (size := self._sizer.estimate(row, limit) or self._sizer.size(row)):
            row, encoded, *_ = self._encode(row)
            size = RowSize(len(encoded.tokens), self._sizer.text_tokens(row, encoded), encoded.has_labels)
        if size.tokens <= limit:
            _require_labels(size.has_labels)
            return Sample(row, {}, size.tokens, size.tokens, _stretching(row), text_tokens=size.text_tokens)
        version = self._fit(row, size.tokens, limit, seed)
        _require_labels(version.encoded.has_labels)
        return version.sample({}, size.tokens, size.text_tokens)

    def _open(self, read: Callable[[], Row], seed: int, reserve: Reserve) -> Row:
        seed_globals(seed)
        self.start_downloads(row := read())
        media = [replace(item, source=fetched(item.source)) for item in row.media]
        media = [replace(item, shape=probe(item)) for item in media]
        reserve(sum(map(self._encoder.footprint, media)))
        media = [replace(item, shape=self._encoder.shown_shape(item, row)) for item in media]
        turns_all = self._config.exif_rotation == "apply"
        return replace(row, media=tuple(upright(item) if turns_all or item.follows_exif else item for item in media))

    def start_downloads(self, row: Row) -> None:
        for remote in (remote for media in row.media for remote in remotes_in(media.source)):
            self.has_downloaded = True
            remote.start()

    def _encode(self, row: Row) -> _Version:
        try:
            return _Version(row, encode_flat(self._encoder, row), [])
        except BadRow:
            if (media := tuple(map(made_ordinary, row.media))) == row.media:
                raise
        row = replace(row, media=media)
        return _Version(row, encode_flat(self._encoder, row), _stretching(row))

    def _fit(self, row: Row, length: int, limit: int, seed: int) -> _Version:
        tokens = f"{format_tokens(length)} tokens"
        if self._config.overflow != "fit":
            raise OverlongRow(Reason.TOO_LONG, f"it has {tokens}, over the limit of {limit:,}.", None, length)
        try:
            return self._search(row, limit, seed)
        except OverlongRow as error:
            raise OverlongRow(error.reason, f"it has {tokens}, and {error.detail}", None, length) from None

    def _search(self, row: Row, limit: int, seed: int) -> _Version:
        fitter, budget = Fitter(row, self._counter, self._config, self._encoder.drop_oldest), limit
        for _ in range(_FITTING_ROUNDS):
            plan = fitter.plan(budget)
            seed_globals(seed)  # measuring draws numbers too, and how many depends on what is cached
            encoded = encode_flat(self._encoder, plan.row)
            ends = fitter.confirm(plan, encoded.tokenized(), limit)
            if max(ends) <= limit:
                is_cut = len(encoded.tokens) > limit and plan.cuts_answer
                dropped = len(row.media) - len(plan.row.media)
                return _Version(plan.row, truncated(encoded, ends), plan.changes, is_cut, dropped)
            # Media can cost more together than apart, as when a processor pads images to a common size.
            if (budget := budget - (max(ends) - limit)) <= 0:
                break
        raise OverlongRow(Reason.CANNOT_BE_FITTED, f"no version within {limit:,} was found.")


def _stretching(row: Row) -> list[str]:
    return [Reason.MEDIA_STRETCHED] if any(media.target for media in row.media) else []


def _require_labels(has_labels: bool) -> None:
    if not has_labels:
        raise BadRow(Reason.NO_LABELS, "the row has no answer to learn from.")
