"""Sets LLaMA-Factory up from a config as training does, on any CPU and with no weights."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from llamafactory import data
from llamafactory.hparams import parser
from llamafactory.model import load_tokenizer

from vlm_data_plugin.hosts.api import HARDWARE_SETTINGS, assigned, take
from vlm_data_plugin.hosts.llamafactory.patches import SWITCH


class Tools(NamedTuple):
    """What turns rows into batches."""

    template: Any
    tokenizer: Any
    processor: Any
    stage: str  # "rm" for preference pairs

    def collator(self) -> Any:
        parts = {"template": self.template, "tokenizer": self.tokenizer, "processor": self.processor}
        if self.stage == "sft":
            return data.SFTDataCollatorWith4DAttentionMask(compute_dtype=torch.float32, **parts)
        return data.PairwiseDataCollatorWithPadding(**parts)


def read_settings(words: Sequence[str], scratch: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those to parse, and those about hardware. `words` are the config file and any `key=value` overrides."""
    with assigned(sys, "argv", ["vlm-stream", *words]):
        hardware, settings = take(parser.read_args(), {SWITCH, *HARDWARE_SETTINGS}.__contains__)
    return settings | {"use_cpu": True, "output_dir": scratch, "report_to": "none"}, hardware


def load_tools(model_args: Any, data_args: Any, finetuning_args: Any) -> Tools:
    model_args.model_max_length = data_args.cutoff_len
    parts = load_tokenizer(model_args)
    template = data.get_template_and_fix_tokenizer(parts["tokenizer"], data_args)
    return Tools(template, parts["tokenizer"], parts["processor"], "sft" if finetuning_args.stage == "sft" else "rm")
