"""Patches the training pipelines of Megatron-SWIFT. workflow.py has what they share with `swift sft`."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.megatron.patches import MegatronPatches
from vlm_data_plugin.hosts.megatron.training import Training
from vlm_data_plugin.hosts.swift.datasets import USER_FLAGS
from vlm_data_plugin.hosts.swift.held_out import HeldOutWriter, held_out_path
from vlm_data_plugin.hosts.swift.megatron_schedule import schedule_of
from vlm_data_plugin.hosts.swift.saved_arguments import save_args, with_split_of_earlier_run
from vlm_data_plugin.hosts.trainer.earlier_runs import has_trained, megatron_step
from vlm_data_plugin.rows.dataset import LazyDataset


@cache
def install() -> None:
    """Patches Megatron-SWIFT for the rest of the process. A second call does nothing."""
    MegatronPatches.SAVE_ARGUMENTS.wrap(save_args)
    MegatronPatches.RUN.wrap(_run)


def _run(stock: Callable[..., Any], pipeline: Any) -> Any:
    """Runs the pipeline, which builds the lazy datasets, counts their steps, and then builds the trainer."""
    with ExitStack() as patches:

        def count_steps(stock: Callable[..., None], args: Any, dataset: LazyDataset, validation: Any) -> None:
            checkpoint = _checkpoint_of(args)
            dataset = with_split_of_earlier_run(args, dataset, checkpoint, is_resumed=bool(checkpoint))
            patches.enter_context(
                MegatronPatches.BUILD_OPTIMIZER.wrapped(partial(_attach, dataset, validation, checkpoint))
            )

        patches.enter_context(MegatronPatches.COUNT_STEPS.wrapped(count_steps))
        return stock(pipeline)


def _attach(
    dataset: LazyDataset,
    validation: LazyDataset | None,
    checkpoint: Path | None,
    stock: Callable[..., Any],
    trainer: Any,
) -> Any:
    """Attaches the loader, and then builds the optimizer.

    This is the only moment to do so. Building the model may have turned `padding_free` off, the learning-rate schedule
    needs the number of steps, and a later fork would keep a second copy of an optimizer that is offloaded to the CPU.
    """
    args = trainer.args
    dataset.encoder.pads = not trainer.template.padding_free
    schedule = schedule_of(args, getattr(args, USER_FLAGS).streaming)
    training = Training(trainer, dataset, validation, schedule, checkpoint, HeldOutWriter(held_out_path(args)).write)
    optimizer, scheduler = stock(trainer)
    if training.has_new_length:  # the scheduler would otherwise take its length from the checkpoint
        scheduler.override_opt_param_scheduler = True
    return optimizer, scheduler


def _checkpoint_of(args: Any) -> Path | None:
    """Returns the checkpoint whose step Megatron will continue from, or None if the run starts at step 0."""
    if args.finetune or (args.mcore_model and not args.mcore_adapter and args.tuner_type != "full"):
        return None
    folder = Path(args.mcore_adapter or args.mcore_model or next(iter(args.adapters), args.model))
    if megatron_step(folder) and not has_trained(folder):
        raise StreamError(
            f"--finetune false resumes a run, but {folder} holds converted weights. Megatron would count one step as "
            "done, and that step's rows would never train. Pass --finetune true."
        )
    return folder if megatron_step(folder) else None
