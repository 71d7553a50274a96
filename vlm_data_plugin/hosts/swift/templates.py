"""What each template needs of the model to encode and collate, which decides whether workers can do that.

A worker is a fork of the rank. It can read the model's attributes, but must never touch CUDA, where the weights are.
The host's `use_model` does not tell the two apart, so the lists below come from reading each class: `_encode`,
`replace_tag`, `_data_collator`, `packing_row` and what they call. `_post_encode` runs in the trainer, so is left out.
"""

from enum import Enum, auto

from vlm_data_plugin.hosts.swift.versions import Template

# A user sets it to True on a template class that needs no more than `Need.ATTRIBUTES`.
SAFE_IN_WORKERS = "vlm_stream_workers"


class Need(Enum):
    """What a template needs beside its processor."""

    NOTHING = auto()
    ATTRIBUTES = auto()  # a config, a dtype, a preprocessor or the rule for position ids, all there with no weights
    VISION_TOWER = auto()  # the same, of a model that the host cannot build without its vision tower's weights
    NETWORK = auto()  # it runs one
    UNKNOWN = auto()  # it asks for the model, and is on no list

    @property
    def rules_out_workers(self) -> bool:
        return self in (Need.NETWORK, Need.UNKNOWN)


# Of both versions. Each subclass is listed too, since it may need more than its base.
_CLASSES = {
    Need.NOTHING: (
        "DeepseekJanus", "DeepseekVL2Template", "DeepseekVLTemplate",
        "GLM5NextTemplate",
        "LLavaOneVision1_5Template", "LLavaOneVision2Template",
        "MiniCPMO4_5Template", "MiniCPMV2_6Template", "MiniCPMV4_5Template",
        "Molmo2Template",
        "Step3VLTemplate", "StepAudio2MiniTemplate",
    ),
    Need.ATTRIBUTES: (
        "Cog2VideoTemplate", "CogTemplate",
        "GLM4VTemplate", "GLM4_1VTemplate", "GLM4_5VTemplate",
        "MiniCPMV2_5Template", "MiniCPMVTemplate",
        "Ovis1_6Template", "Ovis2Template", "Ovis2_5Template",
        # Qwen2-VL's, and those built on it.
        "Qwen2VLTemplate", "Qwen2_5VLTemplate", "Qwen2_5OmniTemplate", "Qwen3OmniTemplate",
        "Qwen3VLTemplate", "Qwen3VLEmbTemplate", "Qwen3VLRerankerTemplate",
        "Qwen3_5Template", "Qwen3_5EmbTemplate", "Qwen3_8Template",
        "ClefTemplate", "GMETemplate", "JevTemplate", "JinaRerankerM0Template", "OmniJevTemplate",
    ),
    Need.VISION_TOWER: (
        "InternLMXComposer2Template", "InternLMXComposer2_4khdTemplate", "InternLMXComposer2_5Template",
        "LLavaTemplate", "ValleyTemplate", "YiVLTemplate",
    ),
    Need.NETWORK: (
        "MiMoV2Template", "Qwen3TTSTemplate", "StepAudioTemplate",
        # These do not set `use_model`: their processor holds an image tokenizer, on the GPU.
        "Emu3ChatTemplate", "Emu3GenTemplate",
    ),
}  # fmt: skip
_NEEDS = {name: need for need, names in _CLASSES.items() for name in names}


def need_of(template: Template) -> Need:
    """A class that is not listed gets workers only if it is given no model, or says that it is safe."""
    own = type(template)
    if getattr(template, SAFE_IN_WORKERS, False):
        return Need.ATTRIBUTES if template.use_model else Need.NOTHING
    if any(_listed(base) is Need.NETWORK for base in own.__mro__):
        return Need.NETWORK
    return _listed(own) or (Need.UNKNOWN if template.use_model else Need.NOTHING)


def describe_unknown(template: Template) -> str:
    """What to tell the user about a template whose need is `Need.UNKNOWN`."""
    return (
        f"{type(template).__name__} sets use_model, and the plugin does not know what it does with the model. "
        f"If it encodes and collates with no weights and no GPU, set {SAFE_IN_WORKERS} = True on that class."
    )


def _listed(template_class: type) -> Need | None:
    is_hosts = template_class.__module__.startswith("swift.")  # a user's class may have the same name
    return _NEEDS.get(template_class.__name__) if is_hosts else None
