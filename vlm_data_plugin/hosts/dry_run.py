"""A run as its host would set it up, less the model and the hardware. The command-line tools work on one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.types import Collate


@dataclass(frozen=True)
class DryRun:
    training: LazyDataset | None
    evaluation: Sequence[LazyDataset]
    collate: Collate
    tokenizer: Any
    batch_size: int
    accumulation: int
    drop_last: bool
    peers: int  # ranks that split one batch

    def datasets(self) -> list[tuple[str, LazyDataset]]:
        """Each with the name of its split."""
        training = [("train", self.training)] if self.training else []
        if not training and not self.evaluation:
            raise StreamError("The config names no dataset.")
        return training + [("eval", each) for each in self.evaluation]
