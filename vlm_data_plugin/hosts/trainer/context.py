"""What the training and the evaluation of one Trainer share."""

from transformers import Trainer

from vlm_data_plugin.hosts.trainer.transfer import Transfer
from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.loader.ranks import Ranks
from vlm_data_plugin.loader.run_stats import RunStats
from vlm_data_plugin.loader.selfcheck import choose_decoding
from vlm_data_plugin.rows.batch_builder import BatchBuilder
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.workers.cpus import default_workers


class TrainerContext:
    """One for each attached Trainer. Both splits write to its `stats`, and so to one ledger and one summary."""

    def __init__(self, trainer: Trainer, workers: int | None, peers: int) -> None:
        args = trainer.args
        self.trainer = trainer
        self.workers = workers or default_workers()
        self.ranks = Ranks(args.process_index, args.world_size, peers)
        self.transfer = Transfer(args.device, args.dataloader_pin_memory)
        self.stats = RunStats(args.output_dir, self.ranks)
        self.evaluated: list[LazyDataset] = []  # whose rows are in `stats`; later passes would meet the same rows
        self.training_prefetcher: Prefetcher | None = None

    def evaluation_work(self, dataset: LazyDataset) -> BatchBuilder:
        """Equal each time, while the trainer keeps its collator. So training's fork server can have it ready."""
        choose_decoding(dataset, self.trainer.data_collator)
        return BatchBuilder(dataset, self.trainer.data_collator, training=False)

    def pause_training(self) -> None:
        """Leaves memory for saving or evaluating. Loading goes on when the next batch is asked for."""
        if self.training_prefetcher:
            self.training_prefetcher.pause()
