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

from vlm_data_plugin.hosts.hf.attachment import Attachment, attach
from vlm_data_plugin.hosts.hf.ranks import tensor_parallel_size
from vlm_data_plugin.hosts.llamafactory.arguments import request_of
from vlm_data_plugin.hosts.llamafactory.datasets import Datasets
from vlm_data_plugin.hosts.seams import require, wrap
from vlm_data_plugin.pipeline.dataset import LazyDataset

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
    evaluation = trainer.eval_dataset
    datasets = [trainer.train_dataset, *(evaluation.values() if isinstance(evaluation, dict) else [evaluation])]
    if any(isinstance(dataset, LazyDataset) for dataset in datasets):
        attachment = attach(trainer, peers=tensor_parallel_size(trainer.args))
        if hasattr(trainer, "save_predictions"):
            save = _save_scores if isinstance(trainer, rm.PairwiseTrainer) else _save_predictions
            wrap(trainer, "save_predictions", partial(save, attachment))


def _calculate_tps(stock: Callable[..., float], dataset: Any, metrics: dict[str, float], stage: str) -> float:
    """Stock goes through the whole dataset again to count its tokens."""
    if not isinstance(dataset, LazyDataset):
        return stock(dataset, metrics, stage)
    return stock([{"input_ids": range(dataset.tokens_trained)}], {**metrics, "epoch": 1}, "sft")


def _save_scores(attachment: Attachment, stock: Callable[..., None], results: Any) -> None:
    """Keeps one line for each pair, with NaN where it was unusable."""
    assert attachment.evaluation
    usable = sorted(position for part in attachment.ranks.gather(attachment.evaluation.usable) for position in part)
    scores = np.full((2, len(attachment.evaluation.dataset)), np.nan)
    scores[:, usable] = results.predictions
    stock(results._replace(predictions=scores))


def _save_predictions(attachment: Attachment, stock: Callable[..., None], _: Any, results: Any, *args: Any) -> None:
    """Keeps one line for each row, an empty one where the row was unusable."""
    assert attachment.evaluation
    gathered = attachment.ranks.gather(attachment.evaluation.usable)
    prompts = {position: prompt for part in gathered for position, prompt in part.items()}
    rows = len(attachment.evaluation.dataset)

    def spread(values: Any) -> Any:
        full = np.full((rows, *values.shape[1:]), IGNORE_INDEX, values.dtype)
        full[sorted(prompts)] = values
        return full

    results = results._replace(predictions=spread(results.predictions), label_ids=spread(results.label_ids))
    stock({"input_ids": [prompts.get(position, []) for position in range(rows)]}, results, *args)
