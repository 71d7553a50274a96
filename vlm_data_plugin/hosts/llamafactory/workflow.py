"""Patches LLaMA-Factory's training workflows to use the plugin. A run that does not ask for the plugin is unchanged."""

import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from datasets import Dataset
from llamafactory.data import Template, converter, loader
from llamafactory.hparams import DataArguments, ModelArguments, TrainingArguments
from transformers import Trainer

from vlm_data_plugin.config import suggest
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.flags import Arguments, take
from vlm_data_plugin.hosts.llamafactory.arguments import (
    ON,
    ParsedArguments,
    Parser,
    is_option,
    model_args_of,
    parse,
    request_of,
)
from vlm_data_plugin.hosts.llamafactory.board import board_handler
from vlm_data_plugin.hosts.llamafactory.datasets import Describer
from vlm_data_plugin.hosts.llamafactory.patches import SWITCH, Patches
from vlm_data_plugin.hosts.llamafactory.predictions import patch_predictions
from vlm_data_plugin.hosts.llamafactory.settings import allowed_balancing
from vlm_data_plugin.hosts.llamafactory.vision_tower import call_tower_once
from vlm_data_plugin.hosts.refusals import report_refusals_plainly
from vlm_data_plugin.hosts.settings import tensor_parallel_size
from vlm_data_plugin.hosts.trainer.attach import attach_with
from vlm_data_plugin.hosts.trainer.earlier_runs import require_untrained_validation
from vlm_data_plugin.patching import require
from vlm_data_plugin.rows.dataset import LazyDataset, lazy_datasets


def set_up(arguments: Arguments, stock: Parser) -> ParsedArguments:
    """Parses a config that has `dataset_loader`, and patches the workflow of the config's stage.

    If `dataset_loader` is empty, the plugin's options are removed and nothing is patched.

    Args:
        arguments: The unparsed config.
        stock: The host's own `get_train_args`, which this function replaces.

    Raises:
        StreamError: If `dataset_loader` or an option is invalid, or a setting or the host's version is not supported.
    """
    taken, rest = take(arguments, lambda key: key == SWITCH)
    value = taken[SWITCH]
    if value in (None, ""):
        _, without_options = take(rest, is_option)
        return stock(without_options)
    report_refusals_plainly()
    if value != ON:
        raise StreamError(f"{SWITCH} cannot be {value!r}. {suggest(str(value), [ON])}")
    board_handler()
    parsed = parse(rest, stock)
    _, _, _, finetuning_args, _ = parsed
    _install(finetuning_args.stage)
    return parsed


@cache
def _install(stage: str) -> None:
    """Patches the workflow of one stage. Other stages are left alone, because importing trl for DPO is slow."""
    library = Patches.library()
    require(library, loader, "get_dataset_list", "_load_single_dataset", "_get_dataset_processor")
    require(library, converter, "get_dataset_converter")
    for overridden in (
        Patches.OPEN_IMAGES,
        Patches.OPEN_VIDEOS,
        Patches.MEDIA_INPUTS,
        Patches.EXPAND_MEDIA,
        Patches.TILE_ORDER,
        Patches.VIDEO_HEADER,
        Patches.VIDEO_GRID,
    ):
        overridden.require()
    if stage == "sft":
        Patches.SFT_DATASET.wrap(_get_dataset)
        Patches.SFT_TRAINER.wrap(partial(_init_trainer, stage))
        Patches.SFT_TOKEN_RATE.wrap(_calculate_tps)
    elif stage == "dpo":
        Patches.DPO_DATASET.wrap(_get_dataset)
        Patches.DPO_TRAINER.wrap(partial(_init_trainer, stage))
        Patches.DPO_TOKEN_RATE.wrap(_calculate_tps)
    elif stage == "kto":
        Patches.KTO_DATASET.wrap(_get_dataset)
        Patches.KTO_TRAINER.wrap(partial(_init_trainer, stage))
    else:
        Patches.RM_DATASET.wrap(_get_dataset)
        Patches.RM_TRAINER.wrap(partial(_init_trainer, stage))


def _get_dataset(
    stock: Callable[..., dict[str, Any]],
    template: Template,
    model_args: ModelArguments,
    data_args: DataArguments,
    training_args: TrainingArguments,
    **kwargs: Any,
) -> dict[str, Any]:
    """Wraps the host's `get_dataset`, and returns lazy datasets for a run that uses the plugin."""
    request = request_of(data_args)
    if not request:
        return stock(template, model_args, data_args, training_args, **kwargs)
    board = board_handler()
    if board:
        board.open()
    describer = Describer(request, model_args, data_args, training_args, template, kwargs["stage"])
    training, evaluation = describer.describe(kwargs["tokenizer"], kwargs.get("processor")).build()
    if training and training_args.do_train and not training_args.resume_from_checkpoint:
        weights = (model_args.adapter_name_or_path or [model_args.model_name_or_path])[-1]
        require_untrained_validation(Path(weights), training, _datasets_in_model_card(Path(weights)))
    return {name: each for name, each in (("train_dataset", training), ("eval_dataset", evaluation)) if each}


def _datasets_in_model_card(weights: Path) -> list[str]:
    """Returns the names of the datasets of a stock run, which stock records only in the output folder's model card."""
    card = (weights.parent if weights.name.startswith("checkpoint-") else weights) / "README.md"
    sentence = re.search(r" on (the .*) datasets?\.", card.read_text(errors="replace") if card.is_file() else "")
    return re.findall(r"\bthe ([^\s,]+)", sentence[1]) if sentence else []


def _init_trainer(stage: str, stock: Callable[..., None], trainer: Trainer, *args: Any, **kwargs: Any) -> None:
    """Wraps the trainer's constructor, and attaches the plugin if the trainer has a lazy dataset."""
    stock(trainer, *args, **kwargs)
    datasets = [*lazy_datasets(trainer.train_dataset), *lazy_datasets(trainer.eval_dataset)]
    if not datasets:
        return
    call_tower_once(trainer, datasets[0].encoder.verify)
    peers = tensor_parallel_size(trainer.args.deepspeed)
    finetuning_args = trainer.finetuning_args
    allowed = allowed_balancing(model_args_of(finetuning_args), finetuning_args, trainer.args, trainer.model.config)
    evaluation = attach_with(trainer, allowed, workers=None, peers=peers)
    patch_predictions(trainer, evaluation, stage)


def _calculate_tps(
    stock: Callable[..., float], dataset: LazyDataset | Dataset, metrics: dict[str, float], stage: str
) -> float:
    """Returns the tokens per second from the count kept in training. Stock would read the whole dataset again."""
    if not isinstance(dataset, LazyDataset):
        return stock(dataset, metrics, stage)
    # Stock gets one synthetic row whose length is the total number of tokens that were trained on.
    return stock([{"input_ids": range(dataset.tokens_trained)}], {**metrics, "epoch": 1}, "sft")
