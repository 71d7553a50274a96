"""Says which ms-swift settings the plugin honors or refuses, and how batches may be balanced under those settings."""

from functools import partial

from vlm_data_plugin.hosts.settings import MEGATRON, Settings, refuse, why_not_stage
from vlm_data_plugin.hosts.swift.versions import SftArguments, Template
from vlm_data_plugin.plan.moves import Balancing, Moves

# ms-swift's data and template arguments, and any other arguments that concern data loading.
DATA = Settings(
    honoured="""
        cached_dataset cached_val_dataset
        columns custom_dataset_info data_seed dataset dataset_shuffle disable_auto_column_mapping download_mode
        interleave_prob model_author model_name remove_unused_columns split_dataset_ratio stopping_strategy strict
        val_dataset val_dataset_shuffle
        decision_drop_instructions decision_shuffle_fields decision_state_as_text decision_subsample_options
        add_non_thinking_prefix agent_template disable_ignore_empty_think enable_thinking is_binary_loss_scale
        loss_scale max_length max_pixels norm_bbox padding_free padding_side preserve_thinking response_prefix
        sequence_parallel_size system template template_backend use_chat_template
        group_by_length load_data_args new_special_tokens packing packing_length train_dataloader_shuffle
    """,
    refused="packing_strategy truncation_strategy",
    no_effect_on_data="""
        dataset_num_proc lazy_tokenize load_from_cache_file packing_num_proc shuffle_buffer_size streaming
        adapter_length eval_dataset eval_dataset_args lora_ga_batch_size lora_ga_max_length max_new_tokens
    """,
)
# The fields of a dataset or subset that is registered with --custom_dataset_info or `register_dataset`.
REGISTRATION = Settings(
    honoured="""
        dataset_name dataset_path hf_dataset_id hf_revision load_function loader ms_dataset_id ms_revision
        preprocess_func split subsets is_weak_subset name subset
    """,
    no_effect_on_data="help huge_dataset tags",
)

_STAGES = ("sft", "dpo", "orpo", "simpo", "cpo", "rm")

_refuse = partial(refuse, how_to_leave="remove its register path")


def refuse_unsupported_settings(args: SftArguments) -> None:
    """Raises StreamError if the arguments ask for something that the plugin does not support.

    `swift pt` counts as SFT, because that command only changes the defaults of the template.
    """
    stage = getattr(args, "rlhf_type", "sft")
    packing_strategy = getattr(args, "packing_strategy", "binpack")
    if not isinstance(args, SftArguments):
        _refuse("Megatron", MEGATRON)
    if stage not in _STAGES:
        _refuse(f"{stage} training", why_not_stage(stage))
    if args.task_type not in ("causal_lm", "seq_cls", "embedding", "reranker"):
        _refuse(f"--task_type {args.task_type}", "only causal_lm, seq_cls, embedding and reranker are supported")
    if args.packing and args.task_type in ("embedding", "reranker"):
        _refuse(f"--packing with --task_type {args.task_type}", "a row has several sequences")
    if args.truncation_strategy == "split":
        _refuse("--truncation_strategy split", "that strategy turns one row into several rows")
    if args.packing and args.task_type == "seq_cls" and stage != "rm":
        _refuse("--packing with --task_type seq_cls", "a pack cannot hold a separate label for each row")
    if args.packing and stage != "sft":
        _refuse(f"--packing in {stage} training", "preference pairs are not packed")
    if args.packing and packing_strategy != "binpack":
        _refuse(
            f"--packing_strategy {packing_strategy}",
            "packs are filled from a window of rows, so the rows do not keep their order",
        )
    if args.cached_dataset and args.interleave_prob:
        _refuse("--cached_dataset and --interleave_prob", "the probabilities would not cover the cached rows")
    if args.cached_val_dataset and args.dataset and args.split_dataset_ratio:
        _refuse(
            "--cached_val_dataset and --split_dataset_ratio", "the validation rows can come from only one of the two"
        )


def allowed_balancing(args: SftArguments, template: Template, is_sharded: bool) -> Balancing:
    """Returns how the loader may move rows to balance the ranks without changing the gradient or causing a hang.

    Most templates do not call the media encoder for a micro-batch without media. That is safe only if no other rank
    waits inside the encoder. So if the model is sharded or the encoder is trained, rows trade positions only with rows
    that have the same kinds of media.
    """
    trains_encoder = not (args.freeze_vit and args.freeze_aligner) or bool(args.trainable_parameters)
    is_lock_step = is_sharded or template.mode == "rlhf"  # the preference trainers gather metrics in each micro-step
    return Balancing(_safe_moves(args, template), keeps_media=is_sharded or trains_encoder, is_lock_step=is_lock_step)


def _safe_moves(args: SftArguments, template: Template) -> Moves:
    """Returns the moves that leave the gradient of this run's loss unchanged."""
    if template.mode == "rlhf":
        has_running_mean = "bco_pair" in str(args.loss_type)  # each micro-batch updates the mean that the next one uses
        return Moves.NONE if has_running_mean else Moves.MICRO_BATCHES
    if args.task_type == "embedding":  # a row's negatives are the other rows of its micro-step, on all ranks
        return Moves.NONE
    if args.task_type != "causal_lm":  # the loss is averaged within each micro-batch
        return Moves.MICRO_BATCHES
    has_own_loss = any("compute_sft_loss" in vars(base) for base in type(template).__mro__ if base is not Template)
    if has_own_loss or args.loss_type or getattr(template, "model_accepts_loss_kwargs", None) is not None:
        return Moves.WITHIN_RANK
    has_router_loss = args.model_info.is_moe_model and args.router_aux_loss_coef
    if has_router_loss or args.label_smoothing_factor or template.is_encoder_decoder:
        return Moves.MICRO_BATCHES
    return Moves.ROWS
