"""Reads ms-swift's flags as training does, and loads no weights."""

from collections.abc import Sequence

import torch
from swift.utils import parse_args

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.flags import take
from vlm_data_plugin.hosts.hf.ranks import tensor_parallel_size
from vlm_data_plugin.hosts.rehearsal import HARDWARE_SETTINGS, Rehearsal
from vlm_data_plugin.hosts.swift.datasets import Datasets
from vlm_data_plugin.hosts.swift.encoder import needs_weights
from vlm_data_plugin.hosts.swift.versions import RLHFArguments, SftArguments
from vlm_data_plugin.hosts.swift.workflow import install, typed_flags

_ON_ANY_CPU = ["--use_cpu", "true", "--torch_dtype", "float32", "--bf16", "false", "--fp16", "false"]


def rehearse(words: Sequence[str], scratch: str) -> Rehearsal:
    """`words` are the flags of `swift sft` or `swift rlhf`, with or without those two words."""
    install()
    first = next((place for place, word in enumerate(words) if word.startswith("--")), 0)
    taken, flags = take(list(words[first:]), {*HARDWARE_SETTINGS, "sequence_parallel_size"}.__contains__)
    takes_pairs = "rlhf" in words[:first] or any(flag.startswith("--rlhf_type") for flag in flags)
    flags += [*_ON_ANY_CPU, "--report_to", "none", "--output_dir", scratch]
    args, unknown = parse_args(RLHFArguments if takes_pairs else SftArguments, flags)
    if unknown and not args.ignore_args_error:
        raise StreamError(f"ms-swift does not know {' '.join(unknown)}. Give the flags that you train with.")

    template = args.get_template(args.get_model_processor(load_model=False)[1])
    template.set_mode("rlhf" if takes_pairs else "train")
    if needs_weights(template):
        raise StreamError(f"The template {args.template} runs the model on every row, so only training can check it.")
    if template.use_model:  # for position ids
        with torch.device("meta"):
            template.dummy_model = args.get_model_processor(return_dummy_model=True)[0]
    training, evaluation = Datasets(args, typed_flags(args), spot_checks=False).load(template)
    return Rehearsal(
        training,
        [evaluation] if evaluation else [],
        template.data_collator,
        template.tokenizer,
        args.per_device_train_batch_size,
        args.gradient_accumulation_steps or 0,
        args.dataloader_drop_last,
        max(
            int(taken.get("sequence_parallel_size", 1)),
            args.deepspeed_autotp_size or 1,
            tensor_parallel_size(taken.get("deepspeed")),
        ),
    )
