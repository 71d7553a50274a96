"""A loaded row as text, in full or in brief. These are the functions that `preview` gives to its workers.

Both collate the row first, so that one which only the collator refuses is unusable here, as it is in training.
"""

import itertools
from pathlib import Path

import numpy as np
from PIL import Image

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.fitting.placeholders import reveal_placeholders
from vlm_data_plugin.loader.work import collate_alone
from vlm_data_plugin.log import printable
from vlm_data_plugin.media.images import render_image
from vlm_data_plugin.report.token_text import render_tokens
from vlm_data_plugin.report.tokenizer import Tokenizer
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.row_loader import Sample
from vlm_data_plugin.types import Collate, Media, Shape, describe

_CHARACTERS_SHOWN = 60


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
