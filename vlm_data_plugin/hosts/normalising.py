"""Speeds up image processors by cutting pixels into tiles or patches and normalizing them in one pass.

An unpatched processor copies an image five or six times, mostly as floats. This module runs the processor on an
"outline" instead: a tensor with the image's height and width but no channels, and so no values. The processor still
makes every decision, and its own code resizes the real pixels. A byte has only 256 values, so the processor's
normalization runs once on those values to build a lookup table. The plugin itself only arranges the output values. That
order differs between processors, so this path is used only for processors whose code was read and tested.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from vlm_data_plugin.hosts.patches import TransformersPatches
from vlm_data_plugin.media.blank_image import BlankImage
from vlm_data_plugin.media.lazy_image import LazyImage
from vlm_data_plugin.media.resizing import pixels_of
from vlm_data_plugin.media.tiling import Frames, Tables, UnevenSize, write_patches, write_tiles

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, BatchFeature

# A JPEG that `decode: fast` may decode at half size stays a LazyImage until its target size is known.
_Input: TypeAlias = torch.Tensor | LazyImage

_RESIZES_ONCE = "Qwen2VLImageProcessor"
_TILED = {"GotOcr2ImageProcessor"}  # InternVL's image processor
_PATCHED = {"Qwen2VLImageProcessor", "Qwen2VLVideoProcessor", "Qwen3VLVideoProcessor"}
_CHANNELS = 3


@contextmanager
def normalising_late(*processors: object) -> Iterator[None]:
    """Patches these image and video processors to use the fast path inside a `with` block.

    An argument that is None or an unknown processor is ignored.
    """
    classes = {type(processor) for processor in processors if hasattr(processor, "rescale_and_normalize")}
    known = [each for each in classes if _name_of(each) in _TILED | _PATCHED]
    with ExitStack() as patches:
        for each in known:
            patches.enter_context(TransformersPatches.IMAGE_TO_TENSOR.wrapped(_image_to_tensor, on=each))
            patches.enter_context(TransformersPatches.VIDEOS_TO_TENSORS.wrapped(_videos_to_tensors, on=each))
            patches.enter_context(TransformersPatches.PREPROCESS.wrapped(_preprocess, on=each))
        yield


def _name_of(processor_class: type) -> str:
    return processor_class.__name__.removesuffix("Fast")


def _image_to_tensor(
    stock: Callable[..., torch.Tensor], processor: "BaseImageProcessor", image: object, **kwargs: Any
) -> _Input:
    """Returns a view of an RGB image's pixels, instead of the three copies that the processor would make."""
    is_plain = not kwargs.get("input_data_format") and not kwargs.get("device")
    if not (is_plain and isinstance(image, Image.Image) and image.mode == "RGB"):
        return stock(processor, image, **kwargs)
    if isinstance(image, BlankImage) and not image.has_pixels:
        return blank_tensor(_CHANNELS, image.height, image.width)
    if isinstance(image, LazyImage) and image.may_be_halved and _name_of(type(processor)) == _RESIZES_ONCE:
        return image
    return _tensor_of(image)


def blank_tensor(*shape: int) -> torch.Tensor:
    """Returns a black uint8 tensor that takes no memory. It is only for counting tokens, and is never normalized."""
    return torch.zeros((), dtype=torch.uint8).expand(shape)


def _is_blank(pixels: _Input) -> bool:
    return not isinstance(pixels, LazyImage) and not any(pixels.stride())


def _tensor_of(image: Image.Image | torch.Tensor) -> torch.Tensor:
    if not isinstance(image, Image.Image):
        return image
    pixels = image.pixels() if isinstance(image, LazyImage) else pixels_of(image)
    return torch.from_numpy(pixels).permute(2, 0, 1)[:_CHANNELS]


def _videos_to_tensors(
    stock: Callable[..., list[torch.Tensor]], processor: "BaseImageProcessor", videos: list[Any], **kwargs: Any
) -> list[torch.Tensor]:
    """Converts videos to tensors in channels-last memory order, which saves a copy and resizes three times as fast."""
    if not kwargs.get("input_data_format") and all(map(_is_interleaved_video, videos)):
        videos = [torch.from_numpy(np.ascontiguousarray(video)).permute(0, 3, 1, 2) for video in videos]
    return stock(processor, videos, **kwargs)


def _is_interleaved_video(video: object) -> bool:
    """Returns whether `video` is an array of shape (frames, height, width, 3) with a height above 3.

    The processor would mistake a height of 1 or 3 for the channel dimension.
    """
    return isinstance(video, np.ndarray) and video.shape[3:] == (_CHANNELS,) and video.shape[1] > _CHANNELS


def _preprocess(
    stock: Callable[..., "BatchFeature"], processor: "BaseImageProcessor", *args: Any, **settings: Any
) -> "BatchFeature":
    inputs, *more = args or [settings.pop("images" if "images" in settings else "videos")]
    gives_floats = settings.get("do_normalize") and settings.get("return_tensors") == "pt"
    if gives_floats and inputs and not more and all(map(_is_rgb_bytes, inputs)):
        outlines = [_Outline(stock, processor, _off_meta(pixels), settings) for pixels in inputs]
        with suppress(UnevenSize):  # the unpatched processor then raises its own error for the row
            return _filled_in(outlines)
    return stock(processor, list(map(_tensor_of, inputs)), *more, **settings)


def _off_meta(pixels: _Input) -> _Input:
    """Returns a blank tensor in place of a tensor on the meta device, where each operation takes milliseconds."""
    return blank_tensor(*pixels.shape) if isinstance(pixels, torch.Tensor) and pixels.is_meta else pixels


def _is_rgb_bytes(pixels: _Input) -> bool:
    if isinstance(pixels, LazyImage):
        return True
    return bool(pixels.dtype == torch.uint8 and (pixels.is_cpu or pixels.is_meta) and pixels.shape[-3] == _CHANNELS)


def _filled_in(outlines: list["_Outline"]) -> "BatchFeature":
    """Returns the output that the processor would have made for all these inputs, with the real pixel values."""
    output = outlines[0].output
    for name in output:
        parts = [outline.output[name] for outline in outlines]
        if not name.startswith("pixel_values"):
            output[name] = torch.cat(parts)
            continue
        lengths = [len(part) for part in parts]
        output[name] = torch.empty((sum(lengths), *outlines[0].item_shape(parts[0])), dtype=torch.float32)
        for outline, target in zip(outlines, output[name].split(lengths), strict=True):
            outline.write(target.numpy())
    return output


class _Outline:
    """The processor's output for the outline of one image or video. The pixel values in `output` have no channels."""

    def __init__(
        self,
        preprocess: Callable[..., "BatchFeature"],
        processor: "BaseImageProcessor",
        pixels: _Input,
        settings: Mapping[str, Any],
    ) -> None:
        self._pixels = pixels
        self._settings = settings
        self._is_tiled = _name_of(type(processor)) in _TILED
        self._resized: list[torch.Tensor] = []  # for InternVL, the image to cut into tiles and then a thumbnail
        self._tables: Tables | None = None
        with (
            TransformersPatches.RESIZE.wrapped(self._resize, on=processor),
            TransformersPatches.NORMALISE.wrapped(self._normalise, on=processor),
        ):
            self.output = preprocess(processor, [_outline_of(pixels, torch.uint8)], **settings)

    def item_shape(self, values: torch.Tensor) -> tuple[int, ...]:
        """Returns the shape that one tile or patch of `values` has once its channels are added."""
        if self._is_tiled:
            return _CHANNELS, *values.shape[2:]
        return (_CHANNELS * self._settings["temporal_patch_size"] * self._settings["patch_size"] ** 2,)

    def write(self, target: NDArray[np.float32]) -> None:
        """Writes the normalized tiles or patches into `target`. Nothing is written for a blank image or blank video."""
        assert self._tables is not None
        if _is_blank(self._pixels):
            return
        sheets = [_frames_of(sheet) for sheet in self._resized or [_tensor_of(self._pixels)]]
        if self._is_tiled:
            write_tiles(sheets, self._tables, target)
        else:
            (frames,) = sheets
            sizes = (self._settings[name] for name in ("patch_size", "merge_size", "temporal_patch_size"))
            write_patches(frames, self._tables, target, *sizes)

    def _resize(self, stock: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        """Resizes the real pixels, stores the result for `write`, and returns an outline of the new size.

        The returned outline has a float dtype, so that later calls can tell its tiles from the uint8 input.
        """
        given = args[0] if args else kwargs.pop(next(name for name in kwargs if torch.is_tensor(kwargs[name])))
        if given.dtype != torch.uint8:
            return given  # a tile, which already has its final size
        if _is_blank(self._pixels):
            resized = blank_tensor(*given.shape[:-3], _CHANNELS, *stock(given, *args[1:], **kwargs).shape[-2:])
        elif isinstance(self._pixels, LazyImage):
            height, width = stock(given, *args[1:], **kwargs).shape[-2:]
            resized = _tensor_of(self._pixels.resize((width, height), self._settings["resample"]))[None]
        else:
            pixels = _with_padding(self._pixels)[(None,) * (given.dim() - self._pixels.dim())]
            resized = stock(pixels, *args[1:], **kwargs)[..., :_CHANNELS, :, :]
        self._resized.append(resized)
        return _outline_of(resized, torch.float32)

    def _normalise(
        self, stock: Callable[..., torch.Tensor], given: torch.Tensor, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        if self._tables is None:
            every_byte = torch.arange(256, dtype=torch.uint8).repeat(1, _CHANNELS, 1, 1)
            self._tables = stock(every_byte, *args, **kwargs).view(_CHANNELS, -1).numpy()
        return given


def _outline_of(pixels: _Input, dtype: torch.dtype) -> torch.Tensor:
    """Returns an empty tensor with the shape of `pixels`, but with zero channels.

    A `meta` tensor would also work, but costs milliseconds because its operations are written in Python.
    """
    shape = (_CHANNELS, pixels.height, pixels.width) if isinstance(pixels, LazyImage) else pixels.shape
    return torch.empty((*shape[:-3], 0, *shape[-2:]), dtype=dtype)


def _with_padding(pixels: torch.Tensor) -> torch.Tensor:
    """Returns all four channels if `pixels` is a view of RGBX memory, and otherwise `pixels` itself.

    torch resizes four interleaved channels directly, but would first copy three channels into a new layout.
    """
    if pixels.dim() == 3 and pixels.stride() == (1, 4 * pixels.shape[2], 4):
        return pixels.as_strided((4, *pixels.shape[1:]), pixels.stride())
    return pixels


def _frames_of(pixels: torch.Tensor) -> Frames:
    frames: Frames = pixels.numpy().reshape(-1, *pixels.shape[-3:])
    return frames
