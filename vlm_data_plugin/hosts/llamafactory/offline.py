"""Sets LLaMA-Factory up from a config as training does, but with no GPU and no model weights."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from llamafactory import data
from llamafactory.data import Template
from llamafactory.hparams import DataArguments, FinetuningArguments, ModelArguments, parser
from llamafactory.model import load_tokenizer
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from vlm_data_plugin.hosts.flags import take
from vlm_data_plugin.hosts.llamafactory.patches import SWITCH
from vlm_data_plugin.hosts.settings import HARDWARE_SETTINGS
from vlm_data_plugin.patching import assigned
from vlm_data_plugin.types import Collate


class Tools(NamedTuple):
    """The host's objects that turn rows into batches."""

    template: Template
    tokenizer: PreTrainedTokenizerBase
    processor: ProcessorMixin | None
    stage: str  # the host's data stage: "sft", "kto", or "rm" for preference pairs (also in DPO)

    def collator(self) -> Collate:
        """Returns a new instance of the host's collator for this stage."""
        shared = {"template": self.template, "tokenizer": self.tokenizer, "processor": self.processor}
        collate: Collate
        if self.stage == "sft":
            collate = data.SFTDataCollatorWith4DAttentionMask(compute_dtype=torch.float32, **shared)
        elif self.stage == "kto":
            collate = data.KTODataCollatorWithPadding(**shared)
        else:
            collate = data.PairwiseDataCollatorWithPadding(**shared)
        return collate


def read_settings(words: Sequence[str], scratch: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Reads a config, and separates the settings that need training hardware from the rest.

    Args:
        words: The path of the config file, followed by any `key=value` overrides.
        scratch: A temporary folder that replaces the config's `output_dir`.

    Returns:
        The settings for the host to parse, changed to run on the CPU, and the settings that were removed. The removed
        settings are the hardware settings, `output_dir` and `dataset_loader`.
    """
    with assigned(sys, "argv", ["vlm-stream", *words]):
        hardware, settings = take(parser.read_args(), lambda key: key in (SWITCH, "output_dir", *HARDWARE_SETTINGS))
    return settings | {"use_cpu": True, "output_dir": scratch, "report_to": "none"}, hardware


def load_tools(model_args: ModelArguments, data_args: DataArguments, finetuning_args: FinetuningArguments) -> Tools:
    """Loads the tokenizer, the processor and the template that training would use."""
    model_args.model_max_length = data_args.cutoff_len
    loaded = load_tokenizer(model_args)
    template = data.get_template_and_fix_tokenizer(loaded["tokenizer"], data_args)
    stage = "rm" if finetuning_args.stage == "dpo" else finetuning_args.stage
    return Tools(template, loaded["tokenizer"], loaded["processor"], stage)
