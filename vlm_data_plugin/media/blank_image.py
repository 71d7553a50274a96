"""A black image for counting tokens, which costs nothing to resize."""

from typing import Any

from PIL import Image


class BlankImage(Image.Image):
    """An RGB image that gets its pixels when they are first asked for. From then on it is like any other."""

    _has_pixels = True  # as Pillow's own copies have

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._size = size
        self._mode = "RGB"
        self._has_pixels = False

    def load(self) -> Any:
        if not self._has_pixels:
            self.im = Image.new(self.mode, self.size).im
            self._has_pixels = True
        return super().load()

    def convert(self, mode: str | None = None, *args: Any, **kwargs: Any) -> Image.Image:
        if self._has_pixels or mode != self.mode:
            return super().convert(mode, *args, **kwargs)
        return BlankImage(self.size)

    def resize(self, size: tuple[int, int], *args: Any, **kwargs: Any) -> Image.Image:
        width, height = size
        if self._has_pixels or min(width, height) < 1:  # which Pillow refuses
            return super().resize(size, *args, **kwargs)
        return BlankImage((width, height))
