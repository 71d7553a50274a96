"""Keeps the host's generation and its files of predictions right when rows are fitted or skipped."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from llamafactory.extras.constants import IGNORE_INDEX
from numpy.typing import NDArray
from transformers import Trainer
from transformers.trainer_utils import PredictionOutput

from vlm_data_plugin.hosts.api import Batch, Evaluation, assigned
from vlm_data_plugin.hosts.llamafactory.patches import Patches


def patch_predictions(trainer: Trainer, evaluation: Evaluation, stage: str) -> None:
    if getattr(trainer.args, "predict_with_generate", False):
        Patches.PREDICTION_STEP.wrap(partial(_leave_room_to_generate, trainer), on=trainer)
    if stage == "sft":
        Patches.SAVE_PREDICTIONS.wrap(partial(_save_predictions, evaluation), on=trainer)
    elif stage == "rm":
        Patches.SAVE_SCORES.wrap(partial(_save_scores, evaluation), on=trainer)


def _leave_room_to_generate(
    trainer: Trainer, stock: Callable[..., Any], model: torch.nn.Module, inputs: Batch, *args: Any, **kwargs: Any
) -> Any:
    """During training, stock generates up to `cutoff_len` in all, and crashes on a prompt that fills it."""
    settings = dict(getattr(trainer, "_gen_kwargs", {}))
    if settings.get("max_length") and not settings.get("max_new_tokens") and "labels" in inputs:
        as_long_as_the_reference = inputs["input_ids"].shape[-1] + inputs["labels"].shape[-1]
        settings["max_length"] = max(settings["max_length"], as_long_as_the_reference)
    with assigned(trainer, "_gen_kwargs", settings):
        return stock(model, inputs, *args, **kwargs)


def _save_predictions(
    evaluation: Evaluation, stock: Callable[..., None], _dataset: object, results: PredictionOutput, *args: Any
) -> None:
    """Keeps one line for each row, an empty one where the row was unusable."""
    prompts = evaluation.usable_rows()
    rows = len(evaluation.latest.dataset)

    def for_every_row(values: NDArray[Any]) -> NDArray[Any]:
        full = np.full((rows, *values.shape[1:]), IGNORE_INDEX, values.dtype)
        full[list(prompts)] = values
        return full

    results = results._replace(
        predictions=for_every_row(results.predictions), label_ids=for_every_row(results.label_ids)
    )
    stock({"input_ids": [prompts.get(position, []) for position in range(rows)]}, results, *args)


def _save_scores(evaluation: Evaluation, stock: Callable[..., None], results: PredictionOutput) -> None:
    """Keeps one line for each pair, with NaN where it was unusable."""
    scores = np.full((2, len(evaluation.latest.dataset)), np.nan)
    scores[:, list(evaluation.usable_rows())] = results.predictions
    stock(results._replace(predictions=scores))
