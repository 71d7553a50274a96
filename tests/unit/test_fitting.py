"""The rule of fitting, with an encoder that needs no trainer."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont

from tests.support.data import photo
from tests.support.pages import page, prose
from tests.support.workloads import PHOTOS, mosaic
from tests.support.workloads import photo as real_photo
from vlm_data_plugin import Config, Encoded, Encoder
from vlm_data_plugin.errors import OverlongRow
from vlm_data_plugin.fitting.excerpts import excerpt
from vlm_data_plugin.fitting.legibility import least_legible_scale
from vlm_data_plugin.rows.row_loader import LoadOptions, RowLoader
from vlm_data_plugin.types import Media, Row, Shape

IMAGE, END, MASKED = 1000, 1001, -100


class Patches(Encoder):
    """Each letter is a token, and so is each patch of 28 x 28 pixels. Every message has an end token."""

    def __init__(self, limit, shows_labels=True):
        self.limit, self.shows_labels = limit, shows_labels

    def encode(self, row):
        sizes, tokens, labels = (media.target or media.shape for media in row.media), [], []
        for message in row.messages:
            first, *after_images = message["content"].split("<image>")
            new = list(first.encode())
            for text, size in zip(after_images, sizes, strict=False):
                new += [IMAGE] * max(size.width // 28, 1) * max(size.height // 28, 1) + list(text.encode())
            tokens += [*new, END]
            labels += [*new, END] if message["role"] == "assistant" else [MASKED] * (len(new) + 1)
        features = {"input_ids": tokens, "labels": labels}
        return Encoded(tokens, True, lambda: features, labels=labels if self.shows_labels else None)


def row_of(*texts, images=()):
    messages = tuple({"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts))
    return Row(messages, tuple(Media("image", path, "<image>", number) for number, path in enumerate(images)))


def fit(row, limit, shows_labels=True, **options):
    return RowLoader(Patches(limit, shows_labels), Config(**options)).load(lambda: row, 0, LoadOptions())


def text_of(sample):
    return bytes(token for token in sample.features["input_ids"] if token < IMAGE).decode()


@pytest.fixture(scope="module")
def square(tmp_path_factory):
    """400 tokens."""
    return photo(tmp_path_factory.mktemp("images") / "a.jpg", (560, 560))


def test_any_fitted_row_is_a_prefix_that_ends_on_a_label(square):
    @settings(max_examples=200)
    @given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 200), st.integers(1, 300)), min_size=1, max_size=4),
           st.integers(50, 1500))  # fmt: skip
    def check(turns, limit):
        texts = [text for images, asked, said in turns for text in ("<image>" * images + "q" * asked, "a" * said)]
        row = row_of(*texts, images=[square] * sum(turn[0] for turn in turns))
        try:
            sample = fit(row, limit)
        except OverlongRow:
            assert turns[0][0] * 64 + turns[0][1] + 2 > limit
            return
        later = [media.resized(Shape(560, 560)) for media in row.media[len(sample.row.media) :]]
        whole = Patches(limit).encode(Row(row.messages, (*sample.row.media, *later))).load()
        assert sample.features == {name: values[: sample.tokens] for name, values in whole.items()}
        assert sample.tokens <= limit
        assert sample.features["labels"][-1] != MASKED
        assert whole["input_ids"].count(IMAGE) - sample.features["input_ids"].count(IMAGE) == 400 * len(later)

    check()


def test_media_shrinks_before_any_text_is_lost(square):
    sample = fit(row_of("<image>Why?", "a" * 200, images=[square]), 300)
    assert (sample.changes, text_of(sample)) == (["media shrunk"], "Why?" + "a" * 200)


def test_a_cut_answer_has_no_end_token_and_leaves_the_media_half_of_the_limit(square):
    sample = fit(row_of("<image>Why?", "a" * 900, images=[square]), 400)
    assert (sample.changes, sample.tokens) == (["media shrunk", "answer cut"], 400)
    assert sample.features["labels"][-1] == ord("a")
    assert 200 <= sample.features["input_ids"].count(IMAGE) < 240


def test_later_turns_are_dropped_with_their_media(square):
    sample = fit(row_of("One?", "a" * 80, "<image>Two?", "b", images=[square]), 100)
    assert (sample.changes, sample.media_dropped, text_of(sample)) == (["turns dropped"], 1, "One?" + "a" * 80)


@pytest.mark.parametrize(("texts", "shows_labels"), [(["q" * 200, "a"], True), (["q", "a" * 200], False)])
def test_a_long_prompt_and_a_row_with_unseen_labels_are_skipped(texts, shows_labels):
    with pytest.raises(OverlongRow, match="the row has 203 tokens"):
        fit(row_of(*texts), 100, shows_labels)


def test_left_truncation_keeps_the_turns_that_hold_media(square):
    row = row_of("<image>One?", "a", "Two?", "b" * 900, "Three?", "c" * 9, "Four?", "d", images=[square])
    assert text_of(fit(row, 500, overflow="left")) == "One?aThree?cccccccccFour?d"
    assert text_of(fit(row, 500)).startswith("One?aTwo?bbb")


def test_a_number_for_min_image_scale_replaces_the_test_for_print(tmp_path):
    page(prose(800)).save(path := tmp_path / "a.png")
    row = row_of("<image>Read.", "Yes.", images=[str(path)])
    with pytest.raises(OverlongRow, match="print that would blur"):
        fit(row, 200)
    assert fit(row, 200, min_image_scale=0.2).changes == ["media shrunk"]
    with pytest.raises(OverlongRow, match=r"at least 0\.5 of each side"):
        fit(row, 200, min_image_scale=0.5)


def test_an_excerpt_keeps_the_start_and_the_end_of_a_huge_row():
    part = excerpt(row_of("Why?", "start " + "a" * 9000 + " end", *["More?", "b"] * 900, "Last?", "c"), 1000)
    assert part.characters() < 1500
    assert (part.texts()[1][:996], part.texts()[1][-4:], part.texts()[-1]) == ("start " + "a" * 990, " end", "c")


def least_scale(image, folder, shown=1.0):
    image.save(path := folder / "a.png")
    return least_legible_scale(Media("image", str(path), "<image>", shape=Shape(*image.size)), shown)


@pytest.mark.parametrize("font_size", [12, 16, 22, 40, 64])
@pytest.mark.parametrize("look", ["plain", "sideways", "dark", "pale"])
def test_print_may_shrink_to_about_9_pixels(tmp_path, font_size, look):
    sheet = page(prose(400), font_size=font_size)
    sheet = sheet.rotate(90, expand=True) if look == "sideways" else sheet
    sheet = sheet.point(lambda grey: {"dark": 255 - grey, "pale": 170 + grey // 3}.get(look, grey))
    assert 8 <= least_scale(sheet, tmp_path) * font_size <= 10.5


@pytest.mark.parametrize("degrees", [4, 14])
def test_a_tilted_receipt_on_a_photo_is_print(tmp_path, degrees):
    receipt = page(prose(80), (420, 1200), font_size=30).convert("RGBA").rotate(degrees, Image.BICUBIC, expand=True)
    picture = mosaic((2016, 1512), random.Random(0))
    picture.paste(receipt, (600, 100), receipt)
    assert 7 <= least_scale(picture, tmp_path) * 30 <= 12


def test_print_that_the_host_has_made_unreadable_holds_nothing_back(tmp_path):
    assert least_scale(page(prose(800), font_size=16), tmp_path, shown=0.25) == 0


@pytest.mark.parametrize("name", [*PHOTOS, "mosaic"])
@pytest.mark.parametrize("mark", ["none", "watermark", "sign"])
def test_a_photo_shrinks_freely(tmp_path, name, mark):
    picture = mosaic((1280, 720), random.Random(0)) if name == "mosaic" else real_photo(name).copy()
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(16)
    if mark == "sign":
        draw.rectangle((30, 30, 200, 90), "white")
        draw.text((40, 38), "Station Road\nNo entry for cars", "black", font)
    if mark == "watermark":
        draw.text((20, picture.height - 30), "Copyright Example Pictures, all rights reserved", "white", font)
    assert least_scale(picture, tmp_path) == 0
