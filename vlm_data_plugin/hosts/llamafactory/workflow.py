"""Steps into LLaMA-Factory's workflows. Runs that did not ask for the plugin pass through untouched."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from llamafactory.data import converter, loader
from llamafactory.extras.constants import IGNORE_INDEX

from vlm_data_plugin.hosts.api import (
    Evaluation,
    LazyDataset,
    StreamError,
    assigned,
    attach,
    lazy_datasets,
    require,
    suggest,
    take,
    tensor_parallel_size,
)
from vlm_data_plugin.hosts.llamafactory.arguments import ON, Arguments, is_option, parse, request_of
from vlm_data_plugin.hosts.llamafactory.datasets import Datasets
from vlm_data_plugin.hosts.llamafactory.patches import SWITCH, Patches


def set_up(arguments: Arguments, stock: Callable[[Any], Any]) -> Any:
    """In place of the host's `get_train_args`, which is `stock`, for a config that has the switch."""
    taken, rest = take(arguments, lambda key: key == SWITCH)
    value = taken[SWITCH]
    if value in (None, ""):
        _, without_options = take(rest, is_option)
        return stock(without_options)
    if value != ON:
        raise StreamError(f"{SWITCH} cannot be {value!r}. {suggest(str(value), [ON])}")
    parsed = parse(rest, stock)
    _, _, _, finetuning_args, _ = parsed
    _install(finetuning_args.stage)
    return parsed


@cache
def _install(stage: str) -> None:
    """For one stage alone, since DPO's trainer imports trl, which is slow."""
    library = Patches.library()
    require(library, loader, "get_dataset_list", "_load_single_dataset", "_get_dataset_processor")
    require(library, converter, "get_dataset_converter")
    for overridden in Patches.OPEN_IMAGES, Patches.OPEN_VIDEOS, Patches.MEDIA_INPUTS:
        require(library, overridden.owner, overridden.value.attribute)
    if stage == "sft":
        Patches.SFT_DATASET.wrap(_get_dataset)
        Patches.SFT_TRAINER.wrap(partial(_init_trainer, stage))
        Patches.SFT_TOKEN_RATE.wrap(_calculate_tps)
    elif stage == "dpo":
        Patches.DPO_DATASET.wrap(_get_dataset)
        Patches.DPO_TRAINER.wrap(partial(_init_trainer, stage))
        Patches.DPO_TOKEN_RATE.wrap(_calculate_tps)
    else:
        Patches.RM_DATASET.wrap(_get_dataset)
        Patches.RM_TRAINER.wrap(partial(_init_trainer, stage))


def _get_dataset(
    stock: Callable[..., Any], template: Any, model_args: Any, data_args: Any, training_args: Any, **kwargs: Any
) -> Any:
    request = request_of(data_args)
    if not request:
        return stock(template, model_args, data_args, training_args, **kwargs)
    datasets = Datasets(request, model_args, data_args, training_args, template, kwargs["stage"])
    return datasets.load(kwargs["tokenizer"], kwargs.get("processor"))


def _init_trainer(stage: str, stock: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    stock(trainer, *args, **kwargs)
    if not lazy_datasets(trainer.train_dataset) and not lazy_datasets(trainer.eval_dataset):
        return
    evaluation = attach(trainer, peers=tensor_parallel_size(trainer.args.deepspeed))
    if getattr(trainer.args, "predict_with_generate", False):
        Patches.PREDICTION_STEP.wrap(partial(_leave_room_to_generate, trainer), on=trainer)
    if stage == "sft":
        Patches.SAVE_PREDICTIONS.wrap(partial(_save_predictions, evaluation), on=trainer)
    elif stage == "rm":
        Patches.SAVE_SCORES.wrap(partial(_save_scores, evaluation), on=trainer)


def _leave_room_to_generate(
    trainer: Any, stock: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """During training, stock generates up to `cutoff_len` in all, and crashes on a prompt that fills it."""
    settings = dict(getattr(trainer, "_gen_kwargs", {}))
    if settings.get("max_length") and not settings.get("max_new_tokens") and "labels" in inputs:
        as_long_as_the_reference = inputs["input_ids"].shape[-1] + inputs["labels"].shape[-1]
        settings["max_length"] = max(settings["max_length"], as_long_as_the_reference)
    with assigned(trainer, "_gen_kwargs", settings):
        return stock(model, inputs, *args, **kwargs)


def _calculate_tps(stock: Callable[..., float], dataset: Any, metrics: dict[str, float], stage: str) -> float:
    """Stock goes through the whole dataset again to count its tokens."""
    if not isinstance(dataset, LazyDataset):
        return stock(dataset, metrics, stage)
    return stock([{"input_ids": range(dataset.tokens_trained)}], {**metrics, "epoch": 1}, "sft")


def _save_scores(evaluation: Evaluation, stock: Callable[..., None], results: Any) -> None:
    """Keeps one line for each pair, with NaN where it was unusable."""
    scores = np.full((2, len(evaluation.latest.dataset)), np.nan)
    scores[:, list(evaluation.usable_rows())] = results.predictions
    stock(results._replace(predictions=scores))


def _save_predictions(evaluation: Evaluation, stock: Callable[..., None], _: Any, results: Any, *args: Any) -> None:
    """Keeps one line for each row, an empty one where the row was unusable."""
    prompts, rows = evaluation.usable_rows(), len(evaluation.latest.dataset)

    def spread(values: Any) -> Any:
        full = np.full((rows, *values.shape[1:]), IGNORE_INDEX, values.dtype)
        full[list(prompts)] = values
        return full

    results = results._replace(predictions=spread(results.predictions), label_ids=spread(results.label_ids))
    stock({"input_ids": [prompts.get(position, []) for position in range(rows)]}, results, *args)
