"""Tells from its processor whether a model gives positions in pixels. ms-swift's templates say that themselves."""

# MiMo-VL uses the first of these, and dots.ocr uses a subclass of it.
_PIXEL_PROCESSORS = {"Qwen2_5_VLProcessor", "Qwen2_5OmniProcessor"}


def grounds_in_pixels(processor: object) -> bool:
    return any(base.__name__ in _PIXEL_PROCESSORS for base in type(processor).__mro__)
