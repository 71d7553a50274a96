"""What the training and the evaluation of one Trainer share.

Moves batches to the trainer's device, on the current stream, as the Trainer's own loader does.
"""

import torch
from accelerate.utils import recursively_apply, send_to_device
from transformers import Trainer

from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.loader.ranks import Ranks
from vlm_data_plugin.loader.run_stats import RunStats
from vlm_data_plugin.loader.selfcheck import choose_decoding
from vlm_data_plugin.loader.work import RowWork
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.types import Batch, LoadedBatch
from vlm_data_plugin.workers.cpus import default_workers
from vlm_data_plugin.workers.task import Result


class TrainerContext:
    """One for each attached Trainer. Both splits write to its `stats`, and so to one ledger and one summary."""

    def __init__(self, trainer: Trainer, workers: int | None, peers: int) -> None:
        args = trainer.args
        self.trainer = trainer
        self.workers = workers or default_workers()
        self.ranks = Ranks.consecutive(args.process_index, args.world_size, peers)
        self.transfer = Transfer(args.device, args.dataloader_pin_memory)
        self.stats = RunStats(args.output_dir, self.ranks)
        self.evaluated: list[LazyDataset] = []  # whose rows are in `stats`; later passes would meet the same rows
        self.training_prefetcher: Prefetcher | None = None
        self.successors: dict[LazyDataset, LazyDataset] = {}  # the datasets of a resumed run, by those of the config

    def use(self, dataset: LazyDataset) -> None:
        """Gives the trainer a resumed run's training rows and held-out rows, in place of those that it has."""
        trainer = self.trainer
        earlier, trainer.train_dataset = trainer.train_dataset, dataset
        if dataset.holdout and earlier.holdout and dataset.holdout.dataset is not earlier.holdout.dataset:
            # A host may still hold the earlier dataset, and ask for an evaluation of that.
            self.successors = dict.fromkeys([*self.successors, earlier.holdout.dataset], dataset.holdout.dataset)
            if trainer.eval_dataset is earlier.holdout.dataset:
                trainer.eval_dataset = dataset.holdout.dataset

    def evaluation_work(self, dataset: LazyDataset) -> RowWork:
        """Equal each time, while the trainer keeps its collator. So training's fork server can have it ready."""
        choose_decoding(dataset, self.trainer.data_collator)
        return RowWork(dataset, self.trainer.data_collator)

    def pause_training(self) -> None:
        """Leaves memory for saving or evaluating. Loading goes on when the next batch is asked for."""
        if self.training_prefetcher:
            self.training_prefetcher.pause()


class Transfer:
    """`stage` pins a batch, and `send` moves it. Only a batch for CUDA is pinned."""

    def __init__(self, device: torch.device, pin_memory: bool) -> None:
        self._device = device
        self._pins = pin_memory and device.type == "cuda"

    def stage(self, result: Result) -> Result:
        """Runs in the pool's thread as soon as a batch arrives."""
        if not self._pins or not isinstance(result, LoadedBatch):
            return result
        with torch.cuda.device(self._device):  # or this thread would open a context on the first GPU
            return result._replace(batch=recursively_apply(torch.Tensor.pin_memory, result.batch))

    def send(self, batch: Batch) -> Batch:
        # From memory that is not pinned, the copy has to end before a worker may reuse the buffer.
        return send_to_device(batch, self._device, non_blocking=self._pins)
