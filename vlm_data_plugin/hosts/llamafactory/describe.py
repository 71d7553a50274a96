"""Builds the `RunSpec` of a LLaMA-Factory config. The config is read as in training, but no weights are loaded."""

from collections.abc import Sequence

from llamafactory.hparams import parser
from llamafactory.model import load_config

from vlm_data_plugin.hosts.llamafactory.arguments import parse, request_of
from vlm_data_plugin.hosts.llamafactory.datasets import Describer
from vlm_data_plugin.hosts.llamafactory.offline import load_tools, read_settings
from vlm_data_plugin.hosts.llamafactory.settings import allowed_balancing
from vlm_data_plugin.hosts.settings import tensor_parallel_size
from vlm_data_plugin.hosts.spec import RunSpec
from vlm_data_plugin.hosts.trainer.settings import schedule_of


def describe(words: Sequence[str], scratch: str) -> RunSpec:
    """Returns the run that a config describes.

    Args:
        words: The path of the config file, followed by any `key=value` overrides.
        scratch: A temporary folder that replaces the config's `output_dir`.

    Raises:
        StreamError: If the plugin cannot run the config, or a dataset cannot be opened.
    """
    settings, hardware = read_settings(words, scratch)
    model_args, data_args, args, finetuning_args, _ = parse(settings, parser._parse_train_args, spot_checks=False)
    tools = load_tools(model_args, data_args, finetuning_args)
    request = request_of(data_args)
    assert request
    data = Describer(request, model_args, data_args, args, tools.template, tools.stage).describe(
        tools.tokenizer, tools.processor
    )
    allowed = allowed_balancing(model_args, finetuning_args, args, load_config(model_args))
    is_sharded = bool(hardware.get("deepspeed") or hardware.get("fsdp"))
    return RunSpec(
        data=data,
        output_dir=hardware.get("output_dir"),
        schedule=schedule_of(args, data, allowed._replace(is_lock_step=is_sharded)),
        collate=tools.collator(),
        tokenizer=tools.tokenizer,
        peers=tensor_parallel_size(hardware.get("deepspeed")),
        trains=args.do_train,
        evaluates=args.do_eval or args.do_predict or args.eval_on_start,
    )
