"""Describes an ms-swift run for the command-line tools. Flags are parsed as in training, but no weights are loaded."""

from collections.abc import Sequence

from vlm_data_plugin.hosts.settings import tensor_parallel_size
from vlm_data_plugin.hosts.spec import RunSpec
from vlm_data_plugin.hosts.swift import megatron_arguments, megatron_schedule
from vlm_data_plugin.hosts.swift.datasets import USER_FLAGS, Describer
from vlm_data_plugin.hosts.swift.offline import collator_of, load_template, parse_flags
from vlm_data_plugin.hosts.swift.rollouts import generation_of
from vlm_data_plugin.hosts.swift.settings import allowed_balancing
from vlm_data_plugin.hosts.swift.versions import GENERATING_STAGES, stage_of
from vlm_data_plugin.hosts.swift.workflow import install
from vlm_data_plugin.hosts.trainer.settings import schedule_of


def describe(words: Sequence[str], scratch: str) -> RunSpec:
    """Returns the run that an ms-swift command would start.

    Args:
        words: The subcommand, such as `sft` or `megatron sft`, followed by its flags.
        scratch: A temporary folder that replaces `--output_dir`.
    """
    install()
    args, hardware = parse_flags(words, scratch)
    template = load_template(args)
    data = Describer(args, spot_checks=False).describe(template)
    if megatron_arguments.is_megatron(args):
        schedule = megatron_schedule.schedule_of(args, getattr(args, USER_FLAGS).streaming)
        peers, evaluates = megatron_schedule.peers_of(args), args.eval_iters != 0
    else:
        is_sharded = bool(hardware.get("deepspeed") or hardware.get("fsdp"))
        schedule = schedule_of(args.training_args, data, allowed_balancing(args, template, is_sharded))
        # Use only the user's own value. The default in `training_args` was computed for a single rank.
        schedule = schedule._replace(accumulation=args.gradient_accumulation_steps or 0)
        peers = max(
            int(hardware.get("sequence_parallel_size", 1)),
            args.deepspeed_autotp_size or 1,
            tensor_parallel_size(hardware.get("deepspeed")),
        )
        if stage_of(args) in GENERATING_STAGES:  # sequence parallelism makes both steps and generation batches longer
            schedule, peers = schedule._replace(generation=generation_of(stage_of(args), args.training_args, 1)), 1
        evaluates = args.training_args.eval_strategy != "no" or args.eval_on_start
    return RunSpec(
        data=data,
        output_dir=hardware.get("output_dir"),
        schedule=schedule,
        collate=collator_of(template, args),
        tokenizer=template.tokenizer,
        peers=peers,
        evaluates=evaluates,
    )
