"""What the training and the evaluation of one Trainer share."""

from transformers import Trainer

from vlm_data_plugin.hosts.trainer.transfer import Transfer
from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.loader.ranks import Ranks
from vlm_data_plugin.loader.run_stats import RunStats
from vlm_data_plugin.loader.selfcheck import choose_decoding
from vlm_data_plugin.loader.work import RowWork
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.workers.cpus import default_workers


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
