"""What becomes of each of ms-swift's data settings."""

from typing import Any

from vlm_data_plugin.hosts import settings as refusals
from vlm_data_plugin.hosts.settings import Settings
from vlm_data_plugin.hosts.swift.versions import SftArguments, stage_of

# Its data and template arguments, and those about loading among the rest.
DATA = Settings(
    honoured="""
        columns custom_dataset_info data_seed dataset dataset_shuffle disable_auto_column_mapping download_mode
        interleave_prob model_author model_name remove_unused_columns split_dataset_ratio stopping_strategy strict
        val_dataset val_dataset_shuffle
        decision_drop_instructions decision_shuffle_fields decision_state_as_text decision_subsample_options
        add_non_thinking_prefix agent_template disable_ignore_empty_think enable_thinking is_binary_loss_scale
        loss_scale max_length max_pixels norm_bbox padding_free padding_side preserve_thinking response_prefix
        sequence_parallel_size system template template_backend use_chat_template
        load_data_args new_special_tokens packing packing_length train_dataloader_shuffle
    """,
    refused="cached_dataset cached_val_dataset group_by_length packing_strategy truncation_strategy",
    no_effect_on_data="""
        dataset_num_proc lazy_tokenize load_from_cache_file packing_num_proc shuffle_buffer_size streaming
        adapter_length eval_dataset eval_dataset_args lora_ga_batch_size lora_ga_max_length max_new_tokens
    """,
)
# Of a dataset or a subset, as an entry of --custom_dataset_info or `register_dataset` makes it.
REGISTRATION = Settings(
    honoured="""
        dataset_name dataset_path hf_dataset_id hf_revision load_function loader ms_dataset_id ms_revision
        preprocess_func split subsets is_weak_subset name subset
    """,
    no_effect_on_data="help huge_dataset tags",
)

_STAGES = ("sft", "dpo", "orpo", "simpo", "cpo", "rm")


def refuse_what_cannot_be_done(args: Any, pipeline: Any = None) -> None:
    stage, packing = stage_of(args, pipeline), getattr(args, "packing_strategy", "binpack")
    grouped = (
        getattr(args, "group_by_length", False) or getattr(args, "train_sampling_strategy", "") == "group_by_length"
    )
    reasons = {
        "Megatron": not isinstance(args, SftArguments) and refusals.MEGATRON,
        f"{stage} training": stage not in _STAGES and refusals.NOT_ROW_BY_ROW.get(stage, refusals.OTHER_STAGE),
        f"--task_type {args.task_type}": args.task_type != "causal_lm"
        and stage != "rm"
        and "only causal_lm is supported",
        "--truncation_strategy split": args.truncation_strategy == "split" and "it turns one row into several",
        "--group_by_length": grouped and refusals.NEEDS_ALL_LENGTHS,
        f"--packing in {stage} training": args.packing and stage != "sft" and "preference pairs are not packed",
        f"--packing_strategy {packing}": args.packing
        and packing != "binpack"
        and "packs are filled from a window of rows, and do not keep their order",
        "--cached_dataset": bool(args.cached_dataset or args.cached_val_dataset) and refusals.ALREADY_TOKENIZED,
    }
    refusals.refuse(reasons, "remove its register path")
