"""Keeps the host's generation and its predictions file correct when rows are fitted or skipped."""

import json
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer_utils import PredictionOutput

from vlm_data_plugin.hosts.llamafactory.patches import Patches
from vlm_data_plugin.hosts.trainer.evaluation import Evaluation
from vlm_data_plugin.patching import assigned
from vlm_data_plugin.types import Batch, Outcome, Record


def patch_predictions(trainer: Trainer, evaluation: Evaluation, stage: str) -> None:
    """Patches how one trainer generates and saves predictions.

    Args:
        trainer: The host's trainer, after the plugin has been attached.
        evaluation: The result of `attach_with`, which knows what happened to each evaluated row.
        stage: "sft", "rm", "dpo" or "kto".
    """
    evaluation.is_whole_run = not trainer.args.do_train
    if getattr(trainer.args, "predict_with_generate", False):
        Patches.PREDICTION_STEP.wrap(partial(_step_with_enough_length, trainer), on=trainer)
        evaluation.keep_predictions = partial(_keep_predictions, trainer)
    if stage == "sft":
        Patches.SAVE_PREDICTIONS.wrap(partial(_save_predictions, trainer, evaluation), on=trainer)
    elif stage == "rm":
        Patches.SAVE_SCORES.wrap(partial(_save_scores, trainer, evaluation), on=trainer)


def _step_with_enough_length(
    trainer: Trainer, stock: Callable[..., Any], model: torch.nn.Module, inputs: Batch, *args: Any, **kwargs: Any
) -> Any:
    """Runs `prediction_step` with a `max_length` that fits at least the prompt and the reference answer.

    During training, stock limits the prompt and the generated tokens together to `cutoff_len`, and crashes on a prompt
    that already has that length.
    """
    settings = dict(getattr(trainer, "_gen_kwargs", {}))
    if settings.get("max_length") and not settings.get("max_new_tokens") and "labels" in inputs:
        as_long_as_the_reference = inputs["input_ids"].shape[-1] + inputs["labels"].shape[-1]
        settings["max_length"] = max(settings["max_length"], as_long_as_the_reference)
    with assigned(trainer, "_gen_kwargs", settings):
        return stock(model, inputs, *args, **kwargs)


def _keep_predictions(trainer: Trainer, output: PredictionOutput, prefix: str) -> None:
    """Saves the predictions of a run that is about to fail for too many skipped rows, because generation is slow."""
    if prefix == "predict":
        trainer.save_predictions(None, output)


def _save_predictions(
    trainer: Trainer, evaluation: Evaluation, stock: Callable[..., None], _dataset: object, *args: Any
) -> None:
    """Saves predictions with the prompts that evaluation recorded, and adds a line for each skipped row."""
    outcomes = evaluation.outcomes()
    stock({"input_ids": [outcome.prompt for outcome in outcomes if outcome.tokens]}, *args)
    _add_skipped_rows(trainer, outcomes, lambda row: {"prompt": "", "predict": "", "label": evaluation.reference(row)})


def _save_scores(
    trainer: Trainer, evaluation: Evaluation, stock: Callable[..., None], results: PredictionOutput
) -> None:
    stock(results)
    _add_skipped_rows(trainer, evaluation.outcomes(), lambda row: {"chosen": math.nan, "rejected": math.nan})


def _add_skipped_rows(trainer: Trainer, outcomes: Sequence[Outcome], line_for: Callable[[Outcome], Record]) -> None:
    """Inserts a line for each skipped row into the host's predictions file, with the reason under `skipped`."""
    if not trainer.is_world_process_zero() or all(outcome.tokens for outcome in outcomes):
        return
    path = Path(trainer.args.output_dir, "generated_predictions.jsonl")
    written = iter(path.read_bytes().splitlines())
    with path.open("wb") as file:
        for outcome in outcomes:
            if outcome.entry and not outcome.tokens:
                line = line_for(outcome) | {"skipped": outcome.entry.reason}
                file.write(json.dumps(line, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
            else:
                file.write(next(written) + b"\n")
