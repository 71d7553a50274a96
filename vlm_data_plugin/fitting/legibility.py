"""Finds how far a page, a screenshot, a chart or a screen recording can shrink before its text becomes unreadable.

Legibility depends on the final height of the text in pixels, so this module measures that height. The image is cut into
narrow vertical strips. Within a strip, a word is a band of pixel rows that cross several strokes, with plain background
(the "ground") above and below the band. Large text is found in the same way, in copies of the image at half the size, a
quarter of the size, and so on.

The thresholds are calibrated against what Tesseract can read. docs/fitting.md describes the method and its limits.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlm_data_plugin.media.images import open_grey
from vlm_data_plugin.media.video_reader import key_frames
from vlm_data_plugin.types import Media

Floats = NDArray[np.floating[Any]]

# The smallest legible text, in pixels. These are roughly the dimensions of a 9-pixel font.
_LEGIBLE_CAPITAL = 6.5  # the height of capitals and digits
_LEGIBLE_PITCH = 1.8  # the distance between strokes, which is the limit for dense scripts such as Chinese
_CAPITAL_PER_SMALL_LETTER = 1.45
_UNREADABLE = 1.5  # text that is too small by more than this factor is already unreadable, and is ignored

# The thresholds that distinguish an image of text from a photo with a sign or a watermark.
_MANY_WORDS = 30
_MANY_LINES = 12
_FEWEST_WORDS = 2
_FEWEST_LINES = 3
_FRAMES_SAMPLED = 5

# What a word looks like in a strip, in pixels and in gray levels.
_STRIP = 40
_TALLEST = 12  # a taller band is found in the half-size copy instead
_MARGIN = 4  # the rows above and below a band; on each side, one of these rows must be plain background
_FAINTEST_ROW = 100  # the least sum of gray-level differences between neighboring pixels in a row of a band
_FEWEST_STROKES = 2.5
_STROKES_PER_WORD = 6
_MOST_STAINED_GROUND = 0.13  # how uneven the background may be, as a fraction of the word's contrast
# These limits bound the cost for a large page, where a sample is as informative as the whole page.
_MOST_STRIPS = 32
_MOST_BANDS = 400


class _Words(NamedTuple):
    """The pieces of text that were found. Each array has one entry per piece."""

    # `by_band` and `by_shape` are two estimates of the smallest scale at which a word is legible.
    by_band: Floats  # assumes that the band is as high as the lowercase letters
    by_shape: Floats  # from the tallest letter, and from the distance between strokes
    ground: Floats  # the gray level of the word's background
    line: Floats  # the vertical position in the image, from 0 (top) to 1 (bottom)
    weight: Floats  # the number of words that this entry represents


def least_legible_scale(media: Media, shown: float) -> float:
    """Returns the smallest fraction of each side of the file at which the text in an image or a video is legible.

    Args:
        media: The image or video. This function decodes it.
        shown: The fraction of each side that the host shows without fitting. Text that is already unreadable at that
            size is ignored.

    Returns:
        0 if the media has no text to keep, as in a photo. A value above `shown` if any shrinking would lose text.
    """
    return max((scale * _least_scale_of(grey, shown / scale) for grey, scale in _pictures(media, shown)), default=0)


def _pictures(media: Media, shown: float) -> Iterator[tuple[Image.Image, float]]:
    """Yields the image or a few frames in grayscale, each with its scale relative to the file.

    Each picture is at least as large as the host would show it.
    """
    assert media.shape
    sources = [media.source]
    if media.is_video_file:
        sources = list(key_frames(media.source, media.shape, _FRAMES_SAMPLED))
    elif media.is_frame_list:
        numbers = np.linspace(0, len(media.source) - 1, _FRAMES_SAMPLED).round().astype(int)
        sources = [media.source[number] for number in np.unique(numbers)]
    for source in sources:
        grey = open_grey(source, reduction=int(1 / shown))
        yield grey, max(grey.size) / max(media.shape.width, media.shape.height)


def _least_scale_of(grey: Image.Image, shown: float) -> float:
    words, pixels = _find_words(grey), np.asarray(grey)[::4, ::4]
    if _share_near(pixels, np.median(pixels)) > 0.5:
        # A page may have been scanned sideways. The writing runs in the direction in which more words are found.
        words = max(words, _find_words(grey.transpose(Image.Transpose.TRANSPOSE)), key=lambda each: each.weight.sum())
    if not _is_picture_of_text(pixels, words):
        return 0
    words = _Words(*(values[words.by_band < _UNREADABLE * shown] for values in words))
    if words.weight.sum() < _FEWEST_WORDS:
        return 0
    # `by_shape` mistakes a word such as "ocean" for capitals, so it uses a lower quantile than `by_band`.
    return max(_quantile(words.by_band, words.weight, 0.85), _quantile(words.by_shape, words.weight, 0.55))


def _is_picture_of_text(pixels: NDArray[np.uint8], words: _Words) -> bool:
    """Returns whether the image is mainly text, like a page or a screenshot.

    A photo with a sign or a watermark does not count: it has few words, on a few lines, and much other content.
    """
    count = words.weight.sum()
    lines = 1 + (np.diff(np.sort(words.line)) > 0.01).sum()
    if count >= _MANY_WORDS or min(count, lines) >= _MANY_LINES:  # few words are found on a tilted receipt
        return True
    if count < _FEWEST_WORDS:
        return False
    paper = _share_near(pixels, np.median(words.ground))
    # Only a screenshot has large areas in which neighboring pixels are exactly equal.
    flat = ((pixels[2:, 2:] == pixels[:-2, 2:]) & (pixels[2:, 2:] == pixels[2:, :-2])).mean()
    return bool(paper > 0.9 or (lines >= _FEWEST_LINES and (paper > 0.7 or flat > 0.45)))


def _share_near(pixels: NDArray[np.uint8], ground: np.floating[Any]) -> float:
    """Returns the fraction of the pixels whose gray level is close to `ground`."""
    return float((abs(pixels - np.float32(ground)) < 20).mean())


def _find_words(grey: Image.Image) -> _Words:
    """Returns the words of all sizes, by searching the image and repeatedly halved copies of the image."""
    found, reduction = [np.zeros((len(_Words._fields), 0), np.float32)], 1
    while grey.width >= _STRIP and grey.height >= _TALLEST:
        words = _find_small_words(np.asarray(grey), shortest=3 if reduction == 1 else _TALLEST // 2)
        found.append(np.stack(words._replace(by_band=words.by_band / reduction, by_shape=words.by_shape / reduction)))
        grey, reduction = grey.reduce(2), 2 * reduction
    return _Words(*np.concatenate(found, axis=1))


def _find_small_words(pixels: NDArray[np.uint8], shortest: int) -> _Words:
    """Returns the words whose band is at least `shortest` pixels high, and lower than `_TALLEST`."""
    all_strips = pixels.shape[1] // _STRIP
    chosen = _spread(all_strips, _MOST_STRIPS)
    strips = pixels[:, : all_strips * _STRIP].reshape(len(pixels), all_strips, _STRIP)[:, chosen].astype(np.int16)
    steps = abs(np.diff(strips)).sum(axis=2, dtype=np.int16)  # by row and strip
    # Noise, texture and the vertical lines of a table continue for more rows than any word, so they are subtracted.
    background = _slide(np.maximum, _slide(np.minimum, steps, _TALLEST), _TALLEST)
    steps -= background
    peaks = _slide(np.maximum, steps, _MARGIN)
    is_in_band = (steps > peaks // 3) & (peaks > _FAINTEST_ROW) & (peaks > background)
    edges = np.diff(is_in_band.T.astype(np.int8), prepend=0, append=0)
    strip, top = np.nonzero(edges > 0)
    height = np.nonzero(edges < 0)[1] - top
    bands = np.flatnonzero((height >= shortest) & (height < _TALLEST))
    sample = bands[_spread(len(bands), _MOST_BANDS)]
    weight = all_strips / len(chosen) * len(bands) / max(len(sample), 1)

    rows = (top[sample, None] + np.arange(-_MARGIN, _TALLEST + _MARGIN)).clip(0, len(pixels) - 1)
    where = rows, strip[sample, None]
    words = _measure_bands(strips[where].astype(np.float32), steps[where].astype(np.float32), height[sample])
    words = words._replace(line=top[sample] / len(pixels), weight=words.weight * weight)
    return _Words(*(values[words.weight > 0] for values in words))


def _measure_bands(patches: Floats, steps: Floats, heights: NDArray[np.intp]) -> _Words:
    """Measures each band, and assigns a weight of 0 to the bands that are not words.

    `patches` and `steps` are indexed by band and then by pixel row, starting `_MARGIN` rows above the band.
    """
    past_top = np.arange(patches.shape[1]) - _MARGIN
    past_bottom = past_top - heights[:, None] + 1
    is_inside = (past_top >= 0) & (past_bottom <= 0)
    darkest = np.where(is_inside, patches.min(axis=2), 255).min(axis=1)
    lightest = np.where(is_inside, patches.max(axis=2), 0).max(axis=1)
    contrast = lightest - darkest

    def stain(ground: Floats) -> Floats:
        """Returns how much the margin of each band differs from the gray level `ground`, relative to the contrast.

        The plainest row above the band and the plainest row below it are compared, and the worse of the two counts.
        """
        distance = abs(patches - ground[:, None, None]).mean(axis=2) / contrast[:, None]
        sides = past_top < 0, (past_bottom > 0) & (past_bottom <= _MARGIN)
        return np.asarray(np.maximum(*(np.where(side, distance, 1).min(axis=1) for side in sides)))

    on_dark, on_light = stain(darkest), stain(lightest)
    ground = np.where(on_dark < on_light, darkest, lightest)
    ink = (abs(patches - ground[:, None, None]) > 0.45 * contrast[:, None, None]) & is_inside[:, :, None]
    strokes = (ink[:, :, 1:] & ~ink[:, :, :-1]).sum(axis=(1, 2)) / heights
    pitch = np.maximum(ink.any(axis=1).sum(axis=1), 1) / np.maximum(strokes, 1)

    # A partly covered row counts as a fraction of a row, which measures heights to a fraction of a pixel.
    cover = steps / np.sort(steps * is_inside, axis=1)[:, -3:].mean(axis=1, keepdims=True)
    cover = ((cover - 0.15) / 0.55).clip(0, 1) * ((past_top >= -1) & (past_bottom <= 1))
    band = cover.sum(axis=1)
    stems = (steps / (1.5 * contrast[:, None])).clip(0, 1)
    above = np.minimum.accumulate(stems[:, _MARGIN - 1 :: -1], axis=1).sum(axis=1)  # up to the first clear row
    is_lower = past_top >= heights[:, None] // 2
    capital = above + heights // 2 + (cover * is_lower).sum(axis=1)
    by_band = _LEGIBLE_CAPITAL / (_CAPITAL_PER_SMALL_LETTER * band)
    by_shape = np.maximum(_LEGIBLE_CAPITAL / capital, _LEGIBLE_PITCH / pitch)

    is_word = (strokes >= _FEWEST_STROKES) & (np.minimum(on_dark, on_light) < _MOST_STAINED_GROUND)
    is_word &= pitch < 0.8 * heights  # the serifs of large letters also form a band, but with strokes far apart
    return _Words(by_band, by_shape, ground, np.zeros_like(ground), is_word * strokes / _STROKES_PER_WORD)


def _slide(extreme: np.ufunc, values: NDArray[Any], reach: int) -> NDArray[Any]:
    """Returns the minimum or the maximum of the rows within `reach` of each row. Each pass doubles the reach."""
    reached = 0
    while reached < reach:
        shift, wider = min(reached + 1, reach - reached), values.copy()
        extreme(wider[shift:], values[:-shift], out=wider[shift:])
        extreme(wider[:-shift], values[shift:], out=wider[:-shift])
        values, reached = wider, reached + shift
    return values


def _spread(count: int, most: int) -> NDArray[np.intp]:
    """Returns at most `most` evenly spaced numbers from range(count)."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.intp)


def _quantile(values: Floats, weights: Floats, share: float) -> float:
    order = np.argsort(values)
    return float(values[order][np.searchsorted(weights[order].cumsum(), share * weights.sum())])
