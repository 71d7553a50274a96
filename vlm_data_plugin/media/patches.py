"""What we change in Pillow and PyAV, for the whole process. Nothing is changed until `install` is called."""

import os
from functools import cache

from vlm_data_plugin.patching import Patch, PatchTable

_abandoned_converters: list[object] = []  # referred to for ever, so that they are never freed


class MediaPatches(PatchTable):
    """Those of Pillow and PyAV, which `install` applies."""

    PNG_TEXT_LIMIT = Patch(
        "PIL.PngImagePlugin",
        "MAX_TEXT_CHUNK",
        "Image generators store whole projects in one chunk of a PNG. The limit on all its text still holds.",
    )
    COLOUR_CONVERTER = Patch(
        "av.video.frame",
        "_thread_local",
        "Newer PyAV keeps a converter whose threads a fork lacks. To use it there, or to free it, would hang.",
        is_optional=True,
    )

    @classmethod
    def library(cls) -> str:
        return "pillow"


@cache
def install() -> None:
    """Call it before any media is opened, and before workers are forked. Further calls do nothing."""
    png = MediaPatches.PNG_TEXT_LIMIT.owner
    png.MAX_TEXT_CHUNK = max(png.MAX_TEXT_CHUNK, png.MAX_TEXT_MEMORY)
    frames = MediaPatches.COLOUR_CONVERTER.owner
    os.register_at_fork(after_in_child=lambda: _abandon_converter(frames))


def _abandon_converter(frames: object) -> None:
    thread_state = getattr(frames, "_thread_local", None)
    if thread_state is not None:
        _abandoned_converters.append(vars(thread_state).pop("reformatter", None))
