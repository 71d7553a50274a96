"""Sets ms-swift up from its flags as training does, but on the CPU and without weights."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import fields
from typing import Any

import torch
from swift.utils import parse_args

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.flags import take
from vlm_data_plugin.hosts.settings import HARDWARE_SETTINGS
from vlm_data_plugin.hosts.swift.megatron_arguments import OfflineArguments, is_megatron, megatron_flags
from vlm_data_plugin.hosts.swift.patches import Patches
from vlm_data_plugin.hosts.swift.templates import Need, describe_unknown, need_of
from vlm_data_plugin.hosts.swift.versions import INFERENCE_MODE, RLHFArguments, SftArguments, Template, stage_of
from vlm_data_plugin.patching import assigned
from vlm_data_plugin.types import Batch, Collate, Features, Message

_HARDWARE_FLAGS = {
    *HARDWARE_SETTINGS, "sequence_parallel_size", "use_liger_kernel", "quant_method", "quant_bits", "optim",
    "use_flash_ckpt", "device_groups", "ray_exp_name", "torch_compile", "experts_impl", "max_memory",
    "async_generate", "teacher_deepspeed",
}  # fmt: skip
_PRETRAINING = ["--use_chat_template", "false", "--loss_scale", "all"]  # how `swift pt` differs from `swift sft`
_MEGATRON_PAIRS = ["--rlhf_type", "dpo", "--loss_scale", "last_round"]  # the defaults of `megatron rlhf`
_MODES = {"sft": "train", "grpo": "train", "gkd": "train", "kto": "kto"}  # the mode of the template in each stage
_ON_ANY_CPU = ["--use_cpu", "true", "--torch_dtype", "float32", "--bf16", "false", "--fp16", "false"]


def parse_flags(words: Sequence[str], scratch: str) -> tuple[SftArguments, dict[str, Any]]:
    """Parses an ms-swift command for a run on the CPU.

    Args:
        words: The subcommand, such as `sft` or `megatron sft`, followed by its flags.
        scratch: A temporary folder that replaces `--output_dir`.

    Returns:
        ms-swift's arguments, and the values of the hardware flags and of `--output_dir`, which are not passed to
        ms-swift.

    Raises:
        StreamError: If ms-swift does not know a flag, unless `--ignore_args_error` is set.
    """
    command, *given = words
    program, _, command = command.rpartition(" ")
    hardware, flags = take(given, lambda key: key in (*_HARDWARE_FLAGS, "output_dir") or "vllm" in key)
    flags = [*_PRETRAINING, *flags] if command == "pt" else flags
    if program == "megatron":
        of_the_model = megatron_flags() - {each.name for each in fields(OfflineArguments)}
        _, flags = take([*_MEGATRON_PAIRS, *flags] if command == "rlhf" else flags, of_the_model.__contains__)
        args, unknown = parse_args(OfflineArguments, [*flags, "--torch_dtype", "float32"])
    else:
        flags = [*flags, *_ON_ANY_CPU, "--report_to", "none", "--output_dir", scratch]
        with Patches.COUNT_COMPLETIONS.replaced(lambda args: None) if command == "rlhf" else nullcontext():
            args, unknown = parse_args(RLHFArguments if command == "rlhf" else SftArguments, flags)
    args.attn_impl = "eager"  # set after parsing, because the parser requires flash attention for packing
    if unknown and not args.ignore_args_error:
        raise StreamError(f"ms-swift does not know {' '.join(unknown)}. Give the flags that you train with.")
    return args, hardware


def load_template(args: SftArguments) -> Template:
    """Returns the run's template in training mode, without loading any weights.

    Raises:
        StreamError: If the template needs the model's weights, or the plugin cannot tell whether it does.
    """
    _, processor = args.get_model_processor(load_model=False)
    template = args.get_template(processor)
    template.set_mode(_MODES.get(stage_of(args), "rlhf"))
    template.use_megatron = is_megatron(args)
    need = need_of(template)
    if need is Need.NETWORK:
        raise _only_in_training(args, "It runs a network while it encodes.")
    if need is Need.VISION_TOWER:
        raise _only_in_training(args, "Its model cannot be built without its vision tower's weights.")
    if need is Need.UNKNOWN:
        raise _only_in_training(args, describe_unknown(template))
    if need is Need.ATTRIBUTES:
        template.model = _model_without_weights(args)
    return template


def _model_without_weights(args: SftArguments) -> torch.nn.Module:
    try:
        with torch.device("meta"):
            return args.get_model_processor(return_dummy_model=True)[0]
    except Exception as error:  # the model's own code may raise any type of exception
        reason = f"It needs the model, which could not be built without weights ({type(error).__name__}: {error})."
        raise _only_in_training(args, reason) from error


def _only_in_training(args: SftArguments, reason: str) -> StreamError:
    return StreamError(f"Only training can check rows with the template {args.template}. {reason}")


def collator_of(template: Template, args: SftArguments) -> Collate:
    """Returns a collate function that builds batches as ms-swift's trainer does.

    Rows for `--predict_with_generate` arrive unencoded, so the function removes their answers and encodes the prompts.
    The prompts of GRPO and GKD are collated with the answer that they were encoded with.
    """

    def collate(rows: list[Features]) -> Batch:
        if "encoding" in rows[0]:
            return template.data_collator([dict(row["encoding"].features) for row in rows])
        if "messages" not in rows[0]:
            return template.data_collator(rows, padding_to=args.padding_to if is_megatron(args) else None)
        with assigned(template, "mode", INFERENCE_MODE), assigned(template, "max_length", None):
            prompts = [row | {"messages": _without_answer(row["messages"])} for row in rows]
            return template.data_collator(list(map(template.encode, prompts)))

    return collate


def _without_answer(messages: list[Message]) -> list[Message]:
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages
