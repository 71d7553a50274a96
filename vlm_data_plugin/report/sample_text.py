"""Formats a loaded row as text, in full or in brief. `preview` runs these functions in its workers.

`full_text` and `start_of_answer` collate the row first, so a row that only the collator rejects is unusable in a
preview, as it is in training.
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
from vlm_data_plugin.types import IGNORED_LABEL, Collate, Media, Row, Shape, describe

_CHARACTERS_SHOWN = 60
_SHORTEST_FOLD = 4
_GREEN = "\033[32;1m{}\033[0m"
_DIM = "\033[2m{}\033[0m"


def full_text(sample: Sample, *, dataset: LazyDataset, collate: Collate, tokenizer: Tokenizer, in_colour: bool) -> str:
    """Returns a line for each of the row's media, followed by the decoded tokens of each of its sequences.

    Raises:
        BadRow: If the collator rejects the row.
    """
    collate_alone(dataset, collate, sample)

    lines = [printable(_media_line(media)) for media in sample.row.media]
    if any(each.name for each in sample.sequences):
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
    """Returns the start of the row's last message, on one line. Raises BadRow if the collator rejects the row."""
    collate_alone(dataset, collate, sample)
    return answer_of(sample.row)


def answer_of(row: Row) -> str:
    """Returns the start of the row's last message, on one line."""
    return " ".join(reveal_placeholders(row.texts()[-1]).split())[:_CHARACTERS_SHOWN]


def save_images(sample: Sample, folder: Path, stem: str) -> list[Path]:
    """Writes the row's images to `folder` as PNG files whose names start with `stem`, and returns their paths.

    The images are written as the host receives them, after any transform and fitting. No file is overwritten.

    Raises:
        StreamError: If a file cannot be written.
    """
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
    """Returns the decoded tokens, with the text that is in the loss marked in green or with brackets.

    Each run of media tokens is folded into one token and a count. No text is marked unless there is one label for each
    token.
    """
    in_loss_style = _GREEN if in_colour else "⟦{}⟧"
    folded_style = _DIM if in_colour else "{}"
    special = set(tokenizer.get_added_vocab().values())
    if len(labels) != len(tokens):
        labels = [IGNORED_LABEL] * len(tokens)

    spans = []
    for is_in_loss, positions in itertools.groupby(range(len(tokens)), lambda i: labels[i] != IGNORED_LABEL):
        text = ""
        for stretch, is_media in _stretches([tokens[position] for position in positions], special):
            if is_media:
                text += folded_style.format(f"[{_decode(stretch[:1], tokenizer)} x {len(stretch):,}]")
            else:
                text += _decode(stretch, tokenizer)
        spans.append(in_loss_style.format(text) if is_in_loss else text)
    return "".join(spans)


def _stretches(tokens: Sequence[int], special: set[int]) -> Iterator[tuple[list[int], bool]]:
    """Splits the tokens into stretches, and yields each stretch with whether it is media.

    Media is a run of one special token. The run may continue after a single other token, such as a line break.
    """
    runs = [list(run) for _, run in itertools.groupby(tokens)]
    is_media = [len(run) >= _SHORTEST_FOLD and (run[0] in special or run[0] < 0) for run in runs]
    for i in range(1, len(runs) - 1):
        if len(runs[i]) == 1 and is_media[i - 1] and runs[i - 1] == runs[i + 1]:
            is_media[i] = True
    for is_folded, numbers in itertools.groupby(range(len(runs)), lambda number: is_media[number]):
        yield [token for number in numbers for token in runs[number]], is_folded


def _decode(tokens: Sequence[int], tokenizer: Tokenizer) -> str:
    """Returns the tokens as printable text. ms-swift uses negative ids for some media, which are shown as numbers."""
    pieces = []
    for is_negative, run in itertools.groupby(tokens, lambda token: token < 0):
        ids = list(run)
        pieces.append(str(ids) if is_negative else tokenizer.decode(ids))
    return printable("".join(pieces))
