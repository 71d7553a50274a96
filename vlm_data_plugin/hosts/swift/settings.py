"""Says which ms-swift settings the plugin honors or refuses, and how batches may be balanced under those settings."""

from functools import partial

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.settings import Settings, refuse, why_not_stage
from vlm_data_plugin.hosts.swift.megatron_arguments import is_megatron
from vlm_data_plugin.hosts.swift.versions import GENERATING_STAGES, IS_3, SftArguments, Template, stage_of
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

_STAGES = ("sft", "dpo", "orpo", "simpo", "cpo", "rm", "kto", *GENERATING_STAGES)

_refuse = partial(refuse, how_to_leave="remove its register path")


def refuse_unsupported_settings(args: SftArguments) -> None:
    """Raises StreamError if the arguments ask for something that the plugin does not support."""
    stage, packing_strategy = stage_of(args), getattr(args, "packing_strategy", "binpack")
    if is_megatron(args):
        _refuse_for_megatron(args)
    if stage not in _STAGES:
        _refuse(f"{stage} training", why_not_stage(stage))
    if stage in GENERATING_STAGES:
        _refuse_for_generation(args)
    if args.packing and stage == "kto":
        _refuse("--packing in kto training", "the borrowed answers would make the packs longer than the limit")
    if args.task_type not in ("causal_lm", "seq_cls", "embedding", "reranker"):
        _refuse(f"--task_type {args.task_type}", "only causal_lm, seq_cls, embedding and reranker are supported")
    if args.packing and args.task_type in ("embedding", "reranker"):
        _refuse(f"--packing with --task_type {args.task_type}", "a row has several sequences")
    if args.truncation_strategy == "split":
        _refuse("--truncation_strategy split", "that strategy turns one row into several rows")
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


def _refuse_for_generation(args: SftArguments) -> None:
    if IS_3:
        _refuse(f"{stage_of(args)} training in ms-swift 3", "that version has other trainers than ms-swift 4")
    if args.group_by_length:
        _refuse(f"--group_by_length in {stage_of(args)} training", "the length of a completion is not known in advance")
    if args.deepspeed_autotp_size:
        _refuse(f"--deepspeed_autotp_size in {stage_of(args)} training", "each rank generates for its own prompts")
    if args.async_generate and (args.val_dataset or args.split_dataset_ratio) and args.eval_strategy != "no":
        _refuse("--async_generate and evaluation", "it would score the first batch twice, and never the last batch")


def _refuse_for_megatron(args: SftArguments) -> None:
    if IS_3:
        _refuse("Megatron in ms-swift 3", "that version has another training loop than ms-swift 4")
    if stage_of(args) not in ("sft", "dpo", "rm"):
        _refuse(f"{stage_of(args)} training in Megatron", "only SFT, pre-training, dpo and rm are supported there")
    if args.task_type not in ("causal_lm", "seq_cls"):
        _refuse(f"--task_type {args.task_type} in Megatron", "only causal_lm and seq_cls are supported there")
    if args.use_ray:
        _refuse("--use_ray in Megatron", "its Ray pipeline has its own data loader")
    if getattr(args, "sequence_packing_scheduler", None):
        _refuse("--sequence_packing_scheduler", "it would move rows between ranks after they are loaded. Use --packing")
    if args.group_by_length and not (args.dataset_shuffle or args.train_dataloader_shuffle):
        _refuse("--group_by_length while shuffling is off", "sorting the rows would change their order")
    if not args.train_iters and not args.num_train_epochs:
        raise StreamError("The run has no length. Give --num_train_epochs or --train_iters.")


def allowed_balancing(args: SftArguments, template: Template, is_sharded: bool) -> Balancing:
    """Returns how the loader may move rows to balance the ranks without changing the gradient or causing a hang.

    Most templates do not call the media encoder for a micro-batch without media. That is safe only if no other rank
    waits inside the encoder. So if the model is sharded or the encoder is trained, rows trade positions only with rows
    that have the same kinds of media.
    """
    trains_encoder = not (args.freeze_vit and args.freeze_aligner) or bool(args.trainable_parameters)
    is_lock_step = is_sharded or template.mode == "rlhf"  # the preference trainers gather metrics in each micro-step
    return Balancing(
        _safe_moves(args, template),
        keeps_media=is_sharded or trains_encoder,
        is_lock_step=is_lock_step,
        averages_rows=args.task_type == "seq_cls",  # the DPO trainer already weighs packed pairs equally
    )


def _safe_moves(args: SftArguments, template: Template) -> Moves:
    """Returns the moves that leave the gradient of this run's loss unchanged."""
    if stage_of(args) in ("kto", *GENERATING_STAGES):  # KTO takes its KL term from all ranks of a micro-step
        return Moves.NONE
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
