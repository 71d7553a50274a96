"""Puts our loaders in a Trainer's place."""

from transformers import Trainer

from vlm_data_plugin.hosts.trainer.context import TrainerContext
from vlm_data_plugin.hosts.trainer.evaluation import Evaluation
from vlm_data_plugin.hosts.trainer.settings import review_sampling, review_trainer, schedule_of
from vlm_data_plugin.hosts.trainer.training import Training
from vlm_data_plugin.hosts.trainer.trl import is_sft_trainer, take_over_datasets
from vlm_data_plugin.log import keep_clear_of_progress_bar, show_messages
from vlm_data_plugin.patching import require
from vlm_data_plugin.plan.moves import Balancing
from vlm_data_plugin.rows.dataset import LazyDataset


def attach(trainer: Trainer, *, workers: int | None = None, peers: int = 1) -> Evaluation:
    """Makes `trainer` load its lazy datasets through the worker pool. Call it before `train` or `evaluate`.

    `workers` defaults to `dataloader_num_workers`. `peers` is the size of a tensor- or sequence-parallel group.
    What it returns is for the host adapters, and no part of the public API.
    """
    if is_sft_trainer(trainer):
        show_messages()
        take_over_datasets(trainer)
    return attach_with(trainer, Balancing(), workers, peers)


def attach_with(trainer: Trainer, allowed: Balancing, workers: int | None, peers: int) -> Evaluation:
    """`attach`, for a host that knows which moves leave the gradient of its loss unchanged."""
    if isinstance(trainer.train_dataset, LazyDataset):
        review_sampling(trainer, trainer.train_dataset.sampler.shuffle)
    return replace_loaders(trainer, allowed, workers, peers)


def replace_loaders(trainer: Trainer, allowed: Balancing, workers: int | None, peers: int) -> Evaluation:
    """`attach_with`, for a host whose own loader obeys none of the Trainer's settings for dealing out batches."""
    require("transformers", trainer, "gather_function", "_get_output_dir", "_train_batch_size")
    show_messages()
    if not trainer.args.disable_tqdm:
        keep_clear_of_progress_bar()
    review_trainer(trainer, peers)
    context = TrainerContext(trainer, trainer.args.dataloader_num_workers if workers is None else workers, peers)
    if isinstance(trainer.train_dataset, LazyDataset):
        schedule_of(trainer.args, trainer.train_dataset, allowed)  # which refuses what cannot be served
        trainer.add_callback(Training(context, allowed))
    return Evaluation(context)
