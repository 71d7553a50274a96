"""Steps into LLaMA-Factory's workflows. Runs that did not ask for the plugin pass through untouched."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from llamafactory.data import converter, loader, mm_plugin
from llamafactory.extras.constants import IGNORE_INDEX
from llamafactory.train.dpo import workflow as dpo
from llamafactory.train.rm import workflow as rm
from llamafactory.train.sft import workflow as sft

from vlm_data_plugin.hosts.llamafactory.arguments import request_of
from vlm_data_plugin.hosts.llamafactory.datasets import Datasets
from vlm_data_plugin.hosts.settings import tensor_parallel_size
from vlm_data_plugin.hosts.trainer.attach import attach
from vlm_data_plugin.hosts.trainer.evaluation import Evaluation
from vlm_data_plugin.patching import assigned, require, wrap
from vlm_data_plugin.rows.dataset import LazyDataset, lazy_datasets

_HOST = "LLaMA-Factory"


@cache
def install(stage: str) -> None:
    workflow, trainer = _parts_of(stage)
    require(_HOST, workflow, "get_dataset")
    require(_HOST, loader, "get_dataset_list", "align_dataset", "_load_single_dataset", "_get_dataset_processor")
    require(_HOST, converter, "get_dataset_converter")
    require(_HOST, mm_plugin.BasePlugin, "_regularize_images", "_regularize_videos", "_get_mm_inputs")
    wrap(workflow, "get_dataset", _get_dataset)
    wrap(trainer, "__init__", _init_trainer)
    if hasattr(workflow, "calculate_tps"):
        wrap(workflow, "calculate_tps", _calculate_tps)


def _parts_of(stage: str) -> tuple[Any, Any]:
    """Its workflow module and its trainer class."""
    if stage == "dpo":
        from llamafactory.train.dpo.trainer import CustomDPOTrainer  # it imports trl, which is slow

        return dpo, CustomDPOTrainer
    workflow, trainer = (rm, "PairwiseTrainer") if stage == "rm" else (sft, "CustomSeq2SeqTrainer")
    require(_HOST, workflow, trainer)
    return workflow, getattr(workflow, trainer)


def _get_dataset(
    stock: Callable[..., Any], template: Any, model_args: Any, data_args: Any, training_args: Any, **kwargs: Any
) -> Any:
    if not (request := request_of(data_args)):
        return stock(template, model_args, data_args, training_args, **kwargs)
    datasets = Datasets(request, model_args, data_args, training_args, template, kwargs["stage"])
    return datasets.load(kwargs["tokenizer"], kwargs.get("processor"))


def _init_trainer(stock: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    stock(trainer, *args, **kwargs)
    if lazy_datasets(trainer.train_dataset) or lazy_datasets(trainer.eval_dataset):
        evaluation = attach(trainer, peers=tensor_parallel_size(trainer.args.deepspeed))
        if getattr(trainer.args, "predict_with_generate", False):
            wrap(trainer, "prediction_step", partial(_leave_room_to_generate, trainer))
        if hasattr(trainer, "save_predictions"):
            save = _save_scores if isinstance(trainer, rm.PairwiseTrainer) else _save_predictions
            wrap(trainer, "save_predictions", partial(save, evaluation))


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
