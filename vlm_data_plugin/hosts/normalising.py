"""Lets an image processor tile and reorder in uint8, a quarter of the bytes, and normalise last.

Normalising treats each value by itself, so the result is the same to the bit. That would not hold for a
processor that pads afterwards, so only those that have been read and tested take this path.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from vlm_data_plugin.hosts.patches import TransformersPatches

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, BatchFeature

_Normalise = Callable[[torch.Tensor], torch.Tensor]

_KNOWN = {"GotOcr2ImageProcessor", "Qwen2VLImageProcessor", "Qwen2VLVideoProcessor", "Qwen3VLVideoProcessor"}
_CHANNELS = 3
_VALUES_AT_ONCE = 2**17  # few enough for every pass over them to stay in the CPU's cache


@contextmanager
def normalising_late(*processors: object) -> Iterator[None]:
    """Takes image and video processors. One that is None or not known is left as it is."""
    with ExitStack() as patches:
        for processor_class in {type(processor) for processor in processors}:
            is_known = processor_class.__name__.removesuffix("Fast") in _KNOWN
            if is_known and hasattr(processor_class, "rescale_and_normalize"):
                patches.enter_context(TransformersPatches.PREPROCESS.wrapped(_preprocess, on=processor_class))
        yield


def _preprocess(
    stock: Callable[..., "BatchFeature"], processor: "BaseImageProcessor", *args: Any, **kwargs: Any
) -> "BatchFeature":
    if args:
        inputs = args[0]
    elif kwargs.get("images"):
        inputs = kwargs["images"]
    else:
        inputs = kwargs["videos"]
    if not all(pixels.dtype == torch.uint8 and not pixels.is_meta for pixels in inputs):
        return stock(processor, *args, **kwargs)
    normalise = processor.rescale_and_normalize
    postponed: list[_Normalise] = []

    def postpone(pixels: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        postponed.append(lambda values: normalise(values, *args, **kwargs))
        return pixels

    with TransformersPatches.NORMALISE.replaced(staticmethod(postpone), on=type(processor)), _CheapCopies():
        output = stock(processor, *args, **kwargs)
    for name, value in output.items():
        if postponed and name.startswith("pixel_values"):
            if torch.is_tensor(value):
                output[name] = _apply(postponed[0], value)
            else:
                output[name] = [_apply(postponed[0], pixels) for pixels in value]
    return output


class _CheapCopies(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Inside a `with` block, `stack` and `reshape` give the same values sooner.

    torch copies bytes one at a time unless their layout is plain, so numpy does the copying.
    """

    has_stacked = False

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_plain_stack = function is torch.stack and len(args) == 1 and not kwargs.get("dim")
        if is_plain_stack and all(map(_is_bytes, args[0])):
            tensors = args[0]
            is_first = not self.has_stacked
            self.has_stacked = True
            # The first stack feeds the resizing, which is three times as fast while the channels stay interleaved.
            if is_first and len(tensors) == 1:
                return tensors[0][None]
            return torch.from_numpy(_stack(tensors))
        if function is torch.Tensor.reshape and _is_bytes(args[0]) and not args[0].is_contiguous():
            contiguous = torch.from_numpy(_stack([args[0]])[0])
            args = (contiguous, *args[1:])
        return function(*args, **kwargs)


def _is_bytes(tensor: torch.Tensor) -> bool:
    return bool(tensor.dtype == torch.uint8 and tensor.is_cpu and tensor.dim() > 1)


def _stack(tensors: Sequence[torch.Tensor]) -> NDArray[np.uint8]:
    stacked = np.empty((len(tensors), *tensors[0].shape), np.uint8)
    for target, tensor in zip(stacked, tensors, strict=True):
        run = f"V{tensor.shape[-1]}" if tensor.stride(-1) == 1 else np.uint8  # a whole row moves as one item
        np.copyto(target.view(run), tensor.numpy().view(run), casting="no")
    return stacked


def _apply(normalise: _Normalise, pixels: torch.Tensor) -> torch.Tensor:
    """Normalises a few values at a time. A row of patches and a stack of tiles both keep each channel together."""
    values_per_channel = pixels.shape[-1] // _CHANNELS if pixels.dim() == 2 else pixels.shape[-2] * pixels.shape[-1]
    planes = pixels.reshape(-1, _CHANNELS, 1, values_per_channel)
    step = max(_VALUES_AT_ONCE // planes[0].numel(), 1)
    result = torch.empty(planes.shape, dtype=normalise(planes[:1, ..., :1]).dtype)
    for start in range(0, len(planes), step):
        result[start : start + step] = normalise(planes[start : start + step])
    return result.view(pixels.shape)
