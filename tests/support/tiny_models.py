"""Write tiny random-weight vision-language models that both trainers load offline.

The architectures and processors are the real ones from transformers, so media token
counts are those of the full-size models. Only widths, depths and the text vocabulary shrink.

    python -m tests.support.tiny_models OUT_DIR [NAME ...]

| name            | LLaMA-Factory template | ms-swift --model_type / --template |
| qwen2_5_vl      | qwen2_vl               | (ms-swift needs the _ids variant)  |
| qwen2_5_vl_ids  | qwen2_vl               | qwen2_5_vl / qwen2_5_vl            |
| qwen3_vl        | qwen3_vl_nothink       | (ms-swift needs the _ids variant)  |
| qwen3_vl_ids    | qwen3_vl_nothink       | qwen3_vl / qwen3_vl                |
| internvl        | intern_vl              | internvl / internvl_hf             |
| pixtral         | pixtral                | pixtral / pixtral                  |
| llava           | llava                  | llava1_5_hf / llava1_5_hf          |
| qwen2_audio     | qwen2_audio            | qwen2_audio / qwen2_audio          |
| gemma4          | gemma4                 | gemma4 / gemma4                    |
| qwen2_5_omni    | qwen2_omni             | qwen2_5_omni / qwen2_5_omni        |

ms-swift hard-codes Qwen's token ids, so the _ids variants pad the vocabulary to 151,936.
Their logits are large: keep sequences short with them. The last two models need transformers 5.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import tokenizers
import torch
import transformers as tf

QWEN_TOKENS = [
    "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|object_ref_start|>", "<|object_ref_end|>",
    "<|box_start|>", "<|box_end|>", "<|quad_start|>", "<|quad_end|>", "<|vision_start|>",
    "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>", "<|video_pad|>",
]  # fmt: skip
QWEN_FIRST_SPECIAL_ID = 151643
QWEN_VOCAB_SIZE = 151936
TEXT = {
    "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 32768,
}  # fmt: skip
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}

Parts = tuple[tf.PreTrainedModel, tf.ProcessorMixin]


def make_tokenizer(leading: list[str], trailing: list[str], pad_to: int = 0, **roles: Any) -> Any:
    """A byte-level BPE learnt from Python's own help text, with special tokens at either end."""
    learnt = tokenizers.ByteLevelBPETokenizer()
    learnt.train_from_iterator(topics.values(), vocab_size=2000, special_tokens=leading, show_progress=False)
    spec = json.loads(learnt.to_str())
    vocab = spec["model"]["vocab"]
    vocab.update({f"unused{i}": i for i in range(len(vocab), pad_to)})
    backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
    backend.add_special_tokens(trailing)
    must_be_qwens = tf.__version__.startswith("4.") and "<|im_end|>" in trailing  # its processors check the class
    return (tf.Qwen2TokenizerFast if must_be_qwens else tf.PreTrainedTokenizerFast)(tokenizer_object=backend, **roles)


def qwen(generation: int, real_ids: bool) -> Parts:
    tokenizer = make_tokenizer(
        [], QWEN_TOKENS, QWEN_FIRST_SPECIAL_ID if real_ids else 0, eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )
    token_id = tokenizer.convert_tokens_to_ids
    shared = {
        "image_token_id": token_id("<|image_pad|>"),
        "video_token_id": token_id("<|video_pad|>"),
        "vision_start_token_id": token_id("<|vision_start|>"),
        "vision_end_token_id": token_id("<|vision_end|>"),
        "tie_word_embeddings": True,
    }
    text = TEXT | {
        "vocab_size": QWEN_VOCAB_SIZE if real_ids else len(tokenizer),
        "rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]},
        "bos_token_id": tokenizer.pad_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "tie_word_embeddings": True,
    }
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    if generation == 2:
        config = tf.Qwen2_5_VLConfig(text_config=text, vision_config=vision | {"fullatt_block_indexes": []}, **shared)
        images = tf.Qwen2VLImageProcessor(size={"shortest_edge": 3136, "longest_edge": 12845056})
        processor = tf.Qwen2_5_VLProcessor(images, tokenizer, tf.Qwen2VLVideoProcessor())
        return tf.Qwen2_5_VLForConditionalGeneration(config), processor
    config = tf.Qwen3VLConfig(
        text_config=text | {"head_dim": 16}, vision_config=vision | {"deepstack_visual_indexes": [0]}, **shared
    )
    images = tf.Qwen2VLImageProcessor(
        size={"shortest_edge": 65536, "longest_edge": 16777216},
        patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3,
    )  # fmt: skip
    videos = tf.Qwen3VLVideoProcessor(size={"shortest_edge": 4096, "longest_edge": 25165824})
    return tf.Qwen3VLForConditionalGeneration(config), tf.Qwen3VLProcessor(images, tokenizer, videos)


def internvl() -> Parts:
    media = {
        "start_image_token": "<img>", "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>", "video_token": "<video>",
    }  # fmt: skip
    tokenizer = make_tokenizer(
        [], QWEN_TOKENS + list(media.values()),
        eos_token="<|im_end|>", pad_token="<|endoftext|>", extra_special_tokens=media,
    )  # fmt: skip
    config = tf.InternVLConfig(
        text_config=TEXT | {"model_type": "qwen2", "vocab_size": len(tokenizer)},
        vision_config=dict(VISION),
        image_token_id=tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>"),
    )
    size = {"height": 448, "width": 448}
    processor = tf.InternVLProcessor(
        tf.GotOcr2ImageProcessor(size=size), tokenizer, tf.InternVLVideoProcessor(size=size), image_seq_length=256
    )
    return tf.InternVLForConditionalGeneration(config), processor


def pixtral() -> Parts:
    leading = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", *(f"[UNUSED{i}]" for i in range(5, 10))]
    leading += ["[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"]
    tokenizer = make_tokenizer(leading, [], bos_token="<s>", eos_token="</s>", pad_token="<pad>")
    config = tf.LlavaConfig(
        text_config=TEXT | {"model_type": "mistral", "vocab_size": len(tokenizer), "head_dim": 16},
        vision_config=VISION | {"model_type": "pixtral", "patch_size": 16, "image_size": 1024, "head_dim": 16},
        image_token_index=10, vision_feature_layer=-1, vision_feature_select_strategy="full",
    )  # fmt: skip
    return tf.LlavaForConditionalGeneration(config), tf.PixtralProcessor(tf.PixtralImageProcessor(), tokenizer)


def llava() -> Parts:
    tokenizer = make_tokenizer(
        ["<unk>", "<s>", "</s>"], ["<image>", "<pad>"], bos_token="<s>", eos_token="</s>", pad_token="<pad>"
    )
    config = tf.LlavaConfig(
        text_config=TEXT | {"model_type": "llama", "vocab_size": len(tokenizer)},
        vision_config=VISION | {"model_type": "clip_vision_model", "patch_size": 14, "image_size": 336},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"), vision_feature_layer=-1,
    )  # fmt: skip
    images = tf.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336})
    processor = tf.LlavaProcessor(
        images, tokenizer, patch_size=14, vision_feature_select_strategy="default", num_additional_image_tokens=1
    )
    return tf.LlavaForConditionalGeneration(config), processor


def qwen2_audio() -> Parts:
    tokens = [*QWEN_TOKENS[:3], "<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"]
    tokenizer = make_tokenizer([], tokens, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    config = tf.Qwen2AudioConfig(
        text_config=TEXT | {"model_type": "qwen2", "vocab_size": len(tokenizer)},
        audio_config={"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32},
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
        ignore_index=-100,
    )
    processor = tf.Qwen2AudioProcessor(tf.WhisperFeatureExtractor(feature_size=128), tokenizer)
    return tf.Qwen2AudioForConditionalGeneration(config), processor


def gemma4() -> Parts:
    media = {
        "image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", "video_token": "<|video|>",
        "audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>",
    }  # fmt: skip
    marks = [
        mark
        for name in ("turn", "channel", "tool", "tool_call", "tool_response")
        for mark in (f"<|{name}>", f"<{name}|>")
    ]
    tokenizer = make_tokenizer(
        ["<pad>", "<eos>", "<bos>"], [*marks, "<|think|>", '<|"|>', *media.values()],
        bos_token="<bos>", eos_token="<eos>", pad_token="<pad>", extra_special_tokens=media,
    )  # fmt: skip
    ids = {
        f"{name}_token_id": tokenizer.convert_tokens_to_ids(media[f"{name}_token"])
        for name in ("image", "video", "audio", "boi", "eoi")
    }
    text = TEXT | {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "head_dim": 16,
        "global_head_dim": 16,
    }
    text |= {
        "vocab_size": len(tokenizer),
        "vocab_size_per_layer_input": len(tokenizer),
        "hidden_size_per_layer_input": 8,
    }
    vision = VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 512}
    config = tf.Gemma4Config(text_config=text, vision_config=vision, audio_config=None, **ids)
    processor = tf.Gemma4Processor(
        tf.Gemma4AudioFeatureExtractor(), tf.Gemma4ImageProcessor(), tokenizer, tf.Gemma4VideoProcessor()
    )
    return tf.Gemma4ForConditionalGeneration(config), processor


def qwen_omni() -> Parts:
    named = {f"{kind}_token": f"<|{kind.upper()}|>" for kind in ("image", "video", "audio")}
    named |= {f"{kind}_{edge}_token": f"<|{kind}_{edge}|>" for kind in ("vision", "audio") for edge in ("bos", "eos")}
    tokenizer = make_tokenizer(
        [],
        [*QWEN_TOKENS[:9], *named.values()],
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        extra_special_tokens=named,
    )
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in named.items()}
    thinker: dict[str, Any] = {f"{kind}_token_index": ids[f"{kind}_token"] for kind in ("image", "video", "audio")}
    for kind in "vision", "audio":
        thinker |= {
            f"{kind}_start_token_id": ids[f"{kind}_bos_token"],
            f"{kind}_end_token_id": ids[f"{kind}_eos_token"],
        }
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 10000.0}
    thinker["text_config"] = TEXT | {"vocab_size": len(tokenizer), "rope_parameters": rope}
    thinker["vision_config"] = {
        "depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32,
        "fullatt_block_indexes": [],
    }  # fmt: skip
    thinker["audio_config"] = {
        "d_model": 32,
        "encoder_layers": 1,
        "encoder_attention_heads": 2,
        "encoder_ffn_dim": 32,
        "output_dim": 32,
    }
    config = tf.Qwen2_5OmniConfig(thinker_config=thinker, enable_audio_output=False)
    size = {"shortest_edge": 3136, "longest_edge": 12845056}
    audio = tf.WhisperFeatureExtractor(feature_size=128, chunk_length=300)
    processor = tf.Qwen2_5OmniProcessor(
        tf.Qwen2VLImageProcessor(size=size), tf.Qwen2VLVideoProcessor(size=size), audio, tokenizer
    )
    return tf.Qwen2_5OmniForConditionalGeneration(config), processor


BUILDERS: dict[str, Callable[[], Parts]] = {
    "qwen2_5_vl": partial(qwen, 2, False),
    "qwen2_5_vl_ids": partial(qwen, 2, True),
    "qwen3_vl": partial(qwen, 3, False),
    "qwen3_vl_ids": partial(qwen, 3, True),
    "internvl": internvl,
    "pixtral": pixtral,
    "llava": llava,
    "qwen2_audio": qwen2_audio,
    "gemma4": gemma4,
    "qwen2_5_omni": qwen_omni,
}


def main(out: str, *names: str) -> None:
    for name in names or BUILDERS:
        torch.manual_seed(0)
        for part in BUILDERS[name]():
            part.save_pretrained(Path(out, name))
        if name == "qwen2_5_omni":
            torch.save({}, Path(out, name, "spk_dict.pt"))  # the voices, which it loads even if it never speaks
        print(Path(out, name))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
