"""Gives a Trainer our training loader, and follows its run for resuming and accounting."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers.trainer
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from vlm_data_plugin.hosts.trainer.context import TrainerContext
from vlm_data_plugin.loader.checkpoint import State, cannot_resume, describe_order, load_state, save_state
from vlm_data_plugin.loader.stall_monitor import StallMonitor
from vlm_data_plugin.loader.streams import PackedLoader, TrainLoader
from vlm_data_plugin.packing.builder import PackBuilder
from vlm_data_plugin.packing.planner import PackPlanner, packs_per_epoch
from vlm_data_plugin.patching import replaced, wrap
from vlm_data_plugin.rows.batch_builder import BatchResult
from vlm_data_plugin.rows.dataset import LazyDataset, lazy_datasets
from vlm_data_plugin.sampling.rank_slice import RankSlice


class Training(TrainerCallback):  # type: ignore[misc]
    def __init__(self, loading: TrainerContext) -> None:
        self._loading = loading
        self._trainer = trainer = loading.trainer
        self._accounts = loading.accounts
        self._loader: TrainLoader | None = None
        self._watch: StallMonitor | None = None
        self._checkpoint: Path | None = None
        self._tokens_resumed = self._steps_per_epoch = 0
        self._order: dict[str, Any] = {}
        trainer.get_train_dataloader = self._train_loader
        wrap(trainer, "train", self._train)
        wrap(trainer, "log", self._log)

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
        trainer, ranks, args = self._trainer, self._loading.ranks, self._trainer.args
        dataset, accumulation = trainer.train_dataset, args.gradient_accumulation_steps
        if self._loader:
            self._loader.close()
        if not args.auto_find_batch_size:  # transformers 4 would go back to the checkpoint's
            trainer._train_batch_size = args.train_batch_size
        shard = RankSlice(trainer._train_batch_size, ranks.data_rank, ranks.data_size, args.dataloader_drop_last)
        self._order = describe_order(dataset, shard.batch_size * shard.ranks * accumulation, shard.ranks)
        step, state = self._resumed_state(dataset)
        self._loader = self._open_loader(dataset, shard, state)
        self._watch = StallMonitor(self._loader.feed)
        self._steps_per_epoch = steps = -(-len(self._loader) // accumulation)
        if self._checkpoint and state.steps_per_epoch not in (0, steps):
            raise cannot_resume(self._checkpoint, f"steps per epoch was {state.steps_per_epoch} and is now {steps}")
        self._tokens_resumed = state.tally.tokens
        self._accounts.start_training(step, state.tally)
        packed = f" packed by {dataset.encoder.pack_length:,} tokens" if dataset.encoder.pack_length else ""
        self._loading.announce(dataset, f"{packed}, {steps:,} steps per epoch")
        return self._loader.skip(skip_batches)

    def _resumed_state(self, dataset: LazyDataset) -> tuple[int, State]:
        if not self._checkpoint or not (progress := self._checkpoint / "trainer_state.json").exists():
            return 0, State()
        state = State()
        if not self._trainer.args.ignore_data_skip:
            evaluated = [part for each in lazy_datasets(self._trainer.eval_dataset) for part in each.components]
            state = load_state(self._checkpoint, self._order, dataset, evaluated)
        return json.loads(progress.read_text())["global_step"], state

    def _open_loader(self, dataset: LazyDataset, shard: RankSlice, state: State) -> TrainLoader:
        maker = self._loading.maker(dataset, training=True)
        hooks: dict[str, Any] = {"receive": self._receive, "batches_left": self._batches_left}
        if not dataset.encoder.pack_length:
            return TrainLoader(dataset, shard, self._loading.feed(maker, maker), **hooks)
        plan = PackPlanner(PackBuilder(maker).surveyor, shard)
        packs = state.packs_per_epoch or packs_per_epoch(
            self._loading.ranks.gather(plan.estimate(self._loading.workers))
        )
        window = state.windows[shard.rank] if state.windows else None
        feed = self._loading.feed(maker, PackBuilder(maker))
        return PackedLoader(dataset, shard, feed, plan=plan, packs=packs, window=window, **hooks)

    def _batches_left(self, number: int) -> int:
        assert self._loader
        state, per_epoch = self._trainer.state, len(self._loader)
        accumulation = self._trainer.args.gradient_accumulation_steps
        steps = number % per_epoch // accumulation + state.max_steps - state.global_step
        epochs, steps = divmod(steps, self._steps_per_epoch)
        return int(epochs * per_epoch + steps * accumulation - number % per_epoch)

    def _receive(self, delivery: BatchResult, epoch: int) -> Any:
        step = self._trainer.state.global_step + 1
        self._accounts.record("train", self._trainer.train_dataset, delivery.outcomes, epoch=epoch, step=step)
        return self._loading.transfer.send(delivery.batch)

    def _log(self, log: Callable[..., None], logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._watch and "loss" in logs:
            logs.update(self._watch.figures(), data_fitted=self._accounts.fitted, data_skipped=self._accounts.skipped)
        log(logs, *args, **kwargs)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._loader and self._watch:
            self._accounts.review("train", self._loader.dataset)
            self._watch.after_step(state.global_step)
            if control.should_save:
                self._loading.make_room()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_save:
            self._loading.make_room()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not (loader := self._loader):
            return
        saved = State(self._accounts.total("train"), self._steps_per_epoch)
        if isinstance(loader, PackedLoader) and loader.window:
            windows = self._loading.ranks.gather(loader.window)[:: self._loading.ranks.peers]
            saved = replace(saved, packs_per_epoch=loader.packs, windows=windows)
        if args.should_save and (checkpoint := Path(args.output_dir, f"checkpoint-{state.global_step}")).is_dir():
            save_state(checkpoint, self._order, saved)


def _skip_first_batches(stock: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
    return dataloader.skip(num_batches) if isinstance(dataloader, TrainLoader) else stock(dataloader, num_batches)
