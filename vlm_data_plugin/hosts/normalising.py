"""Lets an image processor tile and reorder in uint8, a quarter of the bytes, and normalise last.

Normalising treats each value by itself, so the result is the same to the bit. That would not hold for a
processor that pads afterwards, so only those that have been read and tested take this path.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from vlm_data_plugin.hosts.patches import TransformersPatches

_KNOWN = {"GotOcr2ImageProcessor", "Qwen2VLImageProcessor", "Qwen2VLVideoProcessor", "Qwen3VLVideoProcessor"}
_CHANNELS = 3
_VALUES_AT_ONCE = 2**17  # few enough for every pass over them to stay in the CPU's cache


@contextmanager
def normalising_late(*processors: Any) -> Iterator[None]:
    with ExitStack() as changes:
        for kind in {type(processor) for processor in processors}:
            if kind.__name__.removesuffix("Fast") in _KNOWN and hasattr(kind, "rescale_and_normalize"):
                changes.enter_context(TransformersPatches.PREPROCESS.wrapped(_preprocess, on=kind))
        yield


def _preprocess(stock: Callable[..., Any], processor: Any, *args: Any, **kwargs: Any) -> Any:
    pictures = args[0] if args else kwargs.get("images") or kwargs["videos"]
    if not all(picture.dtype == torch.uint8 and not picture.is_meta for picture in pictures):
        return stock(processor, *args, **kwargs)
    normalise, postponed = processor.rescale_and_normalize, []

    def postpone(pixels: Any, *args: Any, **kwargs: Any) -> Any:
        postponed.append(lambda values: normalise(values, *args, **kwargs))
        return pixels

    with TransformersPatches.NORMALISE.replaced(staticmethod(postpone), on=type(processor)), _CheapCopies():
        output = stock(processor, *args, **kwargs)
    for name, value in output.items():
        if postponed and name.startswith("pixel_values"):
            is_tensor = torch.is_tensor(value)
            output[name] = _apply(postponed[0], value) if is_tensor else [_apply(postponed[0], v) for v in value]
    return output


class _CheapCopies(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """torch copies bytes one at a time unless their layout is plain. These give the same values sooner."""

    has_stacked = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            function is torch.stack
            and len(args) == 1
            and not (kwargs or {}).get("dim")
            and all(map(_is_bytes, args[0]))
        ):
            # The first stack feeds the resizing, which is three times as fast while the channels stay interleaved.
            is_first, self.has_stacked = not self.has_stacked, True
            return args[0][0][None] if is_first and len(args[0]) == 1 else torch.from_numpy(_stack(args[0]))
        if function is torch.Tensor.reshape and _is_bytes(args[0]) and not args[0].is_contiguous():
            args = torch.from_numpy(_stack(args[:1])[0]), *args[1:]
        return function(*args, **kwargs or {})


def _is_bytes(tensor: Any) -> bool:
    return bool(tensor.dtype == torch.uint8 and tensor.is_cpu and tensor.dim() > 1)


def _stack(tensors: Sequence[Any]) -> Any:
    stacked = np.empty((len(tensors), *tensors[0].shape), np.uint8)
    for target, tensor in zip(stacked, tensors, strict=True):
        run = f"V{tensor.shape[-1]}" if tensor.stride(-1) == 1 else np.uint8  # a whole row moves as one item
        np.copyto(target.view(run), tensor.numpy().view(run), casting="no")
    return stacked


def _apply(normalise: Callable[[Any], Any], pixels: Any) -> Any:
    """A row of patches and a stack of tiles both keep each channel's values together."""
    values_per_channel = pixels.shape[-1] // _CHANNELS if pixels.dim() == 2 else pixels.shape[-2] * pixels.shape[-1]
    planes = pixels.reshape(-1, _CHANNELS, 1, values_per_channel)
    step = max(_VALUES_AT_ONCE // planes[0].numel(), 1)
    result = torch.empty(planes.shape, dtype=normalise(planes[:1, ..., :1]).dtype)
    for start in range(0, len(planes), step):
        result[start : start + step] = normalise(planes[start : start + step])
    return result.view(pixels.shape)
