"""Keeps the data state in a checkpoint folder, and uses it to keep an earlier run's rows out of validation."""

import json
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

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


def megatron_step(folder: Path) -> int:
    """Returns the step of a Megatron checkpoint, or 0 for any other folder. Converted weights are stored as step 1."""
    tracker = folder / "latest_checkpointed_iteration.txt"
    return int(tracker.read_text()) if tracker.exists() else 0


def has_trained(folder: Path) -> bool:
    """Returns whether a training run of a Trainer or of Megatron has saved the folder."""
    return is_checkpoint(folder) or (folder / STATE_FILE).exists() or megatron_step(folder) > 1


def write_state(checkpoint: Path, state: dict[str, Any]) -> None:
    """Writes the data state atomically into the folder `checkpoint`, and creates the folder if needed."""
    checkpoint.mkdir(parents=True, exist_ok=True)
    draft = checkpoint / f"{STATE_FILE}.part"
    draft.write_text(json.dumps(state))
    draft.replace(checkpoint / STATE_FILE)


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


def warn_of_unknown_order(checkpoint: Path) -> None:
    """Logs that a run resumes from a checkpoint that has no data state."""
    announce(
        f"{checkpoint} was made without this loader, so its order of rows is not known. Training continues from "
        "the same step. In this epoch, some rows may be trained on twice and others not at all.",
        logging.WARNING,
    )


def with_split_of(checkpoint: Path, dataset: LazyDataset) -> LazyDataset:
    """Returns a new run's training dataset, holding out the same rows as the run that saved `checkpoint`.

    Raises:
        StreamError: If those rows are not known, or cannot be found again.
    """
    if not has_trained(checkpoint):
        return dataset
    return keep_validation_split(read_state(checkpoint), dataset, str(checkpoint)).dataset


def refuse_stock_split(checkpoint: Path) -> None:
    """Raises StreamError if `checkpoint` was saved without the plugin.

    Call this function only if the earlier run held out validation rows, because the plugin cannot reproduce that split.
    """
    if has_trained(checkpoint) and read_state(checkpoint) is None:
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
    if not has_trained(weights):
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
