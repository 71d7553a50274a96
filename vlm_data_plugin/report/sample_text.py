"""A loaded row as text, in full or in brief. These are the functions that `preview` gives to its workers.

Both collate the row first, so that one which only the collator refuses is unusable here, as it is in training.

Tokens as text, with what is learnt marked and each stretch of media folded into its length.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.fitting.placeholders import reveal_placeholders
from vlm_data_plugin.hosts.tokenizer import Tokenizer
from vlm_data_plugin.loader.work import collate_alone
from vlm_data_plugin.log import printable
from vlm_data_plugin.media.images import render_image
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.row_loader import Sample
from vlm_data_plugin.types import IGNORED_LABEL, Collate, Media, Shape, describe

_CHARACTERS_SHOWN = 60
_SHORTEST_FOLD = 4
_GREEN = "\033[32;1m{}\033[0m"
_DIM = "\033[2m{}\033[0m"


def full_text(sample: Sample, *, dataset: LazyDataset, collate: Collate, tokenizer: Tokenizer, in_colour: bool) -> str:
    """Returns a line for each of the row's media, and then the tokens of each of its sequences."""
    collate_alone(dataset, collate, sample)

    lines = [printable(_media_line(media)) for media in sample.row.media]
    if len(sample.sequences) > 1:
        for each in sample.sequences:
            lines += ["", f"{each.name}:", render_tokens(each.tokens, each.labels or (), tokenizer, in_colour)]
        return "\n".join(lines)
    tokens, labels = (sample.features.get(name, ()) for name in ("input_ids", "labels"))
    if np.shape(labels) in (np.shape(tokens), (0,)):
        lines += ["", render_tokens(tokens, labels, tokenizer, in_colour)]
    else:
        lines += ["", render_tokens(tokens, (), tokenizer, in_colour), "", f"label: {labels}"]
    return "\n".join(lines)


def start_of_answer(sample: Sample, *, dataset: LazyDataset, collate: Collate) -> str:
    """The first words of its last message, on one line."""
    collate_alone(dataset, collate, sample)
    answer = reveal_placeholders(sample.row.texts()[-1])
    return " ".join(answer.split())[:_CHARACTERS_SHOWN]


def save_images(sample: Sample, folder: Path, stem: str) -> list[Path]:
    """As the host is given them, after any transform and fitting. No file is overwritten."""
    paths = []
    for number, image in enumerate(sample.row.of_kind("image")):
        names = (folder / f"{stem}-image{number}{f'-{copy}' if copy else ''}.png" for copy in itertools.count())
        paths.append(next(name for name in names if not name.exists()))
        try:
            folder.mkdir(parents=True, exist_ok=True)
            render_image(image).convert("RGB").save(paths[-1])
        except OSError as error:
            raise StreamError(
                f"{paths[-1]} cannot be written ({error.strerror}). Give --save another folder."
            ) from None
    return paths


def _media_line(media: Media) -> str:
    name = "a list of frames" if media.is_frame_list else describe(media.source)
    if isinstance(media.source, Image.Image):
        name = "in memory"
    sizes = " -> ".join(_size(shape) for shape in (media.shape, media.target) if shape)
    return f"{media.kind}: {name} {sizes}"


def _size(shape: Shape) -> str:
    frames = f" x {shape.frames:,} frames" if shape.frames > 1 else ""
    return f"{shape.width} x {shape.height}{frames}"


def render_tokens(tokens: Sequence[int], labels: Sequence[int], tokenizer: Tokenizer, in_colour: bool) -> str:
    """Nothing is marked as learnt unless there is one label for each token."""
    learnt_style = _GREEN if in_colour else "⟦{}⟧"
    folded_style = _DIM if in_colour else "{}"
    special = set(tokenizer.get_added_vocab().values())
    if len(labels) != len(tokens):
        labels = [IGNORED_LABEL] * len(tokens)

    spans = []
    for is_learnt, places in itertools.groupby(range(len(tokens)), lambda place: labels[place] != IGNORED_LABEL):
        text = ""
        for stretch, is_media in _stretches([tokens[place] for place in places], special):
            if is_media:
                text += folded_style.format(f"[{_decode(stretch[:1], tokenizer)} x {len(stretch):,}]")
            else:
                text += _decode(stretch, tokenizer)
        spans.append(learnt_style.format(text) if is_learnt else text)
    return "".join(spans)


def _stretches(tokens: Sequence[int], special: set[int]) -> Iterator[tuple[list[int], bool]]:
    """The tokens in stretches, each with whether it is media.

    Media is a run of one special token, which may go on after a single other, such as a line break.
    """
    runs = [list(run) for _, run in itertools.groupby(tokens)]
    is_media = [len(run) >= _SHORTEST_FOLD and (run[0] in special or run[0] < 0) for run in runs]
    for i in range(1, len(runs) - 1):
        if len(runs[i]) == 1 and is_media[i - 1] and runs[i - 1] == runs[i + 1]:
            is_media[i] = True
    for is_folded, numbers in itertools.groupby(range(len(runs)), lambda number: is_media[number]):
        yield [token for number in numbers for token in runs[number]], is_folded


def _decode(tokens: Sequence[int], tokenizer: Tokenizer) -> str:
    """ms-swift has negative ids for some media, which are shown as numbers."""
    pieces = []
    for is_negative, run in itertools.groupby(tokens, lambda token: token < 0):
        ids = list(run)
        pieces.append(str(ids) if is_negative else tokenizer.decode(ids))
    return printable("".join(pieces))
