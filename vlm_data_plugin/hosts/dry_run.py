"""A run as its host would set it up, less the model and the hardware. The command-line tools work on one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.plan.moves import Balancing
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.types import Collate, Split


@dataclass(frozen=True, kw_only=True)
class DryRun:
    """All that decides which rows a run trains on and evaluates, but for the number of ranks."""

    training: LazyDataset | None
    evaluation: Sequence[LazyDataset]
    collate: Collate
    tokenizer: Any
    batch_size: int
    eval_batch_size: int
    accumulation: int  # 0 where the host chooses it by the number of ranks
    drop_last: bool
    balancing: Balancing
    peers: int  # ranks that split one batch
    epochs: float
    max_steps: int  # beats `epochs` when it is above 0
    max_epochs: int | None = None  # ends the run early, whatever those two say
    trains: bool = True  # a host may open `training` only to hold rows out of it
    evaluates: bool  # whether anything ever goes through `evaluation`

    def datasets(self) -> list[tuple[Split, LazyDataset]]:
        """Each with the name of its split."""
        datasets: list[tuple[Split, LazyDataset]] = [("eval", dataset) for dataset in self.evaluation]
        if self.training:
            datasets.insert(0, ("train", self.training))
        if not datasets:
            raise StreamError("The config names no dataset.")
        return datasets
