"""Reads a LLaMA-Factory config as training does, and loads no weights."""

from collections.abc import Sequence

from llamafactory.hparams import parser

from vlm_data_plugin.hosts.api import DryRun, balancing_of, lazy_datasets, tensor_parallel_size
from vlm_data_plugin.hosts.llamafactory.arguments import parse, request_of
from vlm_data_plugin.hosts.llamafactory.datasets import Datasets
from vlm_data_plugin.hosts.llamafactory.offline import load_tools, read_settings
from vlm_data_plugin.hosts.llamafactory.settings import allowed_balancing


def set_up_dry_run(words: Sequence[str], scratch: str) -> DryRun:
    """`words` are the config file and any `key=value` overrides."""
    settings, hardware = read_settings(words, scratch)
    model_args, data_args, args, finetuning_args, _ = parse(settings, parser._parse_train_args, spot_checks=False)
    tools = load_tools(model_args, data_args, finetuning_args)
    request = request_of(data_args)
    assert request
    datasets = Datasets(request, model_args, data_args, args, tools.template, tools.stage)
    loaded = datasets.load(tools.tokenizer, tools.processor)
    return DryRun(
        training=loaded.get("train_dataset"),
        evaluation=lazy_datasets(loaded.get("eval_dataset")),
        collate=tools.collator(),
        tokenizer=tools.tokenizer,
        batch_size=args.per_device_train_batch_size,
        eval_batch_size=args.per_device_eval_batch_size,
        accumulation=args.gradient_accumulation_steps,
        drop_last=args.dataloader_drop_last,
        balancing=balancing_of(args, loaded.get("train_dataset"), allowed_balancing(finetuning_args)),
        peers=tensor_parallel_size(hardware.get("deepspeed")),
        epochs=args.num_train_epochs,
        max_steps=args.max_steps,
        trains=args.do_train,
        evaluates=args.do_eval or args.do_predict or args.eval_on_start,
    )
