"""Shows the plugin's messages in LlamaBoard's log pane, which displays the end of a log file every two seconds."""

import atexit
import contextlib
import logging
import os
import time
from functools import cache
from pathlib import Path

from llamafactory.extras.constants import RUNNING_LOG
from llamafactory.extras.misc import is_env_enabled

from vlm_data_plugin.log import logger, printable

_CHARACTERS_SHOWN = 20_000
_POLL_SECONDS = 3  # LlamaBoard waits two seconds between reads, and also needs time to draw its chart


class BoardHandler(logging.Handler):
    """A logging handler that appends to LlamaBoard's log file.

    Messages are buffered until `open` is called, because the host deletes the file after it has parsed its arguments.
    The host's own handler cannot be used, because it writes from a thread that forked workers do not have.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(logging.INFO)
        self._path = path
        self._held: list[str] | None = []
        self._headlines: dict[str, str] = {}  # the latest line of each kind that the user must not miss

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(record.getMessage()).replace("```", "'''")  # backticks would end the pane's code block
        line = f"[{record.levelname}|vlm-stream] {text}\n"
        if hasattr(record, "headline"):
            self._headlines[record.headline] = line
        if self._held is None:
            self._write(line)
        else:
            self._held.append(line)

    def open(self) -> None:
        """Writes the buffered messages, and stops buffering. Further calls do nothing."""
        if self._held is not None:
            self._write("".join(self._held))
            self._held = None
            atexit.register(self._leave_headlines_in_view)

    def _leave_headlines_in_view(self) -> None:
        """Repeats the headlines that are no longer near the end of the file, and waits for LlamaBoard to read them.

        The wait is needed because LlamaBoard does not read the file again after the process has ended.
        """
        if not self._headlines:
            return
        with contextlib.suppress(OSError):
            shown = self._path.read_text(errors="replace")[-_CHARACTERS_SHOWN // 2 :]
            self._write("".join(line for line in self._headlines.values() if line not in shown))
        time.sleep(_POLL_SECONDS)

    def _write(self, text: str) -> None:
        # A failed write is ignored, because the same text also goes to stderr.
        with contextlib.suppress(OSError), self._path.open("a", encoding="utf-8") as file:
            file.write(text)


@cache
def board_handler() -> BoardHandler | None:
    """Returns the handler, or None unless LlamaBoard started this run. The first call attaches it to the logger."""
    folder = os.environ.get("LLAMABOARD_WORKDIR")
    if not folder or not is_env_enabled("LLAMABOARD_ENABLED"):
        return None
    handler = BoardHandler(Path(folder, RUNNING_LOG).absolute())
    logger.addHandler(handler)
    return handler
