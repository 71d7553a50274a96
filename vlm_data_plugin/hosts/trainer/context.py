"""Holds what the training and the evaluation of one Trainer share, including the transfer of batches to the device."""

import torch
from accelerate.utils import recursively_apply, send_to_device
from transformers import Trainer

from vlm_data_plugin.hosts.generation import Generation, Groups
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
    """The shared state of one attached Trainer.

    Attributes:
        trainer: The attached Trainer.
        workers: The largest number of workers for this rank.
        ranks: This rank, and which ranks share a batch.
        cadence: How a trainer that generates takes its prompts, or None for any other trainer.
        evaluation_groups: How such a trainer takes the prompts of an evaluation batch.
        evaluation_ranks: As `ranks`, but for evaluation, whose groups may span other ranks.
        transfer: Moves batches to the trainer's device.
        stats: The row counts of both splits, which therefore share one ledger and one summary.
        evaluated: The evaluation datasets whose rows are already in `stats`. Later passes do not count the rows again.
        training_prefetcher: The prefetcher of the training loader, or None before training begins.
        successors: Maps a validation dataset that was built from the config to its replacement in a resumed run.
    """

    def __init__(self, trainer: Trainer, workers: int | None, peers: int, generation: Generation | None) -> None:
        args = trainer.args
        self.trainer = trainer
        self.workers = workers or default_workers()
        self.generation, self.cadence, self.evaluation_groups, evaluation_peers = generation, None, None, peers
        if generation:
            self.cadence = generation.cadence(args.world_size, args.train_batch_size, args.gradient_accumulation_steps)
            self.evaluation_groups = Groups(generation.evaluation_copies, args.eval_batch_size)
            peers, evaluation_peers = self.cadence.groups.peers, self.evaluation_groups.peers
        self.ranks = Ranks.consecutive(args.process_index, args.world_size, peers)
        self.evaluation_ranks = Ranks.consecutive(args.process_index, args.world_size, evaluation_peers)
        self.transfer = Transfer(args.device, args.dataloader_pin_memory and not generation)
        self.stats = RunStats(args.output_dir, self.ranks)
        self.evaluated: list[LazyDataset] = []
        self.training_prefetcher: Prefetcher | None = None
        self.successors: dict[LazyDataset, LazyDataset] = {}
        self._given: dict[LazyDataset, LazyDataset] = {}

    @property
    def given_dataset(self) -> LazyDataset:
        """The training dataset that the trainer was given, even after `use` has replaced that dataset."""
        dataset: LazyDataset = self.trainer.train_dataset
        return self._given.get(dataset, dataset)

    def use(self, dataset: LazyDataset) -> None:
        """Replaces the trainer's training dataset and held-out validation dataset with those of a resumed run."""
        trainer, self._given = self.trainer, {dataset: self.given_dataset}
        earlier, trainer.train_dataset = trainer.train_dataset, dataset
        if dataset.holdout and earlier.holdout and dataset.holdout.dataset is not earlier.holdout.dataset:
            # A host may still hold a reference to the earlier validation dataset, and ask to evaluate on it.
            self.successors = dict.fromkeys([*self.successors, earlier.holdout.dataset], dataset.holdout.dataset)
            if trainer.eval_dataset is earlier.holdout.dataset:
                trainer.eval_dataset = dataset.holdout.dataset

    def evaluation_work(self, dataset: LazyDataset) -> RowWork:
        """Returns the work that the workers run to load an evaluation dataset.

        The results of repeated calls compare equal as long as the trainer keeps its collator. The fork server of
        training can therefore be given this work in advance.
        """
        choose_decoding(dataset, self.trainer.data_collator)
        return RowWork(dataset, self.trainer.data_collator)

    def pause_training(self) -> None:
        """Pauses the training loader to free memory for saving or evaluating, until the next batch is requested."""
        if self.training_prefetcher:
            self.training_prefetcher.pause()


def _accelerator_with_pinning() -> str | None:
    """Returns the type of device for which PyTorch's own `DataLoader` pins memory on this machine."""
    if not hasattr(torch, "accelerator"):  # before PyTorch 2.6
        return "cuda"
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return accelerator.type if accelerator and accelerator.type != "mps" else None


class Transfer:
    """Moves batches to the trainer's device on the current stream, as the Trainer's own loader does."""

    def __init__(self, device: torch.device, pin_memory: bool) -> None:
        self._device = device
        self._pins = pin_memory and device.type == _accelerator_with_pinning()

    def stage(self, result: Result) -> Result:
        """Pins a loaded batch if `pin_memory` is on and the device can use that. Returns any other result unchanged.

        This method runs in the worker pool's thread a step or two before the batch is needed.
        """
        if not self._pins or not isinstance(result, LoadedBatch):
            return result
        if self._device.index is not None:  # otherwise this thread would create a context on the first device
            getattr(torch, self._device.type).set_device(self._device)
        return result._replace(batch=recursively_apply(torch.Tensor.pin_memory, result.batch))

    def send(self, batch: Batch) -> Batch:
        """Returns the batch on the device."""
        # A copy from unpinned memory must block, because it has to finish before a worker reuses the buffer.
        return send_to_device(batch, self._device, non_blocking=self._pins)
