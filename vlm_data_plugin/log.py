"""The plugin's logger. The hosts configure only their own loggers, so ours needs a handler to be seen."""

import logging
import os

logger = logging.getLogger("vlm_data_plugin")


def show_messages() -> None:
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("[vlm-stream] %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False


def announce(message: str, level: int = logging.INFO) -> None:
    """Log something that every rank knows, on the first rank only."""
    if os.environ.get("RANK", "0") == "0":
        logger.log(level, message)


def format_bytes(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if abs(size) >= 2**30 else f"{size / 2**20:.0f} MiB"
