"""Turns one record into features that fit the length limit: read, transform, probe, encode, fit.

This module is the only code that runs those stages.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from vlm_data_plugin.config import Config, MediaLimits
from vlm_data_plugin.errors import READ_REASONS, BadRow, OverlongRow, Reason, UnusableRow
from vlm_data_plugin.fitting.excerpts import excerpt, excerpt_size
from vlm_data_plugin.fitting.fitter import Fitter
from vlm_data_plugin.fitting.token_counter import RowSize, TokenCounter, encode_flat
from vlm_data_plugin.fitting.truncation import truncated
from vlm_data_plugin.media import patches
from vlm_data_plugin.media.finding import discard_download, fetched, paths_in, remotes_in
from vlm_data_plugin.media.images import as_configured
from vlm_data_plugin.media.render import probe, stretched_for_host
from vlm_data_plugin.protocols import Encoder
from vlm_data_plugin.rows.audio_check import AudioCheck
from vlm_data_plugin.rows.rough_count import RoughCounter
from vlm_data_plugin.rows.seeding import seed_globals
from vlm_data_plugin.rows.transform import Transform, after_the_transform
from vlm_data_plugin.types import Encoded, Features, Row, Tokenized, describe, format_tokens

_FIRST = "main"  # the name of a row's own sequence, as opposed to the sequences in `Row.others`
_FITTING_ROUNDS = 4
_NO_ANSWER = "the row has no answer to learn from."
_HOSTS_OWN = MediaLimits()
_CLOSE_TOKENS = 16  # a row whose headers put it at most this far over the limit is still encoded in full


@dataclass(frozen=True)
class LoadOptions:
    """Which parts of loading a caller needs for one row. The defaults produce the row's features.

    Attributes:
        decode: Whether to produce features. If False, only the headers of images are read.
        is_rough: Whether to skip all decoding and fitting, in which case the length may be an estimate.
        transform: Whether to apply the dataset's transform, as training does.
        count_text: Whether to fill in `Sample.text_tokens`.
        token_budget: The length that was measured for the row's pack. If the row was measured wrongly and is longer,
            it is fitted to this budget.
        edit: Changes the row once its files are at hand, before anything else is done with the row.
        reserve: Is called with the bytes of memory that the row needs, before any media is decoded.
    """

    decode: bool = True
    is_rough: bool = False
    transform: bool = True
    count_text: bool = False
    token_budget: int | None = None
    edit: Callable[[Row], Row] = lambda row: row
    reserve: Callable[[int], None] = lambda size: None


@dataclass(frozen=True)
class Sample:
    """A usable row that is within the length limit.

    Attributes:
        row: The row with the media that was kept. It still has any text whose tokens were cut off.
        features: The collator's input, which is empty if the row was only measured.
        tokens: The length after fitting.
        tokens_before: The length before fitting.
        changes: The ledger's reasons for each change to the row.
        other_tokens: The tokens of all the row's sequences except the longest.
        text_tokens: The text tokens before fitting, or 0 if they were not counted.
        explanation: Why the row lost text while its media stayed large, if that happened.
        media_dropped: The number of images, videos and audio files that fitting removed.
        is_estimate: Whether the length is only an estimate from a rough count.
        sequences: The row's sequences as they were encoded.
        labels: The number of tokens in the loss, or 0 if it is not known.
        is_finished: Whether a rough count has produced the features too, so that the row need not be loaded again.
    """

    row: Row
    features: Features
    tokens: int
    tokens_before: int
    changes: Sequence[str] = ()
    other_tokens: int = 0
    text_tokens: int = 0
    explanation: str | None = None
    media_dropped: int = 0
    is_estimate: bool = False
    sequences: Sequence[Tokenized] = ()
    labels: int = 0
    is_finished: bool = False


class _Version(NamedTuple):
    """A whole or fitted version of a row, together with its encoding."""

    row: Row
    encoded: Encoded
    changes: Sequence[str] = ()
    explanation: str | None = None
    media_dropped: int = 0


class RowLoader:
    """Loads the rows of one dataset, and caches the token counts of their media.

    The result of loading depends only on the row and the seed.
    """

    def __init__(self, encoder: Encoder, config: Config, limits: MediaLimits = _HOSTS_OWN) -> None:
        """Installs the media patches. Raises StreamError if the encoder cannot apply `limits`."""
        patches.install()
        self._encoder = encoder
        self._config = config
        self._counter = TokenCounter(encoder)
        self._rough_counter = RoughCounter(encoder, self._counter)
        self._audio_check = AudioCheck(encoder, self._counter, config.cut_audio)
        self._limits = limits
        self.has_downloaded = False
        with self._limited():
            pass

    def load(
        self,
        read: Callable[[], Row],
        seed: int,
        options: LoadOptions,
        transform: Transform | None = None,
        borrowed: str | None = None,
    ) -> Sample:
        """Reads, transforms, encodes and fits one row.

        A download that cannot be decoded is removed from the cache, so that a second try downloads the file again.

        Args:
            read: Returns the row.
            seed: Seeds the global random generators, which the encoder may use.
            options: Which parts of loading the caller needs.
            transform: The user's transform for this row, if any.
            borrowed: The answer that the row borrows, if any.

        Raises:
            UnusableRow: If the row is broken, or is too long and cannot be fitted.
        """
        with self._limited():
            seed_globals(seed)
            row = options.edit(self._fetch(read()))
            paths = [path for media in row.all_media() for path in paths_in(media.source)]
            try:
                if transform:  # a transform gets real pixels even for measuring, since its result may depend on them
                    upright_row = self._probe(row, LoadOptions(reserve=options.reserve))
                    row = self._fetch(transform(upright_row, self._encoder.decoding_of("image")))
                row = replace(row, borrowed=borrowed) if borrowed else row
                is_joined = row.others or self._encoder.scores_sequences
                return (self._sample_of_all if is_joined else self._sample_of)(row, seed, options)
            except BadRow as fault:
                if fault.reason in READ_REASONS:
                    for path in [path for path in paths if describe(path) == fault.media] or paths:
                        discard_download(path)
                if transform and fault.reason == Reason.REJECTED_BY_TEMPLATE:
                    raise after_the_transform(fault) from None
                raise

    def _limited(self) -> AbstractContextManager[None]:
        return self._encoder.limited_to(self._limits) if self._limits.given() else nullcontext()

    def _sample_of_all(self, row: Row, seed: int, options: LoadOptions) -> Sample:
        """Loads each sequence of a row separately, and has the encoder join the sequences."""
        sequences = {_FIRST: replace(row, others={}), **row.others}
        samples, reserved = {}, dict.fromkeys(sequences, 0)

        def reserve(name: str, size: int) -> None:
            reserved[name] = size
            options.reserve(sum(reserved.values()))

        for name, sequence in sequences.items():
            try:
                samples[name] = self._sample_of(sequence, seed, replace(options, reserve=partial(reserve, name)))
            except UnusableRow as fault:
                raise fault if name == _FIRST else fault.within(name) from None
        parts = list(samples.values())
        longest = max(parts, key=lambda part: part.tokens_before)
        features = {name: each.features for name, each in samples.items()}
        tokens = max(part.tokens for part in parts)
        return replace(
            longest,
            row=replace(parts[0].row, media=tuple(media for part in parts for media in part.row.media)),
            features=self._encoder.join(row, features) if options.decode else {},
            tokens=tokens,
            labels=0,
            is_finished=False,
            other_tokens=sum(part.tokens for part in parts) - tokens,
            changes=list(dict.fromkeys(change for part in parts for change in part.changes)),
            is_estimate=any(part.is_estimate for part in parts),
            sequences=[
                Tokenized(each.sequences[0].tokens if each.sequences else (), name=name)
                for name, each in samples.items()
            ],
        )

    def _sample_of(self, row: Row, seed: int, options: LoadOptions) -> Sample:
        probed = self._probe(row, options)
        audio_changes = self._audio_check.changes(probed)
        limit = self._encoder.limit
        if options.is_rough:
            return self._whole_text_sample_of(probed) or self._rough_sample_of(probed)

        # Encode the whole row only if there is no cheaper way to find its length.
        size = self._counter.estimate(probed, limit)
        if size is None and not options.decode:
            size = self._counter.add_up(probed)
        if size is None and self._encoder.decodes_to_count:
            size = self._size_if_too_long(probed)
            seed_globals(seed)  # measuring uses random numbers too, and how many depends on the cache
        if size is None:
            version = self._encode(probed)
            tokens_before = len(version.encoded.tokens)
        else:
            version = _Version(probed, Encoded(range(size.tokens), size.has_labels, load=dict))
            tokens_before = size.tokens

        whole = version.row
        for budget in limit, options.token_budget or limit:
            if len(version.encoded.tokens) > budget:
                del version  # free any full-size pixels before fitting
                version = self._fit(whole, tokens_before, budget, seed)
        if not version.encoded.has_labels:
            raise BadRow(Reason.NO_LABELS, _NO_ANSWER)

        features = {}
        if options.decode:
            self._encoder.verify_row(version.row, version.encoded.tokenized()[0].tokens)
            features = version.encoded.load()
        text_tokens = 0
        if options.count_text:
            text_tokens = size.text_tokens if size else self._counter.text_tokens(probed, tokens_before)
        measured = size if size and size.tokens == len(version.encoded.tokens) else None
        return Sample(
            row=version.row,
            features=features,
            tokens=len(version.encoded.tokens),
            tokens_before=tokens_before,
            changes=[*version.changes, *audio_changes],
            other_tokens=measured.other_tokens if measured else version.encoded.other_tokens,
            text_tokens=text_tokens,
            explanation=version.explanation,
            media_dropped=version.media_dropped,
            sequences=version.encoded.tokenized(),
            labels=measured.labels if measured else version.encoded.label_count,
        )

    def _size_if_too_long(self, row: Row) -> RowSize | None:
        """Returns the row's size if its media headers show that it is clearly over the limit, and otherwise None.

        This avoids encoding the media of such a row at full size.
        """
        if self._encoder.sequences_per_row > 1 or not self._rough_counter.looks_too_long(row):
            return None
        size = self._counter.size_with_blanks(row) if row.of_kind("video") else self._counter.add_up(row)
        return size if size and size.tokens > self._encoder.limit + _CLOSE_TOKENS else None

    def _whole_text_sample_of(self, row: Row) -> Sample | None:
        """Returns the finished sample of a usable row that has no media and fits, and None for any other row.

        Measuring such a row is all the work of loading the row, so the features are kept.
        """
        limit = self._encoder.limit
        if row.media or excerpt(row, excerpt_size(limit)) is not row:
            return None
        with suppress(UnusableRow):
            encoded = encode_flat(self._encoder, row)
            sequences, tokens = encoded.tokenized(), len(encoded.tokens)
            if tokens <= limit and encoded.has_labels:
                self._encoder.verify_row(row, sequences[0].tokens)
                return Sample(
                    row,
                    encoded.load(),
                    tokens,
                    tokens,
                    other_tokens=encoded.other_tokens,
                    sequences=sequences,
                    labels=encoded.label_count,
                    is_finished=True,
                )
        return None

    def _rough_sample_of(self, row: Row) -> Sample:
        """Returns a sample with a rough length and no features. A longer row is assumed to be fitted to the limit."""
        count, limit = self._rough_counter.count(row), self._encoder.limit
        is_long = count.tokens > limit
        if is_long and not self._config.fits_long_rows and not count.is_estimate:
            raise OverlongRow(Reason.TOO_LONG, "the row is over the length limit.", tokens=count.tokens)
        if not count.has_labels:
            raise BadRow(Reason.NO_LABELS, _NO_ANSWER)
        return Sample(
            row,
            features={},
            tokens=min(count.tokens, limit),
            tokens_before=count.tokens,
            other_tokens=min(count.other_tokens, limit),
            is_estimate=count.is_estimate or count.tokens + len(row.media) > limit,
        )

    def start_downloads(self, row: Row) -> None:
        """Starts to download the row's remote media files, without waiting for them."""
        for media in row.all_media():
            for remote in remotes_in(media.source):
                self.has_downloaded = True
                remote.start()

    def _fetch(self, row: Row) -> Row:
        self.start_downloads(row)
        media = tuple(replace(item, source=fetched(item.source)) for item in row.media)
        return replace(row, media=media, others={name: self._fetch(each) for name, each in row.others.items()})

    def _probe(self, row: Row, options: LoadOptions) -> Row:
        """Returns the row with the shapes of its media read from the headers, and reserves memory for decoding."""
        media = [replace(item, shape=probe(item)) for item in row.media]
        options.reserve(sum(map(self._encoder.footprint, media)))
        media = [replace(item, shape=self._encoder.shown_shape(item, row)) for item in media]
        if not options.is_rough:  # rotating an image would decode it
            media = [as_configured(item, self._config) for item in media]
        if not options.decode:
            media = [replace(item, blank=item.kind == "image") for item in media]
        return replace(row, media=tuple(media))

    def _encode(self, row: Row) -> _Version:
        """Encodes the whole row. If the host rejects it, any tiny or thin media is stretched for a second try."""
        try:
            return _Version(row, encode_flat(self._encoder, row))
        except BadRow:
            media = tuple(map(stretched_for_host, row.media))
            if media == row.media:
                raise
        stretched = replace(row, media=media)
        return _Version(stretched, encode_flat(self._encoder, stretched), [Reason.MEDIA_STRETCHED])

    def _fit(self, row: Row, tokens: int, limit: int, seed: int) -> _Version:
        length = f"the row has {format_tokens(tokens)} tokens"
        if not self._config.fits_long_rows:
            raise OverlongRow(Reason.TOO_LONG, f"{length}, over the limit of {limit:,}.", tokens=tokens)
        try:
            return self._plan_and_confirm(row, limit, seed)
        except OverlongRow as error:
            raise OverlongRow(error.reason, f"{length}, and {error.detail}", tokens=tokens) from None

    def _plan_and_confirm(self, row: Row, limit: int, seed: int) -> _Version:
        """Returns a smaller, encoded version of the row that is within `limit`, or raises OverlongRow.

        If the real encoding of a plan is too long, the row is planned again with a lower budget.
        """
        fitter = Fitter(row, self._encoder, self._counter, self._config)
        budget = limit
        for _ in range(_FITTING_ROUNDS):
            plan = fitter.plan(budget)
            seed_globals(seed)  # measuring uses random numbers too, and how many depends on the cache
            encoded = encode_flat(self._encoder, plan.row)
            fit = fitter.confirm(plan, encoded, limit)
            if fit.end <= limit:
                media_dropped = len(row.media) - len(plan.row.media)
                return _Version(plan.row, truncated(encoded, fit.end), fit.changes, fit.explanation, media_dropped)
            # Media can need more tokens together than separately, as when a processor pads images to a common size.
            budget = min(budget - (fit.end - limit), plan.tokens - 1)
            if budget <= 0:
                break
        raise OverlongRow(Reason.CANNOT_BE_FITTED, f"fitting could not reduce it to {limit:,} tokens.")
