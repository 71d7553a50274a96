"""Puts rows through every multimodal plugin of LLaMA-Factory whose processor can be built offline.

    python -m scripts.survey_plugins

It prints the table in docs/fitting.md. The processors are the real classes with their default settings, on a toy
tokenizer, so the released models may count differently. The plugin reads nothing from this file.
"""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as tf
from llamafactory.data import SFTDataCollatorWith4DAttentionMask, get_template_and_fix_tokenizer, loader
from llamafactory.data.mm_plugin import PLUGINS
from llamafactory.hparams import DataArguments, ModelArguments
from llamafactory.model.patcher import patch_processor

from tests.support.data import clip, photo
from tests.support.probe.trainer_probe import digest
from tests.support.tiny_models import QWEN_TOKENS, internvl, llava, make_tokenizer, pixtral, qwen, qwen2_audio
from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import OverlongRow
from vlm_data_plugin.hosts.llamafactory.encoder import TemplateEncoder
from vlm_data_plugin.hosts.llamafactory.rows import to_columns
from vlm_data_plugin.rows.row_loader import LoadOptions, RowLoader
from vlm_data_plugin.types import KINDS, Media, Row

COUNTED = {"shapes": "from the size", "blanks": "on a blank image", "pixels": "on the real image"}
CLIP_336 = {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}}
LLAVA = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}


def tokenizer(*tokens: str, **named: str) -> Any:
    special = list(dict.fromkeys([*tokens, *named.values()]))
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "extra_special_tokens": named}
    return make_tokenizer(["<pad>", "<s>", "</s>"], special, **roles)


def gemma_tokenizer(image: str, **more: str) -> Any:
    marks = {
        f"{edge}o{kind[0]}_token": f"<{word}_of_{kind}>"
        for edge, word in [("b", "start"), ("e", "end")]
        for kind in ("image", "audio")
    }
    return tokenizer(image_token=image, audio_token="<audio_soft_token>", **marks, **more)


def paligemma() -> Any:
    images = tf.SiglipImageProcessor()
    images.image_seq_length = 256
    return tf.PaliGemmaProcessor(images, tokenizer(image_token="<image>"))


def ernie() -> Any:
    edges = {
        f"{kind}_{edge}_token": f"<|{kind}_{edge}|>".upper() for kind in ("image", "video") for edge in ("start", "end")
    }
    words = tokenizer(image_token="<|IMAGE_PLACEHOLDER|>", video_token="<|VIDEO_PLACEHOLDER|>", **edges)
    return tf.Ernie4_5_VLMoeProcessor(
        tf.Ernie4_5_VLMoeImageProcessor(), words, tf.Ernie4_5_VLMoeVideoProcessor(draw_on_frames=False)
    )


def omni() -> Any:
    named = {f"{kind}_token": f"<|{kind.upper()}|>" for kind in KINDS}
    named |= {f"{kind}_{edge}_token": f"<|{kind}_{edge}|>" for kind in ("vision", "audio") for edge in ("bos", "eos")}
    sounds = tf.WhisperFeatureExtractor(feature_size=128)
    return tf.Qwen2_5OmniProcessor(
        tf.Qwen2VLImageProcessor(), tf.Qwen2VLVideoProcessor(), sounds, tokenizer(*QWEN_TOKENS, **named)
    )


# plugin: a template that uses it, and its processor
PROCESSORS: dict[str, tuple[str, Callable[[], Any]]] = {
    "ernie_vl": ("ernie_vl", ernie),
    "gemma3": ("gemma3", lambda: tf.Gemma3Processor(tf.Gemma3ImageProcessor(), gemma_tokenizer("<image_soft_token>"))),
    "gemma3n": (
        "gemma3n",
        lambda: tf.Gemma3nProcessor(
            tf.Gemma3nAudioFeatureExtractor(), tf.SiglipImageProcessor(), gemma_tokenizer("<image_soft_token>")
        ),
    ),
    "gemma4": (
        "gemma4",
        lambda: tf.Gemma4Processor(
            tf.Gemma4AudioFeatureExtractor(),
            tf.Gemma4ImageProcessor(),
            gemma_tokenizer("<|image|>", video_token="<|video|>"),
            tf.Gemma4VideoProcessor(),
        ),
    ),
    "glm4v": (
        "glm4v",
        lambda: tf.Glm4vProcessor(
            tf.Glm4vImageProcessor(),
            tokenizer("<|begin_of_image|>", "<|end_of_image|>", image_token="<|image|>", video_token="<|video|>"),
            tf.Glm4vVideoProcessor(),
        ),
    ),
    "intern_vl": ("intern_vl", lambda: internvl()[1]),
    "lfm2_vl": ("lfm2_vl", lambda: tf.Lfm2VlProcessor(tf.Lfm2VlImageProcessor(), tokenizer(image_token="<image>"))),
    "llama4": ("llama4", lambda: tf.Llama4Processor(tf.Llama4ImageProcessor(), tokenizer("<|image|>", "<|patch|>"))),
    "llava": ("llava", lambda: llava()[1]),
    "llava_next": (
        "llava_next",
        lambda: tf.LlavaNextProcessor(tf.LlavaNextImageProcessor(**CLIP_336), tokenizer("<image>"), **LLAVA),
    ),
    "llava_next_video": (
        "llava_next_video",
        lambda: tf.LlavaNextVideoProcessor(
            tf.LlavaNextVideoVideoProcessor(**CLIP_336),
            tf.LlavaNextImageProcessor(**CLIP_336),
            tokenizer("<image>", "<video>"),
            **LLAVA,
        ),
    ),
    "mllama": ("mllama", lambda: tf.MllamaProcessor(tf.MllamaImageProcessor(), tokenizer("<|image|>"))),
    "paligemma": ("paligemma", paligemma),
    "pixtral": ("pixtral", lambda: pixtral()[1]),
    "qwen2_audio": ("qwen2_audio", lambda: qwen2_audio()[1]),
    "qwen2_omni": ("qwen2_omni", omni),
    "qwen2_vl": ("qwen2_vl", lambda: qwen(2, False)[1]),
    "qwen3_vl": ("qwen3_vl_nothink", lambda: qwen(3, False)[1]),
    "video_llava": (
        "video_llava",
        lambda: tf.VideoLlavaProcessor(
            tf.VideoLlavaImageProcessor(), tf.VideoLlavaVideoProcessor(), tokenizer("<image>", "<video>"), **LLAVA
        ),
    ),
}


def try_row(encoder: TemplateEncoder, ours: Any, stock: Callable[[Row], Any], media: Media) -> str:
    """Checks a whole row against stock, then says how the same row is fitted into three quarters of its length."""
    messages = {"role": "user", "content": f"{media.placeholder}What?"}, {"role": "assistant", "content": "That."}
    row = Row(messages, (media,))
    try:
        expected = digest(stock(row))
    except Exception as error:
        return f"stock fails here ({type(error).__name__})"

    def load(limit: int) -> Any:
        encoder.limit = limit
        sample = RowLoader(encoder, Config()).load(lambda: row, 0, LoadOptions())
        encoder.verify(batch := ours([dict(sample.features)]))
        return sample, batch

    whole, batch = load(10**6)
    if digest(batch) != expected:
        raise AssertionError(f"The {media.kind} row differs from stock: {digest(batch)} and {expected}")
    try:
        shrunk = "media shrunk" in load(whole.tokens * 3 // 4)[0].changes
    except OverlongRow:
        shrunk = False
    return "shrinks" if shrunk else "fixed size"


def survey(name: str, files: dict[str, str]) -> list[str]:
    template_name, build = PROCESSORS[name]
    processor, data_args = build(), DataArguments(template=template_name, cutoff_len=10**6)
    patch_processor(
        processor, words := processor.tokenizer, ModelArguments(model_name_or_path=name, crop_to_patches=True)
    )
    template = get_template_and_fix_tokenizer(words, data_args)
    host = loader._get_dataset_processor(data_args, "sft", template, words, processor)

    def collator(template: Any) -> Any:
        return SFTDataCollatorWith4DAttentionMask(
            words, template=template, processor=processor, compute_dtype=torch.float32
        )

    def stock(row: Row) -> Any:
        columns = host.preprocess_dataset(
            to_columns(row, {kind: [m.source for m in row.of_kind(kind)] for kind in KINDS})
        )
        return collator(template)([{key: values[0] for key, values in columns.items()}])

    encoder = TemplateEncoder(own := copy.copy(template), words, processor, data_args)
    cells = [COUNTED[encoder.counting_method] if template.mm_plugin.image_token else ""]
    for kind in KINDS:
        takes = getattr(template.mm_plugin, f"{kind}_token")
        cells.append(try_row(encoder, collator(own), stock, Media(kind, files[kind], f"<{kind}>")) if takes else "")
    return cells


def table() -> str:
    with tempfile.TemporaryDirectory() as folder:
        files = {"image": photo(Path(folder, "a.jpg"), (880, 660)), "video": clip(Path(folder, "a.mp4"), 4, (320, 240))}
        files["audio"] = np.zeros(16000, np.float32)
        rows = [[f"`{name}`", *survey(name, files)] for name in PROCESSORS]
    lines = [["Plugin", "Images are counted", "Image", "Video", "Audio"], ["---"] * 5, *rows]
    untried = ", ".join(f"`{name}`" for name in sorted(PLUGINS.keys() - PROCESSORS.keys() - {"base"}))
    text = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    return f"{text}\nNot tried, because transformers does not ship their processors: {untried}.\n"


if __name__ == "__main__":
    print(table())
