"""The plugin's logger, and helpers that format its messages.

The hosts configure only their own loggers, so the plugin's logger needs its own handler.
"""

import logging
import os
import re
import sys

logger = logging.getLogger("vlm_data_plugin")

HIDDEN = "***"  # is shown in place of a secret

_ERASE_LINE = "\r\x1b[K"
_URL = re.compile(r"(?P<scheme>://)(?P<password>[^/\s]*@)?(?P<place>[^?\s'\"`]*)(?P<query>\?[^#\s'\"`]*)?")
_OBEYED = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class _Formatter(logging.Formatter):
    line_start = ""  # see `keep_clear_of_progress_bar`

    def format(self, record: logging.LogRecord) -> str:
        message = printable(super().format(record))
        if record.levelno == logging.DEBUG:  # every process logs these, so add the time, the rank and the pid
            message = f"{self.formatTime(record)} rank {os.environ.get('RANK', 0)} pid {record.process}: {message}"
        return f"{self.line_start}[vlm-stream] {message}"


def printable(text: str) -> str:
    """Returns `text` with control codes and text-direction marks escaped, so that dataset text is safe to print."""
    return _OBEYED.sub(lambda match: ascii(match[0])[1:-1], text)


def hide_secrets(text: str) -> str:
    """Returns the text with the user, the password and the query of every URL replaced by `HIDDEN`."""

    def hide(url: re.Match[str]) -> str:
        password, query = f"{HIDDEN}@" if url["password"] else "", f"?{HIDDEN}" if url["query"] else ""
        return f"{url['scheme']}{password}{url['place']}{query}"

    return _URL.sub(hide, text)


def show_messages(log_level: str = "info") -> None:
    """Sends the plugin's log to standard error. A level that was set earlier is kept, unless `log_level` is `debug`."""
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(_Formatter())
        logger.addHandler(handler)
        logger.propagate = False
    if log_level == "debug":
        logger.setLevel(logging.DEBUG)
    elif logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


def keep_clear_of_progress_bar() -> None:
    """Starts each later message on its own line, because a progress bar leaves its line unfinished.

    `tqdm.write` is not enough, because only rank 0 has the bar, while all ranks and workers write to the same output.
    """
    _Formatter.line_start = _ERASE_LINE if sys.stderr.isatty() else "\n"


def announce(message: str, level: int = logging.INFO, headline: str | None = None) -> None:
    """Logs a message on rank 0 only. Use this for facts that are the same on every rank.

    Args:
        message: The text to log.
        level: A level of the `logging` module.
        headline: Marks a message that the user must not miss, by naming its kind, such as "start". The log handler for
            LLaMA Board keeps the latest message of each kind.
    """
    if os.environ.get("RANK", "0") == "0":
        logger.log(level, message, extra={"headline": headline} if headline else None)


def counted(number: int, noun: str) -> str:
    """Returns the number with the singular or plural of `noun`, such as "1 rank" or "1,024 ranks"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def format_bytes(size: float) -> str:
    """Returns a size in bytes as text, such as "1.5 GiB" or "300 MiB"."""
    return f"{size / 2**30:.1f} GiB" if abs(size) >= 2**30 else f"{size / 2**20:.0f} MiB"
