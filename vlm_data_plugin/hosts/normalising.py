"""Cuts pixels into an image processor's tiles or patches and normalises them, in one pass.

By itself a processor copies an image five or six times, mostly as floats. Here it is given an outline of the image: a
tensor of its size with no channels, and so no values. It still decides everything, and each resize is done on
the real pixels, by its own code. A byte has only 256 values, so its normalising is asked for a table of those. What
is ours is the order of the values, so only processors that have been read and tested take this path.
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

# A JPEG stays an image until its new size is known, if `decode: fast` may then halve it.
_Input: TypeAlias = torch.Tensor | LazyImage

_RESIZES_ONCE = "Qwen2VLImageProcessor"
_TILED = {"GotOcr2ImageProcessor"}  # InternVL's
_PATCHED = {"Qwen2VLImageProcessor", "Qwen2VLVideoProcessor", "Qwen3VLVideoProcessor"}
_CHANNELS = 3
_JOINS = (torch.cat, torch.concat)
_WORTH_NOT_COPYING = 2**18  # values


@contextmanager
def normalising_late(*processors: object) -> Iterator[None]:
    """Takes image and video processors. One that is None or not known is left as it is."""
    classes = {type(processor) for processor in processors if hasattr(processor, "rescale_and_normalize")}
    known = [each for each in classes if _name_of(each) in _TILED | _PATCHED]
    with ExitStack() as patches:
        if known:
            patches.enter_context(_SkipsLoneJoins())
        for each in known:
            patches.enter_context(TransformersPatches.IMAGE_TO_TENSOR.wrapped(_image_to_tensor, on=each))
            patches.enter_context(TransformersPatches.VIDEOS_TO_TENSORS.wrapped(_videos_to_tensors, on=each))
            patches.enter_context(TransformersPatches.PREPROCESS.wrapped(_preprocess, on=each))
        yield


def _name_of(processor_class: type) -> str:
    return processor_class.__name__.removesuffix("Fast")


class _SkipsLoneJoins(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Inside a `with` block, joining one large tensor gives that tensor, and no copy.

    Templates join a row's images and collators a batch's rows, and often there is just one. For these processors,
    neither writes to what it has joined.
    """

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function in _JOINS and args and len(args[0]) == 1 and "out" not in kwargs:
            (only,) = args[0]
            if only.is_floating_point() and only.is_contiguous() and only.numel() >= _WORTH_NOT_COPYING:
                return only
        return function(*args, **kwargs)


def _image_to_tensor(
    stock: Callable[..., torch.Tensor], processor: "BaseImageProcessor", image: object, **kwargs: Any
) -> _Input:
    """A view of an RGB image's pixels, where the processor would make three copies."""
    is_plain = not kwargs.get("input_data_format") and not kwargs.get("device")
    if not (is_plain and isinstance(image, Image.Image) and image.mode == "RGB"):
        return stock(processor, image, **kwargs)
    if isinstance(image, BlankImage) and not image.has_pixels:
        return blank_tensor(_CHANNELS, image.height, image.width)
    if isinstance(image, LazyImage) and image.may_be_halved and _name_of(type(processor)) == _RESIZES_ONCE:
        return image
    return _tensor_of(image)


def blank_tensor(*shape: int) -> torch.Tensor:
    """Returns black pixels that take no memory. They are only for counting tokens, and are never normalised."""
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
    """Keeps their channels interleaved, which saves a copy and makes resizing three times as fast."""
    if not kwargs.get("input_data_format") and all(map(_is_interleaved_video, videos)):
        videos = [torch.from_numpy(np.ascontiguousarray(video)).permute(0, 3, 1, 2) for video in videos]
    return stock(processor, videos, **kwargs)


def _is_interleaved_video(video: object) -> bool:
    """A height of 1 or 3 would be taken for the channels."""
    return isinstance(video, np.ndarray) and video.shape[3:] == (_CHANNELS,) and video.shape[1] > _CHANNELS


def _preprocess(
    stock: Callable[..., "BatchFeature"], processor: "BaseImageProcessor", *args: Any, **settings: Any
) -> "BatchFeature":
    inputs, *more = args or [settings.pop("images" if "images" in settings else "videos")]
    gives_floats = settings.get("do_normalize") and settings.get("return_tensors") == "pt"
    if gives_floats and inputs and not more and all(map(_is_rgb_bytes, inputs)):
        outlines = [_Outline(stock, processor, pixels, settings) for pixels in inputs]
        with suppress(UnevenSize):  # the processor will say what is wrong, and the row gets the blame
            return _filled_in(outlines)
    return stock(processor, list(map(_tensor_of, inputs)), *more, **settings)


def _is_rgb_bytes(pixels: _Input) -> bool:
    if isinstance(pixels, LazyImage):
        return True
    return bool(pixels.dtype == torch.uint8 and pixels.is_cpu and pixels.shape[-3] == _CHANNELS)


def _filled_in(outlines: list["_Outline"]) -> "BatchFeature":
    """What the processor would have made of them all."""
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
    """What a processor makes of one image or video. In `output`, the pixel values have no channels."""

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
        self._resized: list[torch.Tensor] = []  # InternVL's are a sheet of tiles, and then a thumbnail
        self._tables: Tables | None = None
        with (
            TransformersPatches.RESIZE.wrapped(self._resize, on=processor),
            TransformersPatches.NORMALISE.wrapped(self._normalise, on=processor),
        ):
            self.output = preprocess(processor, [_outline_of(pixels, torch.uint8)], **settings)

    def item_shape(self, values: torch.Tensor) -> tuple[int, ...]:
        """That of one tile or patch of `values`, were the channels there."""
        if self._is_tiled:
            return _CHANNELS, *values.shape[2:]
        return (_CHANNELS * self._settings["temporal_patch_size"] * self._settings["patch_size"] ** 2,)

    def write(self, target: NDArray[np.float32]) -> None:
        """Fills in the pixel values."""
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
        """The outline that comes back has floats, which tells what was cut from it apart from the input."""
        given = args[0] if args else kwargs.pop(next(name for name in kwargs if torch.is_tensor(kwargs[name])))
        if given.dtype != torch.uint8:
            return given  # a tile, which has its size already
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
    """A `meta` tensor would do, but costs milliseconds, since its operations are written in Python."""
    shape = (_CHANNELS, pixels.height, pixels.width) if isinstance(pixels, LazyImage) else pixels.shape
    return torch.empty((*shape[:-3], 0, *shape[-2:]), dtype=dtype)


def _with_padding(pixels: torch.Tensor) -> torch.Tensor:
    """All four channels, if it is a view of RGBX. torch resizes those where they lie, and would repack three."""
    if pixels.dim() == 3 and pixels.stride() == (1, 4 * pixels.shape[2], 4):
        return pixels.as_strided((4, *pixels.shape[1:]), pixels.stride())
    return pixels


def _frames_of(pixels: torch.Tensor) -> Frames:
    frames: Frames = pixels.numpy().reshape(-1, *pixels.shape[-3:])
    return frames
