"""What the training and the evaluation of one Trainer share."""

from typing import Any

from vlm_data_plugin.hosts.hf.accounts import Accounts
from vlm_data_plugin.hosts.hf.ranks import Ranks
from vlm_data_plugin.hosts.hf.transfer import Transfer
from vlm_data_plugin.log import announce
from vlm_data_plugin.memory.cpus import default_workers
from vlm_data_plugin.pipeline.batches import BatchMaker
from vlm_data_plugin.pipeline.dataset import LazyDataset
from vlm_data_plugin.pipeline.feed import Feed
from vlm_data_plugin.pipeline.trial import choose_decoding
from vlm_data_plugin.pool.worker import Work


class Loading:
    def __init__(self, trainer: Any, workers: int | None, peers: int) -> None:
        args = trainer.args
        self.trainer = trainer
        self.workers = workers or default_workers()
        self.ranks = Ranks(args.process_index, args.world_size, args.device, peers)
        self.transfer = Transfer(args.device, args.dataloader_pin_memory)
        self.accounts = Accounts(args.output_dir, self.ranks)
        self._training_feed: Feed | None = None

    def maker(self, dataset: LazyDataset, training: bool) -> BatchMaker:
        maker = BatchMaker(dataset, self.trainer.data_collator, training, has_peers=self.ranks.peers > 1)
        choose_decoding(maker)
        return maker

    def feed(self, maker: BatchMaker, work: Work) -> Feed:
        name = ("Training" if maker.training else "Evaluation") + f" on rank {self.ranks.rank}" * (self.ranks.size > 1)
        burst = self.trainer.args.gradient_accumulation_steps if maker.training else 1
        feed = Feed(maker.dataset, work, workers=self.workers, name=name, burst=burst, stage=self.transfer.stage)
        if maker.training:
            self._training_feed = feed
        return feed

    def make_room(self) -> None:
        """For saving or evaluating. Loading for training goes on when its next batch is asked for."""
        if self._training_feed:
            self._training_feed.pause()

    def announce(self, dataset: LazyDataset, what: str) -> None:
        workers = f"up to {self.workers} worker{'s' * (self.workers > 1)} per rank"
        workers = "no workers (this template needs the model)" if dataset.encoder.in_process else workers
        announce(f"Loading lazily: {len(dataset):,} rows{what}, {workers}.")
