"""Puts our loaders in a Trainer's place, and follows its run for resuming and accounting."""

import json
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import transformers.trainer
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from vlm_data_plugin.hosts.hf.accounts import Accounts
from vlm_data_plugin.hosts.hf.evaluation import EvalLoader
from vlm_data_plugin.hosts.hf.ranks import Ranks
from vlm_data_plugin.hosts.hf.transfer import Transfer
from vlm_data_plugin.hosts.hf.watch import Watch
from vlm_data_plugin.hosts.seams import assigned, replaced, require, wrap
from vlm_data_plugin.log import announce, show_messages
from vlm_data_plugin.memory.cpus import default_workers
from vlm_data_plugin.order.sharding import Shard
from vlm_data_plugin.pipeline.batches import BatchMaker, Delivery
from vlm_data_plugin.pipeline.dataset import LazyDataset
from vlm_data_plugin.pipeline.feed import Feed
from vlm_data_plugin.pipeline.loader import TrainLoader
from vlm_data_plugin.pipeline.pack_plan import PackPlan, packs_per_epoch
from vlm_data_plugin.pipeline.packed_loader import PackedLoader
from vlm_data_plugin.pipeline.packs import PackMaker
from vlm_data_plugin.pipeline.state import State, cannot_resume, describe_order, load_state, save_state
from vlm_data_plugin.pipeline.trial import choose_decoding
from vlm_data_plugin.pool.worker import Work


def attach(trainer: Any, *, workers: int | None = None, peers: int = 1) -> "Attachment":
    """Makes `trainer` load its lazy datasets through the worker pool. Call it before `train` or `evaluate`.

    `workers` defaults to `dataloader_num_workers`. `peers` is the size of a tensor- or sequence-parallel group.
    """
    return Attachment(trainer, trainer.args.dataloader_num_workers if workers is None else workers, peers)


class Attachment(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any, workers: int | None, peers: int) -> None:
        require("transformers", transformers.trainer, "skip_first_batches")
        require("transformers", trainer, "gather_function", "evaluation_loop", "_train_batch_size")
        show_messages()
        args = trainer.args
        self._trainer = trainer
        self._workers = workers or default_workers()
        self.ranks = Ranks(args.process_index, args.world_size, args.device, peers)
        self._transfer = Transfer(args.device, args.dataloader_pin_memory)
        self._accounts = Accounts(args.output_dir, self.ranks)
        self._loader: TrainLoader | None = None
        self._watch: Watch | None = None
        self._checkpoint: Path | None = None
        self._tokens_resumed = self._steps_per_epoch = 0
        self._order: dict[str, Any] = {}
        self._evaluated: list[LazyDataset] = []
        self._is_evaluating = False
        self.evaluation: EvalLoader | None = None  # the latest

        trainer.add_callback(self)
        if isinstance(trainer.train_dataset, LazyDataset):
            trainer.get_train_dataloader = self._train_loader
            wrap(trainer, "train", self._train)
            wrap(trainer, "log", self._log)
        wrap(trainer, "get_eval_dataloader", self._eval_loader)
        wrap(trainer, "get_test_dataloader", self._eval_loader)
        wrap(trainer, "evaluation_loop", self._evaluation_loop)

    def _train(self, train: Callable[..., Any], resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self._trainer.args.output_dir)
        self._checkpoint = Path(checkpoint) if checkpoint else None
        try:
            with replaced(transformers.trainer, "skip_first_batches", _skip_first_batches):
                result = train(resume_from_checkpoint, *args, **kwargs)
        except BaseException:
            if self._accounts.started:
                self._accounts.summarise_alone()
            raise
        finally:
            if self._loader:
                self._loader.close()
        self._trainer.train_dataset.tokens_trained = self._accounts.total("train").tokens - self._tokens_resumed
        self._accounts.summarise()
        return result

    def _train_loader(self, skip_batches: int = 0) -> TrainLoader:
        trainer, ranks, args = self._trainer, self.ranks, self._trainer.args
        dataset, accumulation = trainer.train_dataset, args.gradient_accumulation_steps
        if self._loader:
            self._loader.close()
        if not args.auto_find_batch_size:  # transformers 4 would go back to the checkpoint's
            trainer._train_batch_size = args.train_batch_size
        shard = Shard(trainer._train_batch_size, ranks.data_rank, ranks.data_size, args.dataloader_drop_last)
        self._order = describe_order(dataset, shard.batch_size * shard.ranks * accumulation, shard.ranks)
        step, state = self._resumed_state(dataset)
        self._loader = self._open_loader(dataset, shard, state)
        self._watch = Watch(self._loader.feed)
        self._steps_per_epoch = steps = -(-len(self._loader) // accumulation)
        if self._checkpoint and state.steps_per_epoch not in (0, steps):
            raise cannot_resume(self._checkpoint, f"steps per epoch was {state.steps_per_epoch} and is now {steps}")
        self._tokens_resumed = state.tally.tokens
        self._accounts.start_training(step, state.tally)
        self._evaluated.clear()
        packed = f" packed by {dataset.encoder.pack_length:,} tokens" if dataset.encoder.pack_length else ""
        announce(
            f"Loading lazily: {len(dataset):,} rows{packed}, {steps:,} steps per epoch, {self._workers_for(dataset)}."
        )
        return self._loader.skip(skip_batches)

    def _resumed_state(self, dataset: LazyDataset) -> tuple[int, State]:
        if not self._checkpoint or not (progress := self._checkpoint / "trainer_state.json").exists():
            return 0, State()
        state = State() if self._trainer.args.ignore_data_skip else load_state(self._checkpoint, self._order, dataset)
        return json.loads(progress.read_text())["global_step"], state

    def _open_loader(self, dataset: LazyDataset, shard: Shard, state: State) -> TrainLoader:
        maker = self._maker(dataset, training=True)
        hooks: dict[str, Any] = {"receive": self._receive, "batches_left": self._batches_left}
        if not dataset.encoder.pack_length:
            return TrainLoader(dataset, shard, self._feed(maker, maker), **hooks)
        plan = PackPlan(PackMaker(maker).surveyor, shard)
        packs = state.packs_per_epoch or packs_per_epoch(self.ranks.gather(plan.estimate(self._workers)))
        window = state.windows[shard.rank] if state.windows else None
        feed = self._feed(maker, PackMaker(maker))
        return PackedLoader(dataset, shard, feed, plan=plan, packs=packs, window=window, **hooks)

    def _batches_left(self, number: int) -> int:
        assert self._loader
        state, per_epoch = self._trainer.state, len(self._loader)
        accumulation = self._trainer.args.gradient_accumulation_steps
        steps = number % per_epoch // accumulation + state.max_steps - state.global_step
        epochs, steps = divmod(steps, self._steps_per_epoch)
        return int(epochs * per_epoch + steps * accumulation - number % per_epoch)

    def _receive(self, delivery: Delivery, epoch: int) -> Any:
        step = self._trainer.state.global_step + 1
        self._accounts.record("train", self._trainer.train_dataset, delivery.outcomes, epoch=epoch, step=step)
        return self._transfer.send(delivery.batch)

    def _maker(self, dataset: LazyDataset, training: bool) -> BatchMaker:
        maker = BatchMaker(dataset, self._trainer.data_collator, training, has_peers=self.ranks.peers > 1)
        choose_decoding(maker)
        return maker

    def _feed(self, maker: BatchMaker, work: Work) -> Feed:
        name = ("Training" if maker.training else "Evaluation") + f" on rank {self.ranks.rank}" * (self.ranks.size > 1)
        burst = self._trainer.args.gradient_accumulation_steps if maker.training else 1
        return Feed(maker.dataset, work, workers=self._workers, name=name, burst=burst, stage=self._transfer.stage)

    def _workers_for(self, dataset: LazyDataset) -> str:
        if dataset.encoder.in_process:
            return "no workers (this template needs the model)"
        return f"up to {self._workers} worker{'s' * (self._workers > 1)} per rank"

    def _eval_loader(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        chosen = next(iter([*args, *kwargs.values()]), None)
        datasets = self._trainer.eval_dataset
        dataset = datasets if chosen is None else datasets[chosen] if isinstance(chosen, str) else chosen
        if not isinstance(dataset, LazyDataset):
            return stock(*args, **kwargs)
        if not self._accounts.started:
            self._accounts.start_without_training()
            announce(f"Loading lazily: {len(dataset):,} rows to evaluate, {self._workers_for(dataset)}.")
        receive, maker = partial(self._receive_for_evaluation, dataset), self._maker(dataset, training=False)
        self.evaluation = EvalLoader(dataset, self._trainer, self.ranks, self._feed(maker, maker), receive)
        return self.evaluation

    def _receive_for_evaluation(self, dataset: LazyDataset, delivery: Delivery) -> Any:
        if self._is_evaluating and dataset not in self._evaluated:  # other passes meet the same rows
            self._accounts.record("eval", dataset, delivery.outcomes)
        return self._transfer.send(delivery.batch)

    def _evaluation_loop(self, loop: Callable[..., Any], dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if self._loader:
            self._loader.feed.pause()
        if not isinstance(dataloader, EvalLoader):
            return loop(dataloader, *args, **kwargs)
        # Averaging tokens across ranks would make the loss of a batch depend on the batches next to it.
        alone = assigned(self._trainer.args, "average_tokens_across_devices", False)
        with alone, assigned(self, "_is_evaluating", True), closing(dataloader.feed):
            output = loop(dataloader, *args, **kwargs)
        if dataloader.dataset not in self._evaluated:
            self._evaluated.append(dataloader.dataset)
            self._accounts.review("eval", dataloader.dataset)
            if not self._trainer.is_in_train:
                self._accounts.summarise()
        return output

    def _log(self, log: Callable[..., None], logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._watch and "loss" in logs:
            logs.update(self._watch.figures(), data_fitted=self._accounts.fitted, data_skipped=self._accounts.skipped)
        log(logs, *args, **kwargs)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._loader and self._watch:
            self._accounts.review("train", self._loader.dataset)
            self._watch.after_step(state.global_step)
            if control.should_save:
                self._loader.feed.pause()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._loader and control.should_save:
            self._loader.feed.pause()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not (loader := self._loader):
            return
        saved = State(self._accounts.total("train"), self._steps_per_epoch)
        if isinstance(loader, PackedLoader) and loader.window:
            windows = self.ranks.gather(loader.window)[:: self.ranks.peers]
            saved = replace(saved, packs_per_epoch=loader.packs, windows=windows)
        if args.should_save and (checkpoint := Path(args.output_dir, f"checkpoint-{state.global_step}")).is_dir():
            save_state(checkpoint, self._order, saved)


def _skip_first_batches(stock: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
    return dataloader.skip(num_batches) if isinstance(dataloader, TrainLoader) else stock(dataloader, num_batches)
