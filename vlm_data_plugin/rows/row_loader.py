"""Takes one row from its record to features that fit: read, transform, probe, encode, fit. No other code does."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from vlm_data_plugin.config import Config, MediaLimits
from vlm_data_plugin.errors import BadRow, OverlongRow, Reason, UnusableRow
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
from vlm_data_plugin.storage.cache import Evicted
from vlm_data_plugin.storage.disk_watch import is_watched, require_folders
from vlm_data_plugin.types import Encoded, Features, Row, Tokenized, describe, format_tokens

_FIRST = "main"  # the name of a row's own sequence, beside its others
_FITTING_ROUNDS = 4
_NO_ANSWER = "the row has no answer to learn from."
_HOSTS_OWN = MediaLimits()
_CLOSE_TOKENS = 16  # a row that its headers put so near the limit is left to the real encoding
# What a row looks like if its file was away for a moment, or came down damaged. A host's reader may raise anything.
_DOUBTFUL = (Reason.MISSING_MEDIA, Reason.TRUNCATED_MEDIA, Reason.UNDECODABLE_MEDIA, Reason.REJECTED_BY_TEMPLATE)


@dataclass(frozen=True)
class LoadOptions:
    """What a caller needs of one row. The defaults give its features."""

    decode: bool = True  # if not, only the headers of images are read, and there are no features
    is_rough: bool = False  # no media is decoded and nothing is fitted, so the length may be an estimate
    transform: bool = True  # whether the dataset's transform is applied, as it is in training
    count_text: bool = False
    token_budget: int | None = None  # that its pack has kept for it, in case it was measured wrongly
    reserve: Callable[[int], None] = lambda size: None  # is told the bytes that it needs, before any are decoded


@dataclass(frozen=True)
class Sample:
    """A usable row, within the length limit."""

    row: Row  # with the media that was kept, and still with any text whose tokens were cut off
    features: Features
    tokens: int
    tokens_before: int  # fitting
    changes: Sequence[str] = ()  # the ledger's reasons
    other_tokens: int = 0
    text_tokens: int = 0  # before fitting, if they were counted
    explanation: str | None = None  # of why it lost text while its media stayed large
    media_dropped: int = 0
    is_estimate: bool = False  # of a rough count
    sequences: Sequence[Tokenized] = ()  # as they were encoded


class _Version(NamedTuple):
    """A row, whole or fitted, with what the encoder made of it."""

    row: Row
    encoded: Encoded
    changes: Sequence[str] = ()
    explanation: str | None = None
    media_dropped: int = 0


class RowLoader:
    """Loads the rows of one dataset, and remembers what their media cost.

    The result depends only on the row and the seed. A row that cannot be used raises UnusableRow, and one whose
    storage is away raises Outage. No file is blamed before it has failed twice, nor a download kept that has failed.
    """

    def __init__(self, encoder: Encoder, config: Config, limits: MediaLimits = _HOSTS_OWN) -> None:
        """Raises StreamError for limits that the encoder cannot obey."""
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
        self, read: Callable[[], Row], seed: int, options: LoadOptions, transform: Transform | None = None
    ) -> Sample:
        paths: list[str] = []
        with self._limited():
            try:
                return self._load_once(read, seed, options, transform, paths)
            except BadRow as fault:
                if not paths or fault.reason not in _DOUBTFUL:
                    raise
            except Evicted:
                pass
            return self._load_once(read, seed, options, transform, [])

    def _limited(self) -> AbstractContextManager[None]:
        return self._encoder.limited_to(self._limits) if self._limits.given() else nullcontext()

    def _load_once(
        self, read: Callable[[], Row], seed: int, options: LoadOptions, transform: Transform | None, paths: list[str]
    ) -> Sample:
        """Adds the files of the row's media to `paths`, once they have all been found."""
        seed_globals(seed)
        row = self._fetch(read())
        paths += [path for media in row.all_media() for path in paths_in(media.source)]
        try:
            if transform:  # it gets real pixels even to measure a row, since its result may depend on them
                upright_row = self._probe(row, LoadOptions(reserve=options.reserve))
                row = self._fetch(transform(upright_row, self._encoder.decoding_of("image")))
            return (self._sample_of_all if row.others else self._sample_of)(row, seed, options)
        except (BadRow, OSError) as error:
            named = [path for path in paths if describe(path) == getattr(error, "media", None)]
            for path in named or paths:
                if isinstance(error, BadRow) and error.reason in _DOUBTFUL:
                    discard_download(path)
                require_folders(path, is_watched)
            if transform and isinstance(error, BadRow) and error.reason == Reason.REJECTED_BY_TEMPLATE:
                raise after_the_transform(error) from None
            raise

    def _sample_of_all(self, row: Row, seed: int, options: LoadOptions) -> Sample:
        """Loads each sequence of a row by itself, and has the encoder join them."""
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
        longest, features = (
            max(parts, key=lambda part: part.tokens_before),
            {name: each.features for name, each in samples.items()},
        )
        tokens = max(part.tokens for part in parts)
        return replace(
            longest,
            row=replace(parts[0].row, media=tuple(media for part in parts for media in part.row.media)),
            features=self._encoder.join(row, features) if options.decode else {},
            tokens=tokens,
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
            return self._rough_sample_of(probed)

        # A row is encoded whole unless its size can be had for less.
        size = self._counter.estimate(probed, limit)
        if size is None and not options.decode:
            size = self._counter.add_up(probed)
        if size is None and self._encoder.decodes_to_count:
            size = self._size_if_too_long(probed)
            seed_globals(seed)  # measuring draws numbers too, and how many depends on what is cached
        if size is None:
            version = self._encode(probed)
            tokens_before = len(version.encoded.tokens)
        else:
            version = _Version(probed, Encoded(range(size.tokens), size.has_labels, load=dict))
            tokens_before = size.tokens

        whole = version.row
        for budget in limit, options.token_budget or limit:
            if len(version.encoded.tokens) > budget:
                del version  # it may hold pixels at full size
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
        return Sample(
            row=version.row,
            features=features,
            tokens=len(version.encoded.tokens),
            tokens_before=tokens_before,
            changes=[*version.changes, *audio_changes],
            other_tokens=version.encoded.other_tokens,
            text_tokens=text_tokens,
            explanation=version.explanation,
            media_dropped=version.media_dropped,
            sequences=version.encoded.tokenized(),
        )

    def _size_if_too_long(self, row: Row) -> RowSize | None:
        """From the headers, which saves encoding its media at full size."""
        if self._encoder.sequences_per_row > 1 or not self._rough_counter.looks_too_long(row):
            return None
        size = self._counter.size_with_blanks(row) if row.of_kind("video") else self._counter.add_up(row)
        return size if size and size.tokens > self._encoder.limit + _CLOSE_TOKENS else None

    def _rough_sample_of(self, row: Row) -> Sample:
        """A row that will be fitted is taken to fill the limit."""
        count, limit = self._rough_counter.count(row), self._encoder.limit
        is_long = count.tokens > limit
        if is_long and not self._config.fits_long_rows and not count.is_estimate:
            raise OverlongRow(Reason.TOO_LONG, "it is over the limit.", tokens=count.tokens)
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
        for media in row.all_media():
            for remote in remotes_in(media.source):
                self.has_downloaded = True
                remote.start()

    def _fetch(self, row: Row) -> Row:
        self.start_downloads(row)
        media = tuple(replace(item, source=fetched(item.source)) for item in row.media)
        return replace(row, media=media, others={name: self._fetch(each) for name, each in row.others.items()})

    def _probe(self, row: Row, options: LoadOptions) -> Row:
        """With the shapes of its media, read from the headers."""
        media = [replace(item, shape=probe(item)) for item in row.media]
        options.reserve(sum(map(self._encoder.footprint, media)))
        media = [replace(item, shape=self._encoder.shown_shape(item, row)) for item in media]
        if not options.is_rough:  # turning an image decodes it
            media = [as_configured(item, self._config) for item in media]
        if not options.decode:
            media = [replace(item, blank=item.kind == "image") for item in media]
        return replace(row, media=tuple(media))

    def _encode(self, row: Row) -> _Version:
        """Media that the host refuses for being tiny or thin is stretched, and tried again."""
        try:
            return _Version(row, encode_flat(self._encoder, row))
        except BadRow:
            media = tuple(map(stretched_for_host, row.media))
            if media == row.media:
                raise
        stretched = replace(row, media=media)
        return _Version(stretched, encode_flat(self._encoder, stretched), [Reason.MEDIA_STRETCHED])

    def _fit(self, row: Row, tokens: int, limit: int, seed: int) -> _Version:
        length = f"it has {format_tokens(tokens)} tokens"
        if not self._config.fits_long_rows:
            raise OverlongRow(Reason.TOO_LONG, f"{length}, over the limit of {limit:,}.", tokens=tokens)
        try:
            return self._plan_and_confirm(row, limit, seed)
        except OverlongRow as error:
            raise OverlongRow(error.reason, f"{length}, and {error.detail}", tokens=tokens) from None

    def _plan_and_confirm(self, row: Row, limit: int, seed: int) -> _Version:
        fitter = Fitter(row, self._encoder, self._counter, self._config)
        budget = limit
        for _ in range(_FITTING_ROUNDS):
            plan = fitter.plan(budget)
            seed_globals(seed)  # measuring draws numbers too, and how many depends on what is cached
            encoded = encode_flat(self._encoder, plan.row)
            fit = fitter.confirm(plan, encoded, limit)
            if fit.end <= limit:
                media_dropped = len(row.media) - len(plan.row.media)
                return _Version(plan.row, truncated(encoded, fit.end), fit.changes, fit.explanation, media_dropped)
            # Media can cost more together than apart, as when a processor pads images to a common size.
            budget = min(budget - (fit.end - limit), plan.tokens - 1)
            if budget <= 0:
                break
        raise OverlongRow(Reason.CANNOT_BE_FITTED, f"no version within {limit:,} was found.")
