"""The two ways in which loading fails: the run cannot go on, or one row cannot be used."""

# The reasons for which a sound row is skipped. Such rows do not count as bad.
TOO_LONG = "too long"
CANNOT_BE_FITTED = "cannot be fitted"
LENGTH_REASONS = (TOO_LONG, CANNOT_BE_FITTED)


class StreamError(RuntimeError):
    """The run cannot go on. The message says what happened and what to change."""


class UnusableRow(Exception):
    """One row cannot be used. `reason` is the kind of fault, and the same for all rows that have it."""

    def __init__(self, reason: str, detail: str, media: str | None = None, tokens: int | None = None) -> None:
        super().__init__(reason, detail, media, tokens)
        self.reason = reason
        self.detail = detail
        self.media = media
        self.tokens = tokens

    def __str__(self) -> str:
        return self.detail


class BadRow(UnusableRow):
    """The record or its media is broken."""


class MissingMedia(BadRow):
    """A media file is in none of the places that were tried."""


class OverlongRow(UnusableRow):
    """The row is sound, but longer than the limit."""
