"""Reads the checkpoint of an earlier run, so that no row is used for both training and validation."""

import json
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.loader.checkpoint import damaged_state_error, keep_validation_split, made_without_plugin
from vlm_data_plugin.loader.repairs import find_trained_validation, history_of
from vlm_data_plugin.log import announce
from vlm_data_plugin.rows.dataset import LazyDataset

STATE_FILE = "vlm_stream_state.json"


def is_checkpoint(folder: Path) -> bool:
    """Returns whether the folder has a trainer_state.json. Without that file, the Trainer loads only the weights."""
    return (folder / "trainer_state.json").exists()


def read_state(checkpoint: Path) -> dict[str, Any] | None:
    """Returns the data state of a checkpoint, or None if the checkpoint was made without the plugin.

    Raises:
        StreamError: If the state file is damaged.
    """
    try:
        return {**json.loads((checkpoint / STATE_FILE).read_text())}
    except FileNotFoundError:
        return None
    except (ValueError, TypeError) as error:
        raise damaged_state_error(str(checkpoint), error) from None


def keep_split_of(checkpoint: Path, trainer: Trainer) -> None:
    """Makes a new trainer hold out the same rows as the run that saved `checkpoint`.

    Raises:
        StreamError: If those rows are not known, or cannot be found again.
    """
    if is_checkpoint(checkpoint):
        dataset, _ = keep_validation_split(read_state(checkpoint), trainer.train_dataset, str(checkpoint))
        trainer.train_dataset = dataset
        if dataset.holdout:
            trainer.eval_dataset = dataset.holdout.dataset


def refuse_stock_split(checkpoint: Path) -> None:
    """Raises StreamError if `checkpoint` was saved without the plugin.

    Call this function only if the earlier run held out validation rows, because the plugin cannot reproduce that split.
    """
    if is_checkpoint(checkpoint) and read_state(checkpoint) is None:
        raise made_without_plugin(str(checkpoint))


def require_untrained_validation(weights: Path, dataset: LazyDataset, trained_on: Collection[str]) -> None:
    """Raises StreamError if a new run would hold out rows that its initial weights were trained on.

    This function also stores the training history of those weights in `dataset.trained_before`, so that the new run's
    checkpoints record that history too.

    Args:
        weights: A checkpoint, or the output folder of a run.
        dataset: The training dataset of the new run.
        trained_on: The keys of the new run's datasets that the earlier run also used, according to the host's files.
    """
    if not is_checkpoint(weights):
        return
    state = read_state(weights) or read_state(Path(get_last_checkpoint(weights) or weights))
    dataset.trained_before = history_of(state) if state else ()
    if not dataset.holdout:
        return
    name = next(filter(None, (find_trained_validation(dataset, run) for run in dataset.trained_before)), None)
    if not state or "record_hashes" not in state:
        known = state["order"]["data"] if state else []
        unknown = (each for each in dataset.components if each.source.fingerprint not in known)
        name = name or next((each.name for each in unknown if each.key in trained_on), None)
    if name:
        raise StreamError(
            f"{weights} has trained on {name}, and this run would use some of those rows for validation. Evaluate on a "
            "separate dataset, with eval_dataset or --val_dataset, and set val_size or --split_dataset_ratio to 0."
            + (" Or keep the files, the seed and the validation split of the earlier run." if state else "")
        )
    if not state:
        announce(
            f"This run starts from {weights}, and draws a validation split of its own. If the earlier run trained on "
            "the same data under another name, this split may contain trained rows. In that case, evaluate on a "
            "separate dataset.",
            logging.WARNING,
        )
