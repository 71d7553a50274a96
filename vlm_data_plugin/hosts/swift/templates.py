"""Lists what each template needs from the model to encode and collate, which decides whether workers can be used.

A worker is a fork of the rank. A worker can read the model's attributes, but must never touch CUDA, where the weights
are. ms-swift's `use_model` flag does not distinguish these two uses. So the lists below come from reading the code of
each class: `_encode`, `replace_tag`, `_data_collator`, `packing_row` and the functions that they call. `_post_encode`
is not considered, because that method runs in the trainer.
"""

from enum import Enum, auto

from vlm_data_plugin.hosts.swift.versions import Template

# A user sets this attribute to True on a template class that needs no more than `Need.ATTRIBUTES`.
SAFE_IN_WORKERS = "vlm_stream_workers"


class Need(Enum):
    """What a template needs from the model, in addition to the processor.

    Attributes:
        NOTHING: The template does not use the model.
        ATTRIBUTES: The template reads a config, a dtype, a preprocessor or the rule for position IDs. A model without
            weights has all of these.
        VISION_TOWER: As `ATTRIBUTES`, but ms-swift cannot build the model without the weights of the vision tower.
        NETWORK: The template runs a neural network.
        UNKNOWN: The template sets `use_model`, and is on none of the lists in this module.
    """

    NOTHING = auto()
    ATTRIBUTES = auto()
    VISION_TOWER = auto()
    NETWORK = auto()
    UNKNOWN = auto()

    @property
    def rules_out_workers(self) -> bool:
        """Whether rows must be encoded in the rank, because the template may use the GPU."""
        return self in (Need.NETWORK, Need.UNKNOWN)


# The template classes of ms-swift 3 and 4. Subclasses are listed too, since a subclass may need more than its base.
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
        # Qwen2-VL's template, and the templates that are built on it.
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
        # These templates do not set `use_model`, but their processor holds an image tokenizer on the GPU.
        "Emu3ChatTemplate", "Emu3GenTemplate",
    ),
}  # fmt: skip
_NEEDS = {name: need for need, names in _CLASSES.items() for name in names}


def need_of(template: Template) -> Need:
    """Returns what `template` needs from the model.

    A class that is not listed can use workers only if the class sets `SAFE_IN_WORKERS`, or if the class neither sets
    `use_model` nor inherits from a template that runs a network.
    """
    own = type(template)
    if getattr(template, SAFE_IN_WORKERS, False):
        return Need.ATTRIBUTES if template.use_model else Need.NOTHING
    if any(_listed(base) is Need.NETWORK for base in own.__mro__):
        return Need.NETWORK
    return _listed(own) or (Need.UNKNOWN if template.use_model else Need.NOTHING)


def describe_unknown(template: Template) -> str:
    """Returns the explanation and the advice for a template whose need is `Need.UNKNOWN`."""
    return (
        f"{type(template).__name__} sets use_model, and the plugin does not know what it does with the model. "
        f"If the template needs no weights and no GPU to encode and collate, set {SAFE_IN_WORKERS} = True on its class."
    )


def _listed(template_class: type) -> Need | None:
    is_hosts = template_class.__module__.startswith("swift.")  # a user's class may have the same name
    return _NEEDS.get(template_class.__name__) if is_hosts else None
