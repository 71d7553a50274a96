"""One image, clip or sound of a row, and the size at which the model is to see it."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

Kind = Literal["image", "video", "audio"]
Decoding = Literal["host", "exact", "fast"]  # `host` takes no shortcut at all
KINDS: tuple[Kind, ...] = ("image", "video", "audio")


class Shape(NamedTuple):
    width: int
    height: int
    frames: int = 1
    seconds: float = 0  # from the first frame to the last
    start: float = 0  # the time of the first frame, where a row asks for a segment of the file


@dataclass(frozen=True, eq=False)
class Media:
    kind: Kind
    source: Any  # a path, bytes, a PIL image, a list of frames, or anything else that the host takes
    placeholder: str  # what stands for it in the text
    number: int = 0  # among the record's media of this kind
    shape: Shape | None = None  # from its header; None for what cannot be resized, such as audio
    target: Shape | None = None  # None leaves it as it is
    blank: bool = False  # it is only being measured, so any pixels will do
    scale: float = 1  # the share of each side that `target` leaves, of the size that the host would have used
    follows_exif: bool = False  # whatever the options say, since its dataset has it decoded so
    mode: str | None = None  # that such a dataset converts it to

    @property
    def is_video_file(self) -> bool:
        """As against a list of frames."""
        return self.kind == "video" and not isinstance(self.source, list)

    def resized(self, target: Shape) -> "Media":
        return replace(self, target=target)


def describe(source: Any) -> str:
    if isinstance(source := getattr(source, "label", source), str):
        return source if len(source) <= 300 else f"{source[:60]}..."
    return "an embedded file"
