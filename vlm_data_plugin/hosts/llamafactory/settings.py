"""What becomes of each of LLaMA-Factory's data settings."""

import difflib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llamafactory.data.parser import DatasetAttr
from llamafactory.extras.misc import is_env_enabled
from llamafactory.hparams import FinetuningArguments

from vlm_data_plugin.config import PER_DATASET, YAML_PREFIX
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.flags import is_on
from vlm_data_plugin.hosts.llamafactory.patches import SWITCH
from vlm_data_plugin.hosts.settings import ALREADY_TOKENIZED, MEGATRON, Settings, refuse, warn_of_unknown, why_not_stage
from vlm_data_plugin.plan.moves import Balancing, Moves
from vlm_data_plugin.types import Record

DROPPED = ("streaming", "buffer_size", "dataset_shards", "dispatch_batches", "lazy_tokenize")  # before parsing

DATA = Settings(
    honoured="""
        cutoff_len data_shared_file_system dataset dataset_dir default_system enable_thinking eval_dataset
        eval_on_each_dataset ignore_pad_token_for_loss interleave_probs mask_history max_samples media_dir
        mix_strategy neat_packing packing preserve_thinking template tool_format train_on_prompt val_size
    """,
    refused="tokenized_path",
    no_effect_on_data="""
        buffer_size eval_num_beams overwrite_cache preprocessing_batch_size preprocessing_num_workers streaming
    """,
)
# An entry of dataset_info.json with its columns and tags, and the two attributes that the host derives from it.
ENTRY = Settings(
    honoured="""
        cloud_file_name file_name hf_hub_url ms_hub_url om_hub_url script_url dataset_name load_from
        folder formatting num_samples ranking split subset
        columns audios chosen history images messages prompt query rejected response system tools videos
        tags assistant_tag content_tag function_tag observation_tag role_tag system_tag user_tag
    """,
    refused="kto_tag",
)

_refuse = partial(refuse, how_to_leave=f"remove {SWITCH}")


def refuse_what_cannot_be_done(settings: dict[str, Any]) -> None:
    """`settings` are not parsed yet."""
    stage = settings.get("stage", "sft")
    if stage not in ("sft", "dpo", "rm"):
        _refuse(f"stage: {stage}", why_not_stage(stage))
    for variable in "USE_MCA", "USE_MEGATRON_BRIDGE":
        if is_env_enabled(variable):
            _refuse(variable, MEGATRON)
    if is_on(settings.get("use_hyper_parallel")):
        _refuse("use_hyper_parallel", "HyperParallel has its own trainer")
    if settings.get("tokenized_path"):
        _refuse("tokenized_path", ALREADY_TOKENIZED)


def allowed_balancing(finetuning_args: FinetuningArguments) -> Balancing:
    """Each micro-batch is averaged by itself. The collator gives dummy media to a micro-batch that has none."""
    has_running_mean = finetuning_args.stage == "dpo" and finetuning_args.pref_bco_weight  # each moves it for the next
    return Balancing(Moves.NONE if has_running_mean else Moves.MICRO_BATCHES, keeps_media=False)


def review_entry(join: Callable[..., None], attributes: DatasetAttr, entry: dict[str, Any]) -> None:
    """Stands in for the host's `join`, which reads an entry and ignores what it does not know."""
    for key in entry:
        if key.startswith(YAML_PREFIX.rstrip("_")) or key in PER_DATASET:
            raise StreamError(
                f"dataset_info.json has {key} for {attributes.dataset_name}, where it has no effect. "
                f"Put it under {YAML_PREFIX}per_dataset in the yaml."
            )
    join(attributes, entry)
    if attributes.kto_tag:
        _refuse(f"kto_tag for {attributes.dataset_name}", "it marks answers as good or bad, which only KTO learns from")
    warn_of_unknown(ENTRY.unknown_in(attributes))


def require_mapped_columns(name: str, attributes: DatasetAttr, records: Sequence[Record]) -> None:
    """Raises StreamError if a mapped column is in none of `records`, while they have an unread column of a like name.

    A column may be absent from many rows, so its absence alone says nothing.
    """
    present = {column for record in records for column in record}
    unread = present - {value for value in vars(attributes).values() if isinstance(value, str)}
    for key in ("query", "history") * (attributes.formatting == "alpaca") + ("system", "tools"):
        mapped = getattr(attributes, key)
        if not mapped or mapped in present or mapped == getattr(DatasetAttr, key):
            continue
        alike = unread & {key, getattr(DatasetAttr, key)} or difflib.get_close_matches(mapped, unread, cutoff=0.75)
        if alike:
            raise StreamError(
                f"In dataset_info.json, {name} reads `{key}` from the column {mapped!r}, which none of "
                f"{len(records)} rows has. They have {min(alike)!r}. Correct the name, or remove it from `columns`."
            )
