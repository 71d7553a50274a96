"""Augmentation with torchvision. Name it in the option `transform` as `examples/augment.py:augment`."""

from typing import Any

import numpy as np
from torchvision.transforms import v2

from vlm_data_plugin import BadRow

# No flips or crops: they would make answers about left and right, print or the edges false.
PHOTOMETRIC = v2.Compose(
    [v2.ColorJitter(brightness=0.3, contrast=0.3), v2.RandomApply([v2.GaussianBlur(5, sigma=(0.1, 1.0))], p=0.2)]
)


def augment(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    """torchvision draws from torch's global generator, which is seeded for each row as `rng` is."""
    if any(min(image.size) < 16 for image in sample["images"]):
        raise BadRow("tiny image")
    sample["images"] = [PHOTOMETRIC(image) for image in sample["images"]]
    if not sample.get("objects") and rng.random() < 0.5:  # boxes would have to turn too
        sample["images"] = [v2.RandomRotation(3, v2.InterpolationMode.BILINEAR)(image) for image in sample["images"]]
    return sample
