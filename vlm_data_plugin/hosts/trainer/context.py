"""What the training and the evaluation of one Trainer share.

Moves batches to the trainer's device. On CUDA the copy runs beside the step that is still being computed.
"""

from typing import Any

import torch
from accelerate.utils import recursively_apply, send_to_device

from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.loader.ranks import Ranks
from vlm_data_plugin.loader.run_stats import RunStats
from vlm_data_plugin.loader.selfcheck import choose_decoding
from vlm_data_plugin.log import announce
from vlm_data_plugin.rows.batch_builder import BatchBuilder, BatchResult
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.workers.cpus import default_workers
from vlm_data_plugin.workers.worker import Work


class TrainerContext:
    def __init__(self, trainer: Any, workers: int | None, peers: int) -> None:
        args = trainer.args
        self.trainer = trainer
        self.workers = workers or default_workers()
        self.ranks = Ranks(args.process_index, args.world_size, args.device, peers)
        self.transfer = Transfer(args.device, args.dataloader_pin_memory)
        self.accounts = RunStats(args.output_dir, self.ranks)
        self._training_feed: Prefetcher | None = None

    def maker(self, dataset: LazyDataset, training: bool) -> BatchBuilder:
        maker = BatchBuilder(dataset, self.trainer.data_collator, training, has_peers=self.ranks.peers > 1)
        choose_decoding(maker)
        return maker

    def feed(self, maker: BatchBuilder, work: Work) -> Prefetcher:
        name = ("Training" if maker.training else "Evaluation") + f" on rank {self.ranks.rank}" * (self.ranks.size > 1)
        burst = self.trainer.args.gradient_accumulation_steps if maker.training else 1
        feed = Prefetcher(maker.dataset, work, workers=self.workers, name=name, burst=burst, stage=self.transfer.stage)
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


class Transfer:
    def __init__(self, device: Any, pin_memory: bool) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if pin_memory and device.type == "cuda" else None

    def stage(self, delivery: Any) -> Any:
        """Runs in the pool's thread as soon as a batch arrives."""
        if self._stream is None or not isinstance(delivery, BatchResult):
            return delivery
        with torch.cuda.device(self._device):
            return delivery._replace(batch=recursively_apply(torch.Tensor.pin_memory, delivery.batch))

    def send(self, batch: Any) -> Any:
        if self._stream is None:
            return send_to_device(batch, self._device)
        with torch.cuda.stream(self._stream):
            batch = send_to_device(batch, self._device, non_blocking=True)
        computing = torch.cuda.current_stream(self._device)
        computing.wait_stream(self._stream)

        def hand_over(tensor: Any) -> Any:
            tensor.record_stream(computing)  # or its memory could be reused while the step still reads it
            return tensor

        return recursively_apply(hand_over, batch)
