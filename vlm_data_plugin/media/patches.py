"""Lists and applies the plugin's process-wide changes to Pillow and PyAV. Nothing changes until `install` is called."""

import os
from functools import cache

from vlm_data_plugin.patching import Patch, PatchTable

_abandoned_converters: list[object] = []  # keeps a reference to each converter, so that it is never freed


class MediaPatches(PatchTable):
    """The patches to Pillow and PyAV, which `install` applies."""

    PNG_TEXT_LIMIT = Patch(
        "PIL.PngImagePlugin",
        "MAX_TEXT_CHUNK",
        "Raises the size limit for one text chunk of a PNG, since image generators store whole projects in one chunk. "
        "The limit on the total text of a PNG still applies.",
    )
    COLOUR_CONVERTER = Patch(
        "av.video.frame",
        "_thread_local",
        "Drops the color converter that newer PyAV keeps, after a fork. The converter's threads do not exist in the "
        "child process, so using or freeing the converter there would hang.",
        is_optional=True,
    )

    @classmethod
    def library(cls) -> str:
        return "pillow"


@cache
def install() -> None:
    """Applies the patches. Call this before opening any media and before forking workers. Later calls do nothing."""
    png = MediaPatches.PNG_TEXT_LIMIT.owner
    png.MAX_TEXT_CHUNK = max(png.MAX_TEXT_CHUNK, png.MAX_TEXT_MEMORY)
    frames = MediaPatches.COLOUR_CONVERTER.owner
    os.register_at_fork(after_in_child=lambda: _abandon_converter(frames))


def _abandon_converter(frames: object) -> None:
    thread_state = getattr(frames, "_thread_local", None)
    if thread_state is not None:
        _abandoned_converters.append(vars(thread_state).pop("reformatter", None))
