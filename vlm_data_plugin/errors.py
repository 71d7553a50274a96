"""The two ways in which loading fails: the run cannot go on, or one row cannot be used."""

from typing import Final


class Reason:
    """Why a row was skipped or fitted, as the ledger spells it. Users' scripts match these strings.

    An encoder of the user's own may give any other.
    """

    # Bad rows, which count towards `max_bad_fraction`.
    MALFORMED_RECORD: Final = "malformed record"
    WRONG_ROLES: Final = "wrong roles"
    NO_LABELS: Final = "no labels"
    PLACEHOLDER_MISMATCH: Final = "placeholder mismatch"
    TOKEN_MISMATCH: Final = "token mismatch"
    MISSING_MEDIA: Final = "missing media"
    TRUNCATED_MEDIA: Final = "truncated media"
    UNDECODABLE_MEDIA: Final = "undecodable media"
    TOO_LARGE: Final = "too large"
    IO_ERROR: Final = "I/O error"
    REJECTED_BY_TEMPLATE: Final = "rejected by the template"
    REJECTED_BY_COLLATOR: Final = "rejected by the collator"
    KILLS_WORKERS: Final = "kills workers"
    EMPTY_AUDIO: Final = "empty audio"
    INVISIBLE_IMAGE: Final = "invisible image"
    UNREAD_COLUMN: Final = "unread column"
    UNREAD_SETTING: Final = "unread setting"
    MEDIA_LOST: Final = "media lost"
    HELD_OUT_COPY: Final = "copy of a held-out row"

    # Sound rows that are skipped for their length.
    TOO_LONG: Final = "too long"
    CANNOT_BE_FITTED: Final = "cannot be fitted"

    # Fitted rows. One row can have several of these, parted by commas.
    MEDIA_SHRUNK: Final = "media shrunk"
    MEDIA_STRETCHED: Final = "media stretched"
    TURNS_DROPPED: Final = "turns dropped"
    ANSWER_CUT: Final = "answer cut"
    AUDIO_CUT: Final = "audio cut"


LENGTH_REASONS = (Reason.TOO_LONG, Reason.CANNOT_BE_FITTED)


class StreamError(RuntimeError):
    """The run cannot go on. The message says what happened and what to change."""


class MissingPackage(StreamError):
    """A package or a program that decodes some media is not installed, so no row is to blame."""


class Outage(StreamError):
    """Storage that has worked is away, so no row is to blame. The rank waits, and has the same task run again.

    The message names the storage and its fault, as in "/mnt/photos is gone", with no full stop.
    """


class UnusableRow(Exception):
    """One row cannot be used.

    `reason` is the kind of fault, and the same for all rows that have it. `detail` is about this row, `media` names
    the file at fault, and `tokens` is the length of a row that is too long.
    """

    def __init__(self, reason: str, detail: str = "", media: str | None = None, tokens: int | None = None) -> None:
        detail = detail or reason
        super().__init__(reason, detail, media, tokens)
        self.reason = reason
        self.detail = detail
        self.media = media
        self.tokens = tokens

    def __str__(self) -> str:
        return self.detail

    def within(self, sequence: str) -> "UnusableRow":
        """Returns the same fault, with the name of the row's sequence that has it."""
        return type(self)(self.reason, f"in `{sequence}`, {self.detail}", self.media, self.tokens)


class BadRow(UnusableRow):
    """The record or its media is broken."""


class MissingMedia(BadRow):
    """A media file is in none of the places that were tried."""


class UnfilledPlaceholder(BadRow):
    """The text has a placeholder for a kind of media of which the row has none."""

    kind: str = ""  # of the placeholder
    found: frozenset[str] = frozenset()  # the kinds that the row has


class MediaTokenInText(BadRow):
    """The text holds a token that the model keeps for media."""


class OverlongRow(UnusableRow):
    """The row is sound, but longer than the limit."""
