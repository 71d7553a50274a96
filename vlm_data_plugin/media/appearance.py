"""Converts transparent images and images of more than 8 bits to what a screen shows.

The hosts convert every image straight to RGB, which drops the transparency and clips the values above 255.
"""

import numpy as np
from PIL import ExifTags, Image

from vlm_data_plugin.errors import BadRow, Reason

_ALPHA_MODES = ("LA", "La", "PA", "RGBA", "RGBa")
_NEARLY_BLACK, _NEARLY_WHITE = 16, 224  # on a scale from 0 to 255
_BRIGHT_PERCENTILE = 99.9  # not the maximum, so that a few hot pixels have no effect
_SIGNED = (2,)  # the value of TIFF's SampleFormat tag for signed integers


def is_deep(image: Image.Image) -> bool:
    """Returns whether the image is "deep", which means grayscale with more than 8 bits per pixel."""
    return image.mode.startswith(("I", "F"))


def may_be_transparent(image: Image.Image) -> bool:
    """Returns whether the header declares an alpha channel or a transparent color. No pixel is read."""
    return image.mode in _ALPHA_MODES or "transparency" in image.info


def as_on_screen(image: Image.Image, name: str, bits: int | None = None) -> Image.Image:
    """Returns an opaque 8-bit version of `image`, or `image` itself if nothing has to change.

    Args:
        image: A loaded image.
        name: The name of the image in error messages.
        bits: The bit depth of a deep image. It overrides the depth that the file declares.

    Raises:
        BadRow: If a deep image would be clipped or almost black in 8 bits.
    """
    if is_deep(image):
        return _in_eight_bits(image, name, bits)
    return _on_background(image) if may_be_transparent(image) else image


def _on_background(image: Image.Image) -> Image.Image:
    """Returns a copy of a transparent image on a plain background.

    The background is white, as in a browser. It is black if most of the visible content would vanish on white.
    """
    colours = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    alpha = colours.getchannel("A")
    if alpha.getextrema()[0] == 255:
        return image
    grey, opaque = colours.convert("L"), alpha.point(lambda value: 255 * (value > 127))
    # The image has content but is fully transparent. Some programs leave the alpha channel at zero by mistake.
    if alpha.getextrema()[1] == 0 and len(set(grey.getextrema())) > 1:
        return colours.convert("RGB")
    levels = grey.histogram(opaque)
    is_light_ink = sum(levels) < grey.width * grey.height / 2 and sum(levels[_NEARLY_WHITE:]) > sum(levels) / 2
    flat = Image.new("RGB", image.size, "black" if is_light_ink else "white")
    flat.paste(colours, mask=colours)
    return flat


def _in_eight_bits(image: Image.Image, name: str, bits: int | None) -> Image.Image:
    """Returns an 8-bit copy of a deep image.

    The scale never depends on the pixel values, so that the images of a dataset keep their relative brightness.
    """
    pixels, tags = np.nan_to_num(np.asarray(image, np.float32)), getattr(image, "tag_v2", {})
    brightest = float(np.percentile(np.abs(pixels), _BRIGHT_PERCENTILE))
    depth = bits or _declared_depth(image)
    is_signed = tags.get(ExifTags.Base.SampleFormat) == _SIGNED and depth > 8
    lowest = -(2 ** (depth - 1)) if is_signed else 0
    is_clipped = brightest > lowest + 2**depth or np.percentile(pixels, 100 - _BRIGHT_PERCENTILE) < lowest
    if is_clipped or (not bits and pixels.any() and brightest < _NEARLY_BLACK * 2 ** (depth - 8)):
        problem = f"which {depth} bits cannot hold" if is_clipped else f"which is almost black in {depth} bits"
        raise BadRow(
            Reason.INVISIBLE_IMAGE,
            f"{name} has pixel values from {pixels.min():,.5g} to about {brightest:,.5g}, {problem}. Set the option "
            "image_bits to the bit depth that this dataset uses, such as 12, or save the images in 8 bits.",
            name,
        )
    return Image.fromarray(np.clip((pixels - lowest) / 2 ** (depth - 8), 0, 255).astype(np.uint8))


def _declared_depth(image: Image.Image) -> int:
    """Returns the bit depth that the image's file declares.

    Floats and 32-bit integers declare no range, so they get the 8 bits that the hosts assume.
    """
    tags = getattr(image, "tag_v2", {})
    (stored,) = tags.get(ExifTags.Base.BitsPerSample, (16,))[:1]
    if stored > 16 or image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM", "TIFF")):
        return 8
    most = int(np.max(tags.get(ExifTags.Base.MaxSampleValue, 0)))
    return int(max(most.bit_length(), 8) if most else stored)
