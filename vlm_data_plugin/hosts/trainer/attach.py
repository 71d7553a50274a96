"""Replaces a Trainer's data loaders with the plugin's loaders."""

from transformers import Trainer

from vlm_data_plugin.hosts.generation import Generation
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
    """Makes a Trainer load its lazy datasets through the plugin's worker pool.

    Call this function before `trainer.train()` or `trainer.evaluate()`. The trainer is patched in place. It then also
    writes the ledger of fitted and skipped rows, saves the data state in each checkpoint, and checks that state when it
    resumes. The trainer's collator runs in the workers, so the collator must not use the GPU.

    Args:
        trainer: A transformers `Trainer` whose datasets come from `open_dataset`. Other datasets keep the Trainer's own
            loader, except in TRL's `SFTTrainer`, whose Hugging Face datasets are made lazy automatically.
        workers: The largest number of worker processes for each rank. None means `dataloader_num_workers`. If the
            number is 0, the plugin derives it from this rank's share of the CPUs.
        peers: The number of consecutive ranks that split one batch through tensor or sequence parallelism. These ranks
            receive identical batches.

    Returns:
        An object that only the host adapters use. It is not part of the public API.

    Raises:
        StreamError: If the trainer has a setting that the plugin cannot obey (see docs/hosts.md and docs/trl.md), the
            installed transformers is not supported, or a dataset of an `SFTTrainer` cannot be made lazy.
    """
    if is_sft_trainer(trainer):
        show_messages()
        take_over_datasets(trainer)
    return attach_with(trainer, Balancing(), workers, peers)


def attach_with(trainer: Trainer, allowed: Balancing, workers: int | None, peers: int) -> Evaluation:
    """Attaches the plugin as `attach` does, for a host that knows how its rows may be balanced.

    `allowed` says how far rows may move within a step without changing the gradient of the host's loss. The other
    arguments and the errors are those of `attach`, but TRL's datasets are not converted.
    """
    if isinstance(trainer.train_dataset, LazyDataset):
        review_sampling(trainer, trainer.train_dataset.sampler.shuffle)
    return replace_loaders(trainer, allowed, workers, peers)


def replace_loaders(
    trainer: Trainer, allowed: Balancing, workers: int | None, peers: int, generation: Generation | None = None
) -> Evaluation:
    """Attaches the plugin as `attach_with` does, but does not check the Trainer's sampling settings.

    Use this function for a host whose own loader ignores those settings, such as `split_batches`. With `generation`,
    each batch is a list with the features of this rank's copies of the prompts.
    """
    require("transformers", trainer, "gather_function", "_get_output_dir", "_train_batch_size")
    show_messages()
    if not trainer.args.disable_tqdm:
        keep_clear_of_progress_bar()
    review_trainer(trainer, peers)
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        allowed = allowed._replace(is_lock_step=True)
    workers = trainer.args.dataloader_num_workers if workers is None else workers
    context = TrainerContext(trainer, workers, peers, generation)
    if isinstance(trainer.train_dataset, LazyDataset):
        schedule_of(trainer.args, trainer.train_dataset, allowed)  # called only to refuse bad settings early
        trainer.add_callback(Training(context, allowed))
    return Evaluation(context)
