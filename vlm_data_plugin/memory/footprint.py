"""The memory that loading a picture takes at its peak, going by its size alone."""

_DECODED_BYTES = 8  # per pixel: Pillow's four, and one copy while resizing
_PROCESSED_BYTES = 72  # per pixel: three float32 channels, in about six copies from normalising to hand-over


def picture_bytes(pixels: int, processed_pixels: float) -> int:
    """`processed_pixels` is the most that the host passes on to the model."""
    return int(pixels * _DECODED_BYTES + min(pixels, processed_pixels) * _PROCESSED_BYTES)
