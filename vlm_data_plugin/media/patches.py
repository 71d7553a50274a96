"""What we change in Pillow and PyAV, for the whole process. Nothing is changed until `install` is called."""

import os
import sys
from functools import cache

_abandoned_converters: list[object] = []  # referred to for ever, so that they are never freed


@cache
def install() -> None:
    """Call it before any media is opened, and before workers are forked. Further calls do nothing."""
    _raise_png_text_limit()
    os.register_at_fork(after_in_child=_abandon_converter)


def _raise_png_text_limit() -> None:
    # Image generators and editors store whole projects in a PNG, and Pillow refuses more than 1 MiB in one chunk.
    # Its limit on all the text of a file still holds.
    from PIL import PngImagePlugin

    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


def _abandon_converter() -> None:
    # Newer PyAV keeps a colour converter whose threads a forked child lacks. To use it, or to free it, would hang.
    state = getattr(sys.modules.get("av.video.frame"), "_thread_local", None)
    if state is not None:
        _abandoned_converters.append(vars(state).pop("reformatter", None))
