"""Reads a LLaMA-Factory config as training does, and loads no weights."""

import sys
from collections.abc import Sequence

import torch
from llamafactory import data
from llamafactory.hparams import parser
from llamafactory.model import load_tokenizer

from vlm_data_plugin.hosts.flags import take
from vlm_data_plugin.hosts.hf.ranks import tensor_parallel_size
from vlm_data_plugin.hosts.llamafactory.arguments import parse, request_of
from vlm_data_plugin.hosts.llamafactory.datasets import Datasets
from vlm_data_plugin.hosts.llamafactory.settings import SWITCH
from vlm_data_plugin.hosts.rehearsal import HARDWARE_SETTINGS, Rehearsal
from vlm_data_plugin.hosts.seams import assigned


def rehearse(words: Sequence[str], scratch: str) -> Rehearsal:
    """`words` are the config file and any `key=value` overrides."""
    with assigned(sys, "argv", ["vlm-stream", *words]):
        taken, settings = take(parser.read_args(), {SWITCH, *HARDWARE_SETTINGS}.__contains__)
    settings |= {"use_cpu": True, "output_dir": scratch, "report_to": "none"}
    model_args, data_args, args, finetuning_args, _ = parse(settings, parser._parse_train_args, spot_checks=False)
    model_args.model_max_length = data_args.cutoff_len

    parts, stage = load_tokenizer(model_args), "sft" if finetuning_args.stage == "sft" else "rm"
    template = data.get_template_and_fix_tokenizer(parts["tokenizer"], data_args)
    request = request_of(data_args)
    assert request
    datasets = Datasets(request, model_args, data_args, args, template, stage).load(**parts)
    if stage == "sft":
        collate = data.SFTDataCollatorWith4DAttentionMask(template=template, compute_dtype=torch.float32, **parts)
    else:
        collate = data.PairwiseDataCollatorWithPadding(template=template, **parts)
    evaluation = datasets.get("eval_dataset", {})
    return Rehearsal(
        datasets.get("train_dataset"),
        list(evaluation.values()) if isinstance(evaluation, dict) else [evaluation],
        collate,
        parts["tokenizer"],
        args.per_device_train_batch_size,
        args.gradient_accumulation_steps,
        args.dataloader_drop_last,
        tensor_parallel_size(taken.get("deepspeed")),
    )
