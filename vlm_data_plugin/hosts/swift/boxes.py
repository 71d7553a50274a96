"""Keeps ms-swift's grounding `objects` correct when images are shrunk and turns are dropped."""

from collections.abc import Mapping, Sequence
from itertools import chain, cycle, repeat
from typing import Any, NamedTuple

from vlm_data_plugin.errors import BadRow, OverlongRow, Reason
from vlm_data_plugin.types import Row

_BOX, _NAME = "<bbox>", "<ref-object>"


class _Box(NamedTuple):
    """A box or a point as the record stores it, with alternating x and y coordinates."""

    corners: Sequence[float]
    image: int | None  # an index into the record's images, or None if the record has no images


def marks_of(objects: Mapping[str, Any] | None, image_count: int) -> dict[str, Sequence[Any]]:
    """Returns the boxes and the object names of a record's `objects`, in the form of `Row.marks`.

    Raises:
        BadRow: If a coordinate is not a number, or an `image_id` is out of range.
    """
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
    """Returns the `objects` of a row, with each box scaled and renumbered to match the box's image.

    This is the inverse of `marks_of`.

    Raises:
        OverlongRow: If fitting has dropped an image that a remaining box refers to.
    """
    objects = row.fields["objects"]
    images = {media.number: (place, media) for place, media in enumerate(row.of_kind("image"))}
    boxes, places = [], []
    for box in row.marks[_BOX]:
        if box.image is not None and box.image not in images:
            raise OverlongRow(
                Reason.CANNOT_BE_FITTED,
                f"the row fits the length limit only without image {box.image}, but a box refers to that image.",
            )
        place, media = images.get(box.image, (0, None))
        scales = (1.0, 1.0)
        if media and media.target and media.shape and objects.get("bbox_type") != "norm1":
            scales = media.target.width / media.shape.width, media.target.height / media.shape.height
        boxes.append(_scaled(box.corners, scales))
        places.append(place)
    return {**objects, "bbox": boxes, "image_id": places, "ref": list(row.marks[_NAME])}


def _scaled(corners: Sequence[float], scales: tuple[float, float]) -> list[float]:
    """Returns the coordinates multiplied by the x and y scales. An integer stays an integer if its scale is 1."""
    return [value if scale == 1 else value * scale for value, scale in zip(corners, cycle(scales))]
