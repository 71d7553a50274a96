"""What becomes of each setting of a Trainer that bears on loading."""

from typing import Any

from vlm_data_plugin.hosts import settings as refusals
from vlm_data_plugin.hosts.settings import Settings, warn_of_unknown

TRAINING = Settings(
    honoured="""
        auto_find_batch_size data_seed dataloader_drop_last dataloader_num_workers dataloader_pin_memory
        gradient_accumulation_steps ignore_data_skip per_device_eval_batch_size per_device_train_batch_size
        per_gpu_eval_batch_size per_gpu_train_batch_size seed
    """,
    refused="group_by_length include_tokens_per_second parallelism_config train_sampling_strategy",
    no_effect_on_data="""
        average_tokens_across_devices batch_eval_metrics dataloader_in_order dataloader_multiprocessing_context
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

_HOW_TO_LEAVE = "train without vlm-stream"


def review_trainer(trainer: Any, peers: int) -> None:
    """Refuses what no host's run can be served with."""
    config = getattr(trainer.accelerator, "parallelism_config", None)
    sizes = {name: getattr(config, name, None) or 1 for name in ("tp_size", "cp_size", "sp_size")}
    sizes["tp_size"] = max(sizes["tp_size"], getattr(trainer.model, "_tp_size", None) or 1)
    is_served = sizes["tp_size"] * sizes["cp_size"] in (1, peers) and sizes["sp_size"] == 1
    given = ", ".join(f"{name}={size}" for name, size in sizes.items() if size > 1)
    reasons = {
        f"accelerate's parallelism_config ({given})": not is_served
        and "ranks that share one batch would each get another. DeepSpeed's tensor parallelism is supported",
        "include_tokens_per_second": getattr(trainer.args, "include_tokens_per_second", False)
        and "it loads every row before step 1",
    }
    refusals.refuse(reasons, _HOW_TO_LEAVE)
    added = [name for name in TRAINING.unknown_in(trainer.args) if name.startswith("dataloader_")]
    warn_of_unknown(added + ACCELERATOR.unknown_in(trainer.args.accelerator_config))


def review_sampling(trainer: Any, shuffles: bool) -> None:
    """Refuses what the Trainer's own training loader obeys, and ours does not. ms-swift's obeys none of these."""
    args = trainer.args
    strategy, ranks = getattr(args, "train_sampling_strategy", "random"), args.world_size
    reasons = {
        "accelerator_config.split_batches": ranks > 1
        and args.accelerator_config.split_batches
        and f"each rank loads its own batch. For the same steps, turn it off and divide the batch size by {ranks}",
        "accelerator_config.even_batches off": ranks > 1
        and not args.accelerator_config.even_batches
        and "every rank gets the same number of batches. Evaluation counts each row once even so",
        "group_by_length": getattr(args, "group_by_length", False) and refusals.NEEDS_ALL_LENGTHS,
        f"train_sampling_strategy {strategy}": strategy not in ("random", "sequential") and refusals.NEEDS_ALL_LENGTHS,
        "train_sampling_strategy sequential": strategy == "sequential"
        and shuffles
        and "the dataset was opened to be shuffled. Pass shuffle=False to open_dataset",
    }
    refusals.refuse(reasons, _HOW_TO_LEAVE)
