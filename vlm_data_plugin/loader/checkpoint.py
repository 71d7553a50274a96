"""What a checkpoint records about the data. The position follows from the step, so this mostly has to prove
that the order is still the same. Only packing has a position of its own."""

import json
import logging
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.log import announce
from vlm_data_plugin.packing.packer import Window
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.stats import RowStats

FORMAT = 1
READERS = 2  # goes up when a dataset comes to be read otherwise; version 0.1.0 stored none
FILE_NAME = "vlm_stream_state.json"

_GO_ON = "To go on anyway, from the start of the current epoch, set ignore_data_skip to true."
_FOLLOWS_THE_ROWS = ("data", "selection", "mixing")
_NEW_ORDER = (
    " The order is new, so in this epoch some rows may come twice and others not at all, "
    "and rows that are now kept for validation may have trained."
)


@dataclass(frozen=True)
class State:
    tally: RowStats = field(default_factory=RowStats)
    steps_per_epoch: int = 0
    packs_per_epoch: int = 0
    windows: Sequence[Window] = ()  # of each data-parallel rank


def describe_order(dataset: LazyDataset, global_batch: int, ranks: int) -> dict[str, Any]:
    sampler = dataset.sampler
    return {
        "seed": sampler.seed,
        "shuffle": sampler.shuffle,
        "global_batch": global_batch,
        "data": [part.source.fingerprint for part in dataset.components],
        "selection": [list(astuple(part.subset)) for part in dataset.components],
        "mixing": [list(phase) for phase in sampler.phases],
        "pack_length": dataset.encoder.pack_length,
        "packing_ranks": dataset.encoder.pack_length and ranks,
    }


def save_state(checkpoint: Path, order: dict[str, Any], state: State) -> None:
    content = {"format": FORMAT, "readers": READERS, "order": order, "steps_per_epoch": state.steps_per_epoch}
    content |= {"tally": state.tally.to_json(), "packs_per_epoch": state.packs_per_epoch}
    content |= {"windows": list(map(astuple, state.windows))}
    draft = checkpoint / f"{FILE_NAME}.part"
    draft.write_text(json.dumps(content))
    draft.replace(checkpoint / FILE_NAME)


def load_state(
    checkpoint: Path, order: dict[str, Any], dataset: LazyDataset, evaluated: Sequence[MixtureComponent] = ()
) -> State:
    """Raises if this run's order is not the checkpoint's, unless that is because we read its data wrongly then."""
    path = checkpoint / FILE_NAME
    if not path.exists():
        announce(
            f"{checkpoint} was made without this loader, so its order of rows is not known. Training goes on from "
            "the same step, and in this epoch some rows may come twice and others not at all.",
            logging.WARNING,
        )
        return State()
    try:
        state = json.loads(path.read_text())
        if state["format"] > FORMAT:
            raise StreamError(f"{path} comes from a newer vlm-data-plugin. Upgrade it. {_GO_ON}")
        stored, is_older = {key: state["order"][key] for key in order}, state.get("readers", 1) < READERS
        windows = [Window(first, tuple(waiting)) for first, waiting in state["windows"]]
        loaded = State(RowStats.from_json(state["tally"]), state["steps_per_epoch"], state["packs_per_epoch"], windows)
    except (ValueError, KeyError, TypeError) as error:
        raise StreamError(f"{path} is damaged ({error!r}). {_GO_ON}") from None
    corrected = _corrected_parts(stored["data"], dataset.components) if is_older else []
    changed = [key for key in order if stored[key] != order[key] and not (corrected and key in _FOLLOWS_THE_ROWS)]
    if changed:
        raise cannot_resume(checkpoint, _explain(changed[0], stored[changed[0]], order[changed[0]], dataset))
    keeps_order = all(stored[key] == order[key] for key in order if key != "data")
    if is_older:
        _warn_of_corrections(checkpoint, [*corrected, *evaluated], keeps_order)
    return loaded if keeps_order else State(loaded.tally)


def _corrected_parts(fingerprints: Sequence[str], parts: Sequence[MixtureComponent]) -> list[MixtureComponent]:
    """Those with another fingerprint than was stored. Empty unless their corrections account for every one."""
    if len(fingerprints) != len(parts):
        return []
    changed = [(part, old) for part, old in zip(parts, fingerprints, strict=True) if part.source.fingerprint != old]
    is_explained = all(part.correction and part.correction.old_fingerprint() == old for part, old in changed)
    return [part for part, _ in changed] if is_explained else []


def _warn_of_corrections(checkpoint: Path, parts: Sequence[MixtureComponent], keeps_order: bool) -> None:
    if changes := {f"{part.name}: {part.correction.change}.": None for part in parts if part.correction}:
        consequence = "" if keeps_order else _NEW_ORDER
        announce(
            f"{checkpoint} comes from a version that read its data otherwise. {' '.join(changes)} "
            f"Training goes on from the same step, on the corrected data.{consequence}",
            logging.WARNING,
        )


def cannot_resume(checkpoint: Path, change: str) -> StreamError:
    return StreamError(f"{checkpoint} cannot be resumed at the next unseen row: {change}. Undo that change. {_GO_ON}")


def _explain(key: str, before: Any, now: Any, dataset: LazyDataset) -> str:
    if key == "data":
        names = [part.name for part in dataset.components if part.source.fingerprint not in before]
        return f"the content of {', '.join(names)} has changed" if names else "the list of datasets has changed"
    if key == "selection":
        return "the sampling or the validation split has changed"
    if key == "mixing":
        return "the mixing of the datasets has changed"
    if key == "packing_ranks":
        return f"a packed run needs the same number of data-parallel ranks, which was {before} and is now {now}"
    name = "the global batch (batch size x accumulation x ranks)" if key == "global_batch" else key.replace("_", " ")
    return f"{name} was {before} and is now {now}"
