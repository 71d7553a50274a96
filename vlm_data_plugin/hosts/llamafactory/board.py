"""Shows our messages in the log pane of LlamaBoard, which is the end of one file, read every two seconds."""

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
_POLL_SECONDS = 3  # two of waiting, and time to draw the chart


class BoardHandler(logging.Handler):
    """Holds messages back until `open`, since the host deletes the file after its arguments are parsed.

    It appends to the file by itself, since the host's own handler writes in a thread that workers do not have.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(logging.INFO)
        self._path = path
        self._held: list[str] | None = []
        self._headlines: dict[str, str] = {}  # the latest of each kind

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(record.getMessage()).replace("```", "'''")  # which would end the pane's block of code
        line = f"[{record.levelname}|vlm-stream] {text}\n"
        if hasattr(record, "headline"):
            self._headlines[record.headline] = line
        if self._held is None:
            self._write(line)
        else:
            self._held.append(line)

    def open(self) -> None:
        if self._held is not None:
            self._write("".join(self._held))
            self._held = None
            atexit.register(self._leave_headlines_in_view)

    def _leave_headlines_in_view(self) -> None:
        """The pane is not read again once the process has ended."""
        if not self._headlines:
            return
        with contextlib.suppress(OSError):
            shown = self._path.read_text(errors="replace")[-_CHARACTERS_SHOWN // 2 :]
            self._write("".join(line for line in self._headlines.values() if line not in shown))
        time.sleep(_POLL_SECONDS)

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError), self._path.open("a", encoding="utf-8") as file:  # stderr has it too
            file.write(text)


@cache
def board_handler() -> BoardHandler | None:
    """On our logger from the first call. None unless LlamaBoard started this run."""
    folder = os.environ.get("LLAMABOARD_WORKDIR")
    if not folder or not is_env_enabled("LLAMABOARD_ENABLED"):
        return None
    handler = BoardHandler(Path(folder, RUNNING_LOG).absolute())
    logger.addHandler(handler)
    return handler
