"""Hides the differences between ms-swift 4 and 3.12. The rest of the adapter imports ms-swift's classes from here."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any

import swift
from datasets import Dataset

IS_3 = swift.__version__.startswith("3.")
INFERENCE_MODE = "pt" if IS_3 else "transformers"  # the name of a template's mode for inference
GENERATING_STAGES = ("grpo", "gkd")

if IS_3:
    from swift.llm import BaseArguments, RLHFArguments, Template, dataset
    from swift.llm import TrainArguments as SftArguments
    from swift.llm.argument.base_args.data_args import DataArguments
    from swift.llm.argument.base_args.template_args import TemplateArguments
    from swift.llm.template import vision_utils
    from swift.llm.train import SwiftSft
else:
    from swift import dataset
    from swift.arguments import BaseArguments, DataArguments, RLHFArguments, SftArguments, TemplateArguments
    from swift.pipelines import SwiftSft
    from swift.template import Template, vision_utils

__all__ = [
    "BaseArguments",
    "DataArguments",
    "RLHFArguments",
    "SftArguments",
    "SwiftSft",
    "Template",
    "TemplateArguments",
    "dataset",
    "vision_utils",
]


def sequence_parallel_group() -> Any:
    """Returns the process group of the ranks that split this rank's batch."""
    return import_module(
        "swift.trainers.sequence_parallel" if IS_3 else "swift.sequence_parallel"
    ).sequence_parallel.sp_group


def stage_of(args: SftArguments) -> str:
    """Returns the run's `--rlhf_type`, or "sft". `swift pt` counts as SFT, since it only has other defaults."""
    return getattr(args, "rlhf_type", None) or "sft"


def generates_to_evaluate(args: SftArguments) -> bool:
    """Returns whether `--predict_with_generate` is on. Megatron-SWIFT does not have that setting."""
    return bool(getattr(args, "predict_with_generate", False))


def maps_columns(args: SftArguments) -> bool:
    """Returns whether ms-swift automatically renames columns such as `question` to their standard names."""
    return not getattr(args, "disable_auto_column_mapping", False)


def has_own_loader(meta: dataset.DatasetMeta) -> bool:
    """Returns whether a dataset is registered with a custom loader."""
    name = "load_function" if IS_3 else "loader"
    return bool(getattr(meta, name) != getattr(dataset.DatasetMeta(), name))


def preprocess_table(table: Dataset, meta: dataset.DatasetMeta, args: SftArguments) -> Dataset:
    """Renames, preprocesses and removes columns as ms-swift's loader does after reading a table."""
    table = dataset.RowPreprocessor.safe_rename_columns(table, args.columns or {})
    options: dict[str, Any] = {"num_proc": 1 if IS_3 else None}
    if "enable_auto_mapping" in inspect.signature(dataset.RowPreprocessor.__call__).parameters:  # ms-swift 4.2+
        options["enable_auto_mapping"] = maps_columns(args)
    table = meta.preprocess_func(table, load_from_cache_file=False, strict=True, **options)
    return dataset.RowPreprocessor.remove_useless_columns(table) if args.remove_unused_columns else table


def load_table(
    place: dataset.DatasetSyntax, meta: dataset.DatasetMeta, options: dict[str, Any], preprocess: Callable[..., Dataset]
) -> Dataset:
    """Loads a dataset's table with all its columns, using ms-swift's loader.

    Args:
        place: The parsed path or hub ID of the dataset.
        meta: The dataset's registration.
        options: The keyword arguments for ms-swift's `load_dataset`.
        preprocess: Runs on the table in place of the dataset's own preprocessor.
    """
    meta = replace(meta, preprocess_func=preprocess)
    use_hf = options["use_hf"]
    names = ("num_proc", "load_from_cache_file", "strict", "download_mode", "hub_token")
    options = {name: options[name] for name in names} | {"columns": None, "remove_unused_columns": False}
    if IS_3:
        return meta.load_function(place, meta, **options, use_hf=use_hf)
    return meta.loader(**options).load(place, meta, use_hf=use_hf)
