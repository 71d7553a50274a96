"""Says which of LLaMA-Factory's data settings are honored, refused or without effect, and checks a config for them."""

import difflib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llamafactory.data.parser import DatasetAttr
from llamafactory.extras.misc import is_env_enabled
from llamafactory.hparams import FinetuningArguments, ModelArguments, TrainingArguments
from transformers import PretrainedConfig

from vlm_data_plugin.config import PER_DATASET, YAML_PREFIX
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.flags import is_on
from vlm_data_plugin.hosts.llamafactory.patches import SWITCH
from vlm_data_plugin.hosts.settings import ALREADY_TOKENIZED, Settings, refuse, warn_of_unknown, why_not_stage
from vlm_data_plugin.plan.moves import Balancing, Moves
from vlm_data_plugin.types import Record

# These settings are removed from the config before the host parses it.
DROPPED = ("streaming", "buffer_size", "dataset_shards", "dispatch_batches", "lazy_tokenize")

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
# The keys of an entry of dataset_info.json, including the keys under `columns` and `tags`. The host derives
# `dataset_name` and `load_from` from the entry.
ENTRY = Settings(
    honoured="""
        cloud_file_name file_name hf_hub_url ms_hub_url om_hub_url script_url dataset_name load_from
        folder formatting num_samples ranking split subset
        columns audios chosen history images kto_tag messages prompt query rejected response system tools videos
        tags assistant_tag content_tag function_tag observation_tag role_tag system_tag user_tag
    """,
)

_OTHER_LOSSES = """
    enable_liger_kernel use_liger_kernel use_unsloth use_kt torch_compile mixture_of_depths moe_aux_loss_coef
    label_smoothing_factor use_dft_loss use_eaft_loss use_asft_loss
"""

_refuse = partial(refuse, how_to_leave=f"remove {SWITCH}")


def refuse_unsupported_settings(settings: dict[str, Any]) -> None:
    """Raises StreamError if the plugin cannot run with the environment or with `settings`, which are not parsed yet."""
    stage = settings.get("stage", "sft")
    if stage not in ("sft", "dpo", "rm", "kto"):
        _refuse(f"stage: {stage}", why_not_stage(stage))
    for variable in "USE_MCA", "USE_MEGATRON_BRIDGE":
        if is_env_enabled(variable):
            _refuse(variable, "LLaMA-Factory's Megatron trainers have their own data loaders")
    if is_on(settings.get("use_hyper_parallel")):
        _refuse("use_hyper_parallel", "HyperParallel has its own trainer")
    if settings.get("tokenized_path"):
        _refuse("tokenized_path", ALREADY_TOKENIZED)


def allowed_balancing(
    model_args: ModelArguments, finetuning_args: FinetuningArguments, args: TrainingArguments, config: PretrainedConfig
) -> Balancing:
    """Returns how rows may move between ranks without changing the gradient of the host's loss.

    The host averages the loss of each micro-batch separately. So single rows may move only if the loss is a plain
    cross-entropy, in which each row can keep its weight. Rows need not have the same kinds of media, because the
    collator adds dummy media to a micro-batch that has none.
    """
    if finetuning_args.stage == "kto":  # its KL term is a mean over all ranks of a micro-step
        return Balancing(Moves.NONE, keeps_media=False)
    if finetuning_args.stage != "sft":
        # The BCO loss has a running mean that each micro-batch updates for the next, so the order must not change.
        has_running_mean = finetuning_args.stage == "dpo" and finetuning_args.pref_bco_weight
        return Balancing(Moves.NONE if has_running_mean else Moves.MICRO_BATCHES, keeps_media=False)
    given = vars(model_args) | vars(finetuning_args) | vars(args)
    reasons = [f"{name} changes how the loss is computed" for name in _OTHER_LOSSES.split() if given.get(name)]
    if getattr(config.get_text_config(), "output_router_logits", False):
        reasons.append("the model's router loss depends on which rows share a micro-batch")
    if not type(config).__module__.startswith("transformers.models."):
        reasons.append("the model has its own code, whose loss is not known")
    if reasons:
        return Balancing(Moves.MICRO_BATCHES, keeps_media=False, why_not_rows=reasons[0])
    return Balancing(Moves.ROWS, keeps_media=False, weighs_rows=True)


def review_entry(join: Callable[..., None], attributes: DatasetAttr, entry: dict[str, Any]) -> None:
    """Wraps `DatasetAttr.join`, which reads an entry of dataset_info.json and silently ignores unknown keys.

    Warns if the entry uses a host setting that this version of the plugin does not know.

    Raises:
        StreamError: If the entry has one of the plugin's options, which belong in the yaml.
    """
    for key in entry:
        if key.startswith(YAML_PREFIX.rstrip("_")) or key in PER_DATASET:
            raise StreamError(
                f"dataset_info.json has {key} for {attributes.dataset_name}, but the plugin's options are not allowed "
                f"there. Move the option to the yaml. For a single dataset, put it under {YAML_PREFIX}per_dataset."
            )
    join(attributes, entry)
    warn_of_unknown(ENTRY.unknown_in(attributes))


def require_mapped_columns(name: str, attributes: DatasetAttr, records: Sequence[Record]) -> None:
    """Raises StreamError if `columns` in dataset_info.json seems to misspell the name of an optional column.

    A name counts as misspelled if none of `records` has that column, and some record has an unread column with a
    similar name. Absence alone is not an error, because many rows may lack an optional column.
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
                f"{len(records)} rows has. The rows have a column {min(alike)!r}. Correct the name, or remove it from "
                "`columns`."
            )
