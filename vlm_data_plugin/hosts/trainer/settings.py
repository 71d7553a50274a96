"""Checks the Trainer's settings that affect data loading, and turns them into a `Schedule`."""

from functools import partial

from transformers import Trainer, TrainingArguments

from vlm_data_plugin.hosts.settings import Settings, refuse, warn_of_unknown
from vlm_data_plugin.hosts.spec import DataSpec, Schedule
from vlm_data_plugin.plan.moves import Balancing, Moves
from vlm_data_plugin.rows.dataset import LazyDataset

TRAINING = Settings(
    honoured="""
        auto_find_batch_size average_tokens_across_devices data_seed dataloader_drop_last dataloader_num_workers
        dataloader_pin_memory gradient_accumulation_steps group_by_length ignore_data_skip per_device_eval_batch_size
        per_device_train_batch_size per_gpu_eval_batch_size per_gpu_train_batch_size seed
    """,
    refused="include_tokens_per_second parallelism_config train_sampling_strategy",
    no_effect_on_data="""
        batch_eval_metrics dataloader_in_order dataloader_multiprocessing_context
        dataloader_persistent_workers dataloader_prefetch_factor eval_accumulation_steps eval_do_concat_batches
        generation_max_length include_num_input_tokens_seen length_column_name remove_unused_columns sortish_sampler
        ray_num_workers resources_per_worker
    """,
)
ACCELERATOR = Settings(
    honoured="",
    refused="even_batches split_batches",
    no_effect_on_data="""
        dispatch_batches gradient_accumulation_kwargs non_blocking use_configured_state use_seedable_sampler
    """,
)

_refuse = partial(refuse, how_to_leave="train without vlm-stream")


def review_trainer(trainer: Trainer, peers: int) -> None:
    """Checks the Trainer settings that matter under every host, and warns about unknown loader settings.

    Raises:
        StreamError: If `include_tokens_per_second` is on, or accelerate's parallelism is unsupported or does not match
            `peers`, the number of ranks that split one batch.
    """
    config = getattr(trainer.accelerator, "parallelism_config", None)
    sizes = {name: getattr(config, name, None) or 1 for name in ("tp_size", "cp_size", "sp_size")}
    sizes["tp_size"] = max(sizes["tp_size"], getattr(trainer.model, "_tp_size", None) or 1)
    if sizes["tp_size"] * sizes["cp_size"] not in (1, peers) or sizes["sp_size"] > 1:
        given = ", ".join(f"{name}={size}" for name, size in sizes.items() if size > 1)
        _refuse(
            f"accelerate's parallelism_config ({given})",
            "ranks that must share one batch would get different batches. DeepSpeed's tensor parallelism is supported",
        )
    if getattr(trainer.args, "include_tokens_per_second", False):
        _refuse("include_tokens_per_second", "it loads every row before step 1")
    added = [name for name in TRAINING.unknown_in(trainer.args) if name.startswith("dataloader_")]
    warn_of_unknown(added + ACCELERATOR.unknown_in(trainer.args.accelerator_config))


def review_sampling(trainer: Trainer, shuffles: bool) -> None:
    """Raises StreamError for a sampling setting that the Trainer's own loader obeys and the plugin's loader cannot.

    `shuffles` says whether the training dataset is shuffled. ms-swift's own loader ignores all of these settings, so
    the ms-swift adapter skips this check.
    """
    args, ranks = trainer.args, trainer.args.world_size
    if ranks > 1 and args.accelerator_config.split_batches:
        _refuse(
            "accelerator_config.split_batches",
            "each rank loads its own batch. To keep the same number of rows per step, turn split_batches off and "
            f"divide the batch size by {ranks}",
        )
    if ranks > 1 and not args.accelerator_config.even_batches:
        _refuse(
            "accelerator_config.even_batches off",
            "every rank always gets the same number of batches. Evaluation still counts each row exactly once",
        )
    strategy = getattr(args, "train_sampling_strategy", "random")
    if strategy not in ("random", "sequential", "group_by_length"):
        _refuse(
            f"train_sampling_strategy {strategy}",
            "it needs the length of every row before step 1. The option `balance: rows` balances the ranks without "
            "measuring every row first",
        )
    if strategy == "sequential" and shuffles:
        _refuse(
            "train_sampling_strategy sequential",
            "the dataset was opened to be shuffled. Pass shuffle=False to open_dataset",
        )


def schedule_of(args: TrainingArguments, dataset: LazyDataset | DataSpec | None, allowed: Balancing) -> Schedule:
    """Returns the schedule by which a Trainer with these arguments takes its rows.

    Args:
        args: The trainer's arguments.
        dataset: The training dataset, or its description.
        allowed: The balancing that the host's loss and collator allow if `average_tokens_across_devices` is on. If that
            setting is off, moving a row to another rank does not count as safe.

    Raises:
        StreamError: If `group_by_length` is combined with packing, or with a dataset that is not shuffled.
    """
    strategy = getattr(args, "train_sampling_strategy", None)
    groups_by_length = bool(getattr(args, "group_by_length", False)) or strategy == "group_by_length"
    if groups_by_length and dataset and dataset.encoder.pack_length:
        _refuse("group_by_length and packing together", "all packs have the same length")
    if groups_by_length and dataset and not (dataset if isinstance(dataset, DataSpec) else dataset.sampler).shuffle:
        _refuse("group_by_length while shuffling is off", "sorting the rows would change their order")
    if not getattr(args, "average_tokens_across_devices", False) and allowed.safe_moves > Moves.WITHIN_RANK:
        why = "average_tokens_across_devices is off, so a row's weight can depend on its rank"
        allowed = allowed._replace(safe_moves=Moves.WITHIN_RANK, why_not_rows=why * (allowed.safe_moves is Moves.ROWS))
    return Schedule(
        batch_size=args.per_device_train_batch_size,
        eval_batch_size=args.per_device_eval_batch_size,
        accumulation=args.gradient_accumulation_steps,
        drop_last=args.dataloader_drop_last,
        balancing=allowed._replace(groups_by_length=groups_by_length),
        epochs=args.num_train_epochs,
        max_steps=args.max_steps,
        max_epochs=getattr(args, "max_epochs", None),
    )
