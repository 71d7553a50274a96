"""The compiled kernels against Pillow and numpy, and what happens without them."""

import numpy as np
import pytest
from PIL import Image

from tests.support.kernel_fuzzing import check_look_up, check_resize, try_bad_arguments
from vlm_data_plugin.media import kernels, resizing
from vlm_data_plugin.media.resizing import image_of, pass_order, resize

NOISE = np.random.default_rng(0).integers(0, 256, (50, 70, 4), np.uint8)


@pytest.fixture(scope="module")
def both_paths(request):
    if request.config.getoption("without_kernels"):
        pytest.skip("the kernels are turned off")
    return [kernels.Kernels(kernels.LIBRARY, portable) for portable in (False, True)]


@pytest.fixture
def unchecked():
    """The kernel has yet to be compared with Pillow, and is compared again after the test."""
    pass_order.cache_clear()
    yield
    pass_order.cache_clear()


@pytest.mark.parametrize(("cases", "most_pixels"), [(250, 40_000), pytest.param(60, 6_000_000, marks=pytest.mark.slow)])
def test_both_paths_give_pillows_pixels(both_paths, cases, most_pixels):
    random = np.random.default_rng(0)
    for _ in range(cases):
        check_resize(both_paths, random, most_pixels)


@pytest.mark.slow
def test_the_longest_side_overflows_nothing(both_paths):
    resample = Image.Resampling.BICUBIC
    line = np.full((1, kernels.LONGEST_SIDE, 4), 255, np.uint8)
    line[:, ::3, 0] = 0
    for pixels, width in (line, 1), (line, 3), (NOISE[:1, :3].copy(), kernels.LONGEST_SIDE):
        for each in both_paths:
            resized = each.resize_axis(pixels, 1, width, resample)
            assert np.array_equal(resized[..., :3], image_of(pixels).resize((width, 1), resample))


def test_any_view_is_looked_up_and_nothing_crashes(both_paths):
    random = np.random.default_rng(0)
    for _ in range(100):
        check_look_up(both_paths, random)
        try_bad_arguments(both_paths, random)


@pytest.mark.parametrize(
    "arguments",
    [(NOISE, 0, 70, 3), (NOISE, 9, 9, 3), (NOISE, 9, 70, 0), (NOISE[::2], 9, 70, 3), (NOISE[..., :3].copy(), 9, 70, 3)],
)
def test_a_pass_that_cannot_be_made_is_refused(both_paths, arguments):
    with pytest.raises(ValueError, match=r"resize"):
        both_paths[0].resize_axis(*arguments)


@pytest.mark.parametrize("is_built", [True, False])
@pytest.mark.parametrize("resample", Image.Resampling)
def test_an_image_or_an_array_is_resized_as_pillow_does(monkeypatch, unchecked, is_built, resample):
    if not is_built:
        monkeypatch.setattr(kernels, "compiled", lambda: None)
    image = image_of(NOISE)
    for source in image, NOISE, NOISE[..., :3]:
        for size in (70, 50), (33, 21), (90, 9):
            assert image_of(resize(source, size, resample)) == image.resize(size, resample)


def test_the_kernel_steps_aside_for_a_pillow_that_it_does_not_match(both_paths, monkeypatch, unchecked):
    """This one differs from every known Pillow on tall images alone."""
    stock = Image.Image.resize

    def changed(image, size, resample):
        return stock(image, size, Image.Resampling.BOX if image.height > 50 * image.width else resample)

    monkeypatch.setattr(Image.Image, "resize", changed)
    tall = NOISE.reshape(700, 5, 4)
    assert pass_order() is None
    assert image_of(resize(tall, (3, 99))) == changed(image_of(tall), (3, 99), Image.Resampling.BICUBIC)


def test_the_trials_tell_the_known_orders_apart():
    answers = {tuple(order(old, new) for old, new in resizing._TRIALS) for order in resizing._PASS_ORDERS}
    assert len(answers) == len(resizing._PASS_ORDERS)
