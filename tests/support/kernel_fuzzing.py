"""Random arguments for the compiled kernels, judged by Pillow and by numpy."""

import contextlib

import numpy as np

from vlm_data_plugin.media.kernels import LONGEST_SIDE
from vlm_data_plugin.media.resizing import FILTERS, image_of, pass_order, resize_with

_ODD_SIDES = [-(2**40), -1, 0, 1, 2, 7, 8, 9, 31, 33, LONGEST_SIDE + 1, 2**31, 2**32 + 8, 2**62]


def check_resize(kernels, random, most_pixels=200_000):
    """Sides run from 1 to 8,000, up and down. Black and white give the largest sums, and clip at both ends."""
    while True:
        old_width, old_height, width, height = (int(8000 ** random.random()) for _ in range(4))
        if random.random() < 0.2:  # near the line where Pillow 13 changes the order of its passes
            height = max(old_height - 2 * (old_width - width) + int(random.integers(-1, 2)), 1)
        if random.random() < 0.1:
            width = old_width
        if max(old_width, width) * max(old_height, height) <= most_pixels:
            break
    pixels = random.integers(0, 256, (old_height, old_width, 4), np.uint8)
    if random.random() < 0.5:
        pixels = (pixels > random.integers(256)) * np.uint8(255)
    resample = FILTERS[random.integers(len(FILTERS))]
    expected = image_of(pixels).resize((width, height), resample)
    for each in kernels:
        resized = resize_with(each, pass_order(), pixels, (width, height), resample)
        case = f"{old_width} x {old_height} to {width} x {height}, {resample.name}, AVX2 {each.uses_avx2}"
        assert np.array_equal(resized[..., :3], expected), case


def check_look_up(kernels, random):
    shape = [*random.integers(1, 4, random.integers(2, 6)), *random.integers(1, 20, 2)]
    source = _view(random, shape, np.uint8)
    if random.random() < 0.3:
        source = np.broadcast_to(source[..., :1, :, :, :], shape)
    order = [*random.permutation(len(shape) - 2), len(shape) - 2, len(shape) - 1]
    target = np.zeros([shape[axis] for axis in order], np.float32).transpose(np.argsort(order))
    tables = random.random((shape[-3], 256), np.float32)
    kernels[0].look_up(source, tables, target)
    assert np.array_equal(target, tables[np.arange(shape[-3])[:, None, None], source])


def try_bad_arguments(kernels, random):
    """Each call works or raises ValueError. Under a sanitizer, that shows that no check is missing."""

    def pick(options):
        return options[random.integers(len(options))]

    def array(shape, usual_type):
        dtype = pick([usual_type] * 8 + [np.uint8, np.float64])
        return _view(random, shape, dtype) if random.random() < 0.3 else np.zeros(shape, dtype)

    def any_shape():
        return list(random.integers(0, 5, random.integers(1, 6)))

    each = pick(kernels)
    shape = pick([any_shape(), [*random.integers(0, 12, 2), 4]])
    sides = [pick([side, pick(_ODD_SIDES)]) for side in (shape[0], shape[1 % len(shape)])]
    with contextlib.suppress(ValueError):
        each.resize_axis(array(shape, np.uint8), *sides, int(random.integers(-1, 6)))

    # Past the wrapper, with sizes that need not be those of the arrays.
    images = [np.zeros((pick([1, 8, 9]), pick([1, 8, 9]), 4), np.uint8) for _ in range(2)]
    claims = [[pick([side, side, pick(_ODD_SIDES)]) for side in image.shape[:2]] for image in images]
    arguments = [value for image, claim in zip(images, claims, strict=True) for value in (image, image.nbytes, *claim)]
    with contextlib.suppress(ValueError):
        each._call("resize_axis", *arguments, int(random.integers(0, 5)), int(random.integers(2)))

    shape = any_shape()
    tables = array([pick([shape[-3 % len(shape)], 1, 3]), pick([256, 256, 255])], np.float32)
    with contextlib.suppress(ValueError):
        each.look_up(array(shape, np.uint8), tables, array(pick([shape, shape, any_shape()]), np.float32))


def _view(random, shape, dtype):
    """Random values of that shape, with the axes stored in any order, backwards and with gaps."""
    order = random.permutation(len(shape))
    steps = random.choice([1, 1, 2, -1], len(shape))
    stored = random.integers(0, 256, [shape[axis] * abs(steps[axis]) for axis in order], np.uint8).astype(dtype)
    return stored.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
