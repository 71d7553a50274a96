"""ms-swift's grounding `objects`, kept true when images shrink and turns are dropped."""

from collections.abc import Mapping, Sequence
from itertools import chain, cycle, repeat
from typing import Any, NamedTuple

from vlm_data_plugin.errors import BadRow, OverlongRow, Reason
from vlm_data_plugin.types import Row

_BOX, _NAME = "<bbox>", "<ref-object>"


class _Box(NamedTuple):
    """A box or a point as the record has it, with x and y in turn."""

    corners: Sequence[float]
    image: int | None  # among the record's images; None if it has none


def marks_of(objects: Mapping[str, Any] | None, image_count: int) -> dict[str, Sequence[Any]]:
    """The boxes and the names of a record's `objects`, as `Row.marks`."""
    if not objects:
        return {}
    boxes = objects.get("bbox") or []
    if not all(isinstance(value, int | float) for corners in boxes for value in corners):
        raise BadRow(Reason.MALFORMED_RECORD, "a box has a coordinate that is not a number.")
    numbers = objects.get("image_id") or []
    if image_count and not all(number in range(image_count) for number in numbers):
        raise BadRow(Reason.MALFORMED_RECORD, f"image_id is {numbers}, but the row has {image_count} image(s).")
    images = chain(numbers, repeat(0)) if image_count else repeat(None)
    return {_BOX: list(map(_Box, boxes, images)), _NAME: objects.get("ref") or []}


def objects_of(row: Row) -> dict[str, Any]:
    """The inverse of `marks_of`, with each box scaled and renumbered as its image was."""
    objects = row.fields["objects"]
    images = {media.number: (place, media) for place, media in enumerate(row.of_kind("image"))}
    boxes, places = [], []
    for box in row.marks[_BOX]:
        if box.image is not None and box.image not in images:
            raise OverlongRow(
                Reason.CANNOT_BE_FITTED, f"it fits only without image {box.image}, which a box refers to."
            )
        place, media = images.get(box.image, (0, None))
        scales = (1.0, 1.0)
        if media and media.target and media.shape and objects.get("bbox_type") != "norm1":
            scales = media.target.width / media.shape.width, media.target.height / media.shape.height
        boxes.append(_scaled(box.corners, scales))
        places.append(place)
    return {**objects, "bbox": boxes, "image_id": places, "ref": list(row.marks[_NAME])}


def _scaled(corners: Sequence[float], scales: tuple[float, float]) -> list[float]:
    """An integer that is not scaled stays an integer."""
    return [value if scale == 1 else value * scale for value, scale in zip(corners, cycle(scales))]
