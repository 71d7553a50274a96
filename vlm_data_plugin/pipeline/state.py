"""What a checkpoint records about the data. The position follows from the step, so this only has to prove
that the order is still the same."""

import json
import logging
from dataclasses import astuple
from pathlib import Path
from typing import Any

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.log import announce
from vlm_data_plugin.pipeline.dataset import LazyDataset
from vlm_data_plugin.pipeline.tally import Tally

FORMAT = 1
FILE_NAME = "vlm_stream_state.json"


def describe_order(dataset: LazyDataset, global_batch: int, steps_per_epoch: int) -> dict[str, Any]:
    schedule = dataset.schedule
    return {
        "seed": schedule.seed,
        "shuffle": schedule.shuffle,
        "global_batch": global_batch,
        "data": [part.source.fingerprint for part in dataset.parts],
        "selection": [list(astuple(part.selection)) for part in dataset.parts],
        "mixing": [list(phase) for phase in schedule.phases],
        "steps_per_epoch": steps_per_epoch,
    }


def save_state(checkpoint: Path, order: dict[str, Any], tally: Tally) -> None:
    draft = checkpoint / f"{FILE_NAME}.part"
    draft.write_text(json.dumps({"format": FORMAT, "order": order, "tally": tally.to_json()}, indent=2))
    draft.replace(checkpoint / FILE_NAME)


def load_state(checkpoint: Path, order: dict[str, Any], dataset: LazyDataset) -> Tally:
    """The counts so far. Raises if this run's order is not the checkpoint's."""
    path = checkpoint / FILE_NAME
    go_on = "To go on anyway, from the start of the current epoch, set ignore_data_skip to true."
    if not path.exists():
        announce(
            f"{checkpoint} was made without this loader, so its order of rows is not known. Training goes on from "
            "the same step, and in this epoch some rows may come twice and others not at all.",
            logging.WARNING,
        )
        return Tally()
    try:
        state = json.loads(path.read_text())
        if state["format"] > FORMAT:
            raise StreamError(f"{path} comes from a newer vlm-data-plugin. Upgrade it. {go_on}")
        changed = [key for key in order if state["order"][key] != order[key]]
        tally = Tally.from_json(state["tally"])
    except (ValueError, KeyError, TypeError) as error:
        raise StreamError(f"{path} is damaged ({error!r}). {go_on}") from None
    if changed:
        change = _explain(changed[0], state["order"][changed[0]], order[changed[0]], dataset)
        raise StreamError(f"{checkpoint} cannot be resumed at the next unseen row: {change}. Undo that change. {go_on}")
    return tally


def _explain(key: str, before: Any, now: Any, dataset: LazyDataset) -> str:
    if key == "data":
        names = [part.name for part in dataset.parts if part.source.fingerprint not in before]
        return f"the content of {', '.join(names)} has changed" if names else "the list of datasets has changed"
    if key == "selection":
        return "the sampling or the validation split has changed"
    if key == "mixing":
        return "the mixing of the datasets has changed"
    name = "the global batch (batch size x accumulation x ranks)" if key == "global_batch" else key.replace("_", " ")
    return f"{name} was {before} and is now {now}"
