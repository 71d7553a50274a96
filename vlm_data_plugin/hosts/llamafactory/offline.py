"""Sets LLaMA-Factory up from a config as training does, on any CPU and with no weights."""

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
    """What turns rows into batches."""

    template: Template
    tokenizer: PreTrainedTokenizerBase
    processor: ProcessorMixin | None
    stage: str  # "rm" for preference pairs

    def collator(self) -> Collate:
        shared = {"template": self.template, "tokenizer": self.tokenizer, "processor": self.processor}
        collate: Collate
        if self.stage == "sft":
            collate = data.SFTDataCollatorWith4DAttentionMask(compute_dtype=torch.float32, **shared)
        else:
            collate = data.PairwiseDataCollatorWithPadding(**shared)
        return collate


def read_settings(words: Sequence[str], scratch: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those to parse, and those about hardware. `words` are the config file and any `key=value` overrides."""
    with assigned(sys, "argv", ["vlm-stream", *words]):
        hardware, settings = take(parser.read_args(), lambda key: key == SWITCH or key in HARDWARE_SETTINGS)
    return settings | {"use_cpu": True, "output_dir": scratch, "report_to": "none"}, hardware


def load_tools(model_args: ModelArguments, data_args: DataArguments, finetuning_args: FinetuningArguments) -> Tools:
    model_args.model_max_length = data_args.cutoff_len
    loaded = load_tokenizer(model_args)
    template = data.get_template_and_fix_tokenizer(loaded["tokenizer"], data_args)
    stage = "sft" if finetuning_args.stage == "sft" else "rm"
    return Tools(template, loaded["tokenizer"], loaded["processor"], stage)
