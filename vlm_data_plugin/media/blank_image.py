"""Provides a black image for counting tokens. Resizing this image costs nothing."""

from typing import Any

from PIL import Image


class BlankImage(Image.Image):
    """A black RGB image that allocates its pixels on first use, and from then on behaves like any other image."""

    has_pixels = True  # the value for copies that Pillow makes, which do have pixels

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._size = size
        self._mode = "RGB"
        self.has_pixels = False

    def load(self) -> Any:
        if not self.has_pixels:
            self.im = Image.new(self.mode, self.size).im
            self.has_pixels = True
        return super().load()

    def copy(self) -> Image.Image:
        return super().copy() if self.has_pixels else self._like(self.size)

    def __deepcopy__(self, memo: object) -> Image.Image:
        return self.copy()

    def convert(self, mode: str | None = None, *args: Any, **kwargs: Any) -> Image.Image:
        if self.has_pixels or mode != self.mode:
            return super().convert(mode, *args, **kwargs)
        return self._like(self.size)

    def resize(self, size: tuple[int, int], *args: Any, **kwargs: Any) -> Image.Image:
        width, height = size
        if self.has_pixels or min(width, height) < 1:  # Pillow raises its own error for a side below 1
            return super().resize(size, *args, **kwargs)
        return self._like((width, height))

    def _like(self, size: tuple[int, int]) -> "BlankImage":
        """Returns a new blank image of `size`. The new image keeps `info`, as Pillow's own copies do."""
        blank = BlankImage(size)
        blank.info = dict(self.info)
        return blank
