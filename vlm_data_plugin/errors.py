"""The exceptions for the two ways in which loading fails: the run cannot continue, or one row cannot be used."""

from typing import Final


class Reason:
    """The reasons why a row was skipped or fitted, as they appear in the ledger.

    Users' scripts match these strings. A custom encoder may use any other string as a reason.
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

    # Valid rows that are skipped because of their length.
    TOO_LONG: Final = "too long"
    CANNOT_BE_FITTED: Final = "cannot be fitted"

    # Fitted rows. One row can have several of these reasons, separated by commas.
    MEDIA_SHRUNK: Final = "media shrunk"
    MEDIA_STRETCHED: Final = "media stretched"
    TURNS_DROPPED: Final = "turns dropped"
    ANSWER_CUT: Final = "answer cut"
    AUDIO_CUT: Final = "audio cut"


LENGTH_REASONS = (Reason.TOO_LONG, Reason.CANNOT_BE_FITTED)
# The reasons that trouble with storage can cause. A host's media reader may raise any error, so the rejections by the
# template and by the collator are included.
READ_REASONS = (
    *(Reason.MISSING_MEDIA, Reason.TRUNCATED_MEDIA, Reason.UNDECODABLE_MEDIA, Reason.IO_ERROR, Reason.KILLS_WORKERS),
    *(Reason.REJECTED_BY_TEMPLATE, Reason.REJECTED_BY_COLLATOR),
)


class StreamError(RuntimeError):
    """The error that the plugin raises when the run cannot continue.

    The message says what happened and what to change. Causes include an invalid option, too many bad rows, and data
    that has changed since the checkpoint. `BadRow` is the error for a single row that can be skipped.
    """


class MissingPackage(StreamError):
    """A package or program that is needed to decode some media is not installed. The row does not count as bad."""


class Outage(StreamError):
    """Storage that worked earlier is unavailable. The row does not count as bad: the rank waits and retries the task.

    Attributes:
        cause: Names the storage and its problem, with no final period.
        remedy: The sentence that tells the user what to do if the outage lasts.
    """

    def __init__(self, cause: str, remedy: str = "Restore the storage, and resume the run.") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}"


class UnusableRow(Exception):
    """One row cannot be used, because the row is broken (`BadRow`) or too long (`OverlongRow`).

    Attributes:
        reason: The kind of problem, which is the same string for all rows that have the problem. See `Reason`.
        detail: What is wrong with this particular row. The default is `reason`.
        media: The name of the image, video or audio file that caused the problem, if there is one.
        tokens: The length of the row, if the row is too long.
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
        """Returns a copy of this error whose `detail` names the sequence of the row that has the problem."""
        return type(self)(self.reason, f"in `{sequence}`, {self.detail}", self.media, self.tokens)


class BadRow(UnusableRow):
    """A record or its media is broken.

    Raise this from an encoder to skip a row. The plugin records the row in the ledger and counts it towards
    `max_bad_fraction`. In training without packing, another row of the same dataset replaces it.

    Args:
        reason: A short name for the kind of problem, such as "no labels". Rows are counted by reason, so use the same
            string for all rows that have the problem.
        detail: What is wrong with this particular row. It is shown after "FILE row N: ". The default is `reason`.
        media: The name of the image, video or audio file that caused the problem, if there is one.
        tokens: The length of the row, if it is known.
    """


class MissingMedia(BadRow):
    """An image, video or audio file was not found at any of the paths that were tried."""


class UnfilledPlaceholder(BadRow):
    """The text has a placeholder such as <image>, but the row has no media of that kind."""

    kind: str = ""  # the kind of media that the placeholder stands for
    found: frozenset[str] = frozenset()  # the kinds of media that the row does have


class MediaTokenInText(BadRow):
    """The text contains a special token that the model reserves for media."""


class OverlongRow(UnusableRow):
    """The row is valid, but longer than the length limit."""
