"""Patches ms-swift's training pipelines. `install` runs while ms-swift is still setting up its arguments."""

import logging
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch.distributed as dist
from transformers import Trainer

from vlm_data_plugin.hosts.flags import names_in
from vlm_data_plugin.hosts.refusals import report_refusals_plainly
from vlm_data_plugin.hosts.settings import mention_workarounds, tensor_parallel_size, warn_of_unknown
from vlm_data_plugin.hosts.swift.datasets import USER_FLAGS, Describer, UserFlags
from vlm_data_plugin.hosts.swift.dummy_media import call_same_encoders
from vlm_data_plugin.hosts.swift.held_out import HeldOutCallback, held_out_path
from vlm_data_plugin.hosts.swift.megatron_arguments import OfflineArguments, is_megatron
from vlm_data_plugin.hosts.swift.patches import Patches
from vlm_data_plugin.hosts.swift.retrieval import keep_fillers_out_of_infonce
from vlm_data_plugin.hosts.swift.rollouts import Rollouts, generation_of
from vlm_data_plugin.hosts.swift.saved_arguments import (
    hide_secrets_in_log,
    refuse_registered_urls,
    restore_data_args,
    save_args,
    with_split_of_earlier_run,
)
from vlm_data_plugin.hosts.swift.settings import DATA, allowed_balancing, refuse_unsupported_settings
from vlm_data_plugin.hosts.swift.templates import Need, describe_unknown, need_of
from vlm_data_plugin.hosts.swift.versions import (
    GENERATING_STAGES,
    DataArguments,
    SftArguments,
    SwiftSft,
    sequence_parallel_group,
    stage_of,
)
from vlm_data_plugin.hosts.trainer.attach import replace_loaders
from vlm_data_plugin.hosts.trainer.evaluation import Evaluation
from vlm_data_plugin.log import announce
from vlm_data_plugin.types import Record


@cache
def install() -> None:
    """Patches ms-swift for the rest of the process. A second call does nothing."""
    report_refusals_plainly()
    hide_secrets_in_log()
    Patches.TEMPLATE_ARGUMENTS.wrap(_note_user_flags)
    Patches.DATA_ARGUMENTS.wrap(_review_arguments)
    Patches.SAVE_ARGUMENTS.wrap(save_args)
    Patches.PREPARE_DATASET.wrap(_prepare_dataset)
    Patches.TRAIN.wrap(_train)


def _is_training(args: object) -> bool:
    """Returns whether `args` belong to a training run. Export and inference also pass through the patched functions."""
    return isinstance(args, SftArguments) or is_megatron(args)


def _runs_megatron(args: object) -> bool:
    """Returns whether `args` are Megatron-SWIFT's own arguments, and not the arguments that `check` parses."""
    return is_megatron(args) and not isinstance(args, OfflineArguments)


def _review_arguments(stock: Callable[[SftArguments], None], args: SftArguments) -> None:
    """Refuses unsupported settings, and turns off ms-swift's streaming and lazy tokenization before `stock` runs."""
    if _is_training(args):
        refuse_unsupported_settings(args)
        warn_of_unknown(DATA.unknown_in(args, DataArguments))
        restore_data_args(args)
        refuse_registered_urls(args)
        mention_workarounds([f"--{name}" for name in ("streaming", "lazy_tokenize") if getattr(args, name)])
        args.streaming, args.lazy_tokenize = False, None
        if _runs_megatron(args):
            from vlm_data_plugin.hosts.swift import megatron_workflow  # imports Megatron, which few users have

            megatron_workflow.install()
    stock(args)


def _note_user_flags(stock: Callable[[SftArguments], None], args: SftArguments) -> None:
    """Remembers whether the user asked for streaming or for deleting long rows, before defaults hide that."""
    if _is_training(args):
        # The value may be a default that was filled in earlier: by `megatron rlhf`, or from an earlier run's args.json.
        has_early_default = (args.load_args and args.ckpt_dir) or (_runs_megatron(args) and args.rlhf_type)
        is_chosen = not has_early_default or "truncation_strategy" in names_in(sys.argv)
        deletes_long_rows = args.truncation_strategy == "delete" and is_chosen
        setattr(args, USER_FLAGS, UserFlags(args.streaming, deletes_long_rows))
    stock(args)


def _prepare_dataset(stock: Callable[[SwiftSft], Any], pipeline: SwiftSft) -> Any:
    """Returns lazy training and evaluation datasets in place of ms-swift's own datasets."""
    args = pipeline.args
    if not _is_training(args):
        return stock(pipeline)
    if need_of(pipeline.template) is Need.UNKNOWN:
        announce(f"Rows load with no workers. {describe_unknown(pipeline.template)}", logging.WARNING)
    return list(Describer(args).describe(pipeline.template).build())


def _train(stock: Callable[[SwiftSft, Trainer], Any], pipeline: SwiftSft, trainer: Trainer) -> Any:
    """Checks the validation split against any earlier run, attaches the plugin's loaders, and starts training."""
    args = pipeline.args
    peers = max(args.sequence_parallel_size, tensor_parallel_size(trainer.args.deepspeed))
    is_resumed = bool(trainer.args.resume_from_checkpoint)
    dataset = with_split_of_earlier_run(args, trainer.train_dataset, args.resume_from_checkpoint, is_resumed)
    trainer.train_dataset = dataset
    if dataset.holdout:
        trainer.eval_dataset = dataset.holdout.dataset
    is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
    if is_sharded and trainer.args.world_size > 1 and args.model_meta.is_multimodal:
        call_same_encoders(trainer, pipeline.template, trainer.train_dataset.encoder)
    allowed = allowed_balancing(args, pipeline.template, is_sharded)
    generates = stage_of(args) in GENERATING_STAGES
    generation = generation_of(stage_of(args), trainer.args, args.sequence_parallel_size) if generates else None
    evaluation = replace_loaders(trainer, allowed, args.dataloader_num_workers or 0, peers, generation)
    if generation:
        trainer.add_callback(Rollouts(trainer, evaluation, generation))
    if args.task_type == "embedding" and args.loss_type == "infonce":
        keep_fillers_out_of_infonce(trainer, evaluation)
    if args.sequence_parallel_size > 1:
        Patches.COUNT_LABELS.wrap(partial(_count_labels_of_whole_rows, evaluation), on=trainer)
    if args.dataset and args.split_dataset_ratio and trainer.eval_dataset:
        trainer.add_callback(HeldOutCallback(trainer, held_out_path(args)))
    if args.predict_with_generate:
        Patches.WRITE_PREDICTIONS.wrap(partial(_write_predictions, evaluation), on=trainer.jsonl_writer)
    return stock(pipeline, trainer)


def _count_labels_of_whole_rows(evaluation: Evaluation, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Returns the number of labels in a batch, summed over the sequence-parallel ranks during evaluation.

    In evaluation each rank counts only the labels of its own shard, whereas ms-swift sums the loss of all shards.
    """
    count = stock(*args, **kwargs)
    if count is not None and evaluation.is_running:
        dist.all_reduce(count, group=sequence_parallel_group())
    return count


def _write_predictions(
    evaluation: Evaluation, stock: Callable[..., None], results: list[Record], **kwargs: Any
) -> None:
    """Writes one line of predictions for each row, including skipped rows.

    The line of a skipped row has an empty response, the reference answer, and the reason under `skipped`.
    """
    generated, lines = iter(results), []
    for outcome in evaluation.latest.current:
        if outcome.entry and not outcome.tokens:
            lines.append({"response": "", "labels": evaluation.reference(outcome), "skipped": outcome.entry.reason})
        else:
            lines.append(next(generated))
    stock(lines, **kwargs)
