"""A chat template for the tiny models, which come with none."""

import json

_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text | trim if part.type == 'text' else MEDIA[part.type] }}{% endfor %}{% endif %}"
    "{% for call in message.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_QWEN = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}
_MEDIA = {
    "qwen2_5_vl": _QWEN,
    "qwen3_vl": _QWEN,
    "internvl": {"image": "<IMG_CONTEXT>"},
    "llava": {"image": "<image>"},
    "qwen2_audio": {"audio": "<|audio_bos|><|AUDIO|>"},
}


def template_for(family):
    return _TEMPLATE.replace("MEDIA", json.dumps(_MEDIA[family]))
