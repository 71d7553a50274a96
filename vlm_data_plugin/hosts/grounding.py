"""Detects from the processor's class whether a model writes coordinates, such as bounding boxes, in pixels.

The ms-swift adapter does not need this module, because ms-swift's templates declare their coordinate system.
"""

# MiMo-VL also uses Qwen2_5_VLProcessor, and dots.ocr uses a subclass of that processor.
_PIXEL_PROCESSORS = {"Qwen2_5_VLProcessor", "Qwen2_5OmniProcessor"}


def grounds_in_pixels(processor: object) -> bool:
    """Returns whether the processor belongs to a model that writes coordinates in absolute pixels."""
    return any(base.__name__ in _PIXEL_PROCESSORS for base in type(processor).__mro__)
