"""The one pass from bytes to pixel values, against the processors that it stands in for."""

import numpy as np
import pytest
from PIL import Image
from transformers import AutoProcessor

from tests.support.data import chat, photo
from tests.support.encoders import load, parts
from tests.support.jobs import HOST, IS_SWIFT_3, model_folder
from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.hosts import normalising
from vlm_data_plugin.hosts.normalising import normalising_late
from vlm_data_plugin.media import kernels
from vlm_data_plugin.media.faults import blaming_the_row
from vlm_data_plugin.media.lazy_image import LazyImage
from vlm_data_plugin.rows.matching import mismatches

pytestmark = pytest.mark.skipif(IS_SWIFT_3, reason="its image processors have no faster path")


@pytest.fixture(scope="module")
def processors(models):
    families = "qwen2_5_vl", "qwen3_vl", "internvl"
    return {family: AutoProcessor.from_pretrained(models / model_folder(family)) for family in families}


@pytest.fixture(params=["compiled", "numpy"])
def agrees(request, monkeypatch):
    """Asserts that a call takes the one pass, and gives what the processor gives alone."""
    if request.param == "numpy":
        monkeypatch.setattr(kernels, "compiled", lambda: None)
    passes, filled_in = [], normalising._filled_in
    monkeypatch.setattr(normalising, "_filled_in", lambda outlines: passes.append(1) or filled_in(outlines))

    def check(processor, inputs, **settings):
        expected = processor(inputs, return_tensors="pt", **settings)
        passes.clear()
        with normalising_late(processor):
            assert list(mismatches(processor(inputs, return_tensors="pt", **settings), expected)) == []
        assert passes

    return check


def noise(random, *shape):
    return random.integers(0, 256, (*shape, 3), np.uint8)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "internvl"])
def test_images_of_any_size_and_form(processors, agrees, family):
    random, processor = np.random.default_rng(0), processors[family].image_processor
    forms = [Image.fromarray, lambda array: LazyImage(Image.fromarray(array)), np.asarray]
    forms += [lambda array: Image.fromarray(array).convert("L")]
    needing_no_resize = [(448, 448), (448, 896), (448, 448)]
    for sizes in [needing_no_resize, *(random.integers(5, 400, (count, 2)) for count in (1, 2, 4))]:
        images = [forms[random.integers(len(forms))](noise(random, *size)) for size in sizes]
        agrees(processor, images, **({"crop_to_patches": True, "max_patches": 4} if family == "internvl" else {}))
    agrees(processor, [Image.fromarray(noise(random, 224, 448))], do_resize=False)
    agrees(processor, [Image.fromarray(noise(random, 3, 40))], image_mean=[0.1, 0.2, 0.3], do_rescale=False)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_videos_of_any_length(processors, agrees, family):
    random, processor = np.random.default_rng(0), processors[family].video_processor
    for lengths in [2], [3], [4, 5, 4]:
        videos = [noise(random, length, 70, 90) for length in lengths]
        agrees(processor, videos, do_sample_frames=False)
        agrees(processor, [list(map(Image.fromarray, video)) for video in videos], do_sample_frames=False)


def test_what_torch_refuses_is_still_the_rows_fault(processors):
    processor = processors["qwen2_5_vl"].image_processor
    with pytest.raises(BadRow, match="RuntimeError"), normalising_late(processor):  # noqa: SIM117
        with blaming_the_row(Reason.REJECTED_BY_TEMPLATE):
            processor([Image.new("RGB", (30, 30))], do_resize=False, return_tensors="pt")


@pytest.mark.skipif(HOST != "swift", reason="only ms-swift's collator copies a row's pixels")
def test_the_pixels_of_a_lone_row_are_collated_without_a_copy(models, tmp_path):
    host = parts(models, "qwen2_5_vl")
    sample, expected = load(host, chat("a-0", images=[photo(tmp_path / "a.jpg")]), 2048)
    host.encoder.decoding = "exact"
    with host.encoder.shortcuts():
        one, two = (host.collate([dict(sample.features) for _ in range(rows)]) for rows in (1, 2))
    assert one["pixel_values"] is sample.features["pixel_values"]
    assert list(mismatches(one, expected)) == []
    assert two["pixel_values"].equal(expected["pixel_values"].repeat(2, 1))
