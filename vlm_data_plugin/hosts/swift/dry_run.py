"""Reads ms-swift's flags as training does, and loads no weights."""

from collections.abc import Sequence

from vlm_data_plugin.hosts.api import DryRun, balancing_of, tensor_parallel_size
from vlm_data_plugin.hosts.swift.datasets import Datasets
from vlm_data_plugin.hosts.swift.offline import collator_of, load_template, parse_flags
from vlm_data_plugin.hosts.swift.settings import allowed_balancing
from vlm_data_plugin.hosts.swift.workflow import install


def set_up_dry_run(words: Sequence[str], scratch: str) -> DryRun:
    """`words` are a subcommand and its flags."""
    install()
    args, hardware = parse_flags(words, scratch)
    template = load_template(args)
    training, evaluation = Datasets(args, spot_checks=False).load(template)
    is_sharded = bool(hardware.get("deepspeed") or hardware.get("fsdp"))
    return DryRun(
        training=training,
        evaluation=[evaluation] if evaluation else [],
        collate=collator_of(template),
        tokenizer=template.tokenizer,
        batch_size=args.per_device_train_batch_size,
        eval_batch_size=args.per_device_eval_batch_size,
        accumulation=args.gradient_accumulation_steps or 0,
        drop_last=args.dataloader_drop_last,
        balancing=balancing_of(args.training_args, training, allowed_balancing(args, template, is_sharded)),
        peers=max(
            int(hardware.get("sequence_parallel_size", 1)),
            args.deepspeed_autotp_size or 1,
            tensor_parallel_size(hardware.get("deepspeed")),
        ),
        epochs=args.num_train_epochs,
        max_steps=args.max_steps,
        max_epochs=args.max_epochs,
        evaluates=args.training_args.eval_strategy != "no" or args.eval_on_start,
    )
