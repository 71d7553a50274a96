"""Says how Megatron-SWIFT takes its rows, and how those rows may move. This module does not import Megatron."""

import math
from typing import Any

from vlm_data_plugin.hosts.spec import Schedule
from vlm_data_plugin.plan.moves import Balancing, Moves


def peers_of(args: Any) -> int:
    """Returns the number of ranks that share a batch. Expert parallelism divides the data-parallel ranks instead."""
    return int(args.tensor_model_parallel_size * args.pipeline_model_parallel_size * args.context_parallel_size)


def schedule_of(args: Any, asks_for_streaming: bool) -> Schedule:
    """Returns how Megatron takes its rows.

    As in stock, `--num_train_epochs` overrides `--train_iters`, except that with `--streaming` the shorter one applies.
    """
    counts_steps = args.train_iters and (asks_for_streaming or not args.num_train_epochs)
    return Schedule(
        batch_size=args.micro_batch_size,
        eval_batch_size=args.micro_batch_size,
        accumulation=0,
        drop_last=False,
        balancing=_balancing_of(args),
        epochs=args.num_train_epochs or math.inf,
        max_steps=args.train_iters if counts_steps else 0,
        max_epochs=args.num_train_epochs if counts_steps else None,
        global_batch=args.global_batch_size,
    )


def _balancing_of(args: Any) -> Balancing:
    """Returns how rows may move without changing the gradient. settings.py gives the reason for `keeps_media`."""
    is_moe, coefficients = args.model_info.is_moe_model, args.moe_aux_loss_coeff
    has_router_loss = is_moe and any(coefficients if isinstance(coefficients, list) else [coefficients])
    depends_on_micro_batch = (
        has_router_loss
        or (is_moe and (args.moe_z_loss_coeff or args.moe_expert_capacity_factor))
        or args.mtp_num_layers
        or args.dsa_indexer_loss_coeff
    )
    sums_tokens = args.task_type == "causal_lm" and not args.rlhf_type
    moves = Moves.MICRO_BATCHES
    if has_router_loss and "global_aux_loss" in str(args.moe_router_load_balancing_type):
        moves = Moves.NONE  # that loss uses the routing of the step's earlier micro-batches, on all ranks
    elif sums_tokens and args.calculate_per_token_loss and not depends_on_micro_batch:
        moves = Moves.ROWS
    trains_encoder = not (args.freeze_vit and args.freeze_aligner) or bool(args.trainable_parameters)
    return Balancing(
        moves,
        groups_by_length=args.group_by_length,
        keeps_media=args.use_megatron_fsdp or trains_encoder,
        is_lock_step=args.use_megatron_fsdp or args.expert_model_parallel_size > 1 or not sums_tokens,
        averages_rows=not sums_tokens,
    )
