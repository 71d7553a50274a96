"""Says what the arguments of Megatron-SWIFT mean for the data. This module does not import Megatron.

Megatron-SWIFT's own argument classes import Transformer Engine and start a process group. So the command-line tools use
`OfflineArguments`, which have only the arguments that concern the data.
"""

import ast
from dataclasses import dataclass, field
from pathlib import Path

import swift

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.settings import Settings
from vlm_data_plugin.hosts.swift.versions import BaseArguments

# The arguments that Megatron-SWIFT adds to those in settings.py, as far as they concern the data.
MEGATRON_DATA = Settings(
    honoured="""
        micro_batch_size global_batch_size train_iters num_train_epochs eval_iters save_strategy finetune
        dataloader_num_workers dataloader_pin_memory group_by_length padding_free train_dataloader_shuffle
        calculate_per_token_loss context_parallel_size cp_partition_mode sequence_parallel
        tensor_model_parallel_size pipeline_model_parallel_size virtual_pipeline_model_parallel_size
        pipeline_model_parallel_layout expert_model_parallel_size expert_tensor_parallel_size
    """,
    # All but the first belong to GRPO and GKD, which are refused in Megatron.
    refused="""
        sequence_packing_scheduler
        completion_length_limit_scope dynamic_sample generation_batch_size importance_sampling_level
        max_completion_length max_resample_times move_model_batches rollout_importance_sampling_mode
        rollout_importance_sampling_threshold soft_cache_length soft_max_length vllm_server_pass_dataset
        vllm_tensor_parallel_size
    """,
    no_effect_on_data="""
        data_sharding dataloader_multiprocessing_context dataloader_persistent_workers dataloader_prefetch_factor seed
        mlp_padding_free data_parallel_random_init data_parallel_sharding_strategy microbatch_group_size_per_vp_stage
        batch_p2p_comm engram_tokenizer_map gradient_accumulation_fusion use_persistent_ckpt_worker
    """,
)


@dataclass
class OfflineArguments(BaseArguments):  # type: ignore[misc]
    """The arguments of `megatron sft`, `megatron pt` and `megatron rlhf` that concern the data, with their defaults."""

    rlhf_type: str | None = None
    load_args: bool = False
    mcore_model: str | None = None
    mcore_adapter: str | None = None
    micro_batch_size: int = 1
    global_batch_size: int = 16
    train_iters: int | None = None
    num_train_epochs: int | None = None
    eval_iters: int = -1
    train_dataloader_shuffle: bool = True
    group_by_length: bool = False
    padding_free: bool = True
    attention_backend: str = "flash"
    tensor_model_parallel_size: int = 1
    pipeline_model_parallel_size: int = 1
    context_parallel_size: int = 1
    expert_model_parallel_size: int = 1
    sequence_parallel: bool = False
    sequence_packing_scheduler: str | None = None
    use_megatron_fsdp: bool = False
    freeze_vit: bool = True
    freeze_aligner: bool = True
    trainable_parameters: list[str] = field(default_factory=list)
    calculate_per_token_loss: bool | None = None
    moe_aux_loss_coeff: list[float] | None = None
    moe_z_loss_coeff: float | None = None
    moe_expert_capacity_factor: float | None = None
    moe_router_load_balancing_type: list[str] | None = None
    mtp_num_layers: int | None = None
    dsa_indexer_loss_coeff: float = 0

    def __post_init__(self) -> None:
        if self.rlhf_type == "rm":
            self.task_type, self.num_labels = "seq_cls", 1
        self.sequence_parallel_size = self.context_parallel_size
        self.padding_free = self.padding_free or self.packing
        if self.group_by_length and self.padding_free:
            raise StreamError("Megatron-SWIFT takes --group_by_length only with --padding_free false and no packing.")
        self.padding_free = self.padding_free and self.attention_backend != "unfused"
        super().__post_init__()
        if self.calculate_per_token_loss is None:
            self.calculate_per_token_loss = self.task_type == "causal_lm" and not self.rlhf_type

    def _init_ckpt_dir(self, adapters: list[str] | None = None) -> None:
        """Takes the model from the args.json of a checkpoint in Megatron's own format, as training does."""
        super()._init_ckpt_dir(adapters)
        if self.ckpt_dir and self.model is None:  # type: ignore[has-type]
            self.model = BaseArguments.from_pretrained(self.ckpt_dir).model

    @property
    def padding_to(self) -> int:
        """The multiple that the parallelism pads a batch to. Training may pad further for fp8 or fused attention."""
        return self.context_parallel_size * (self.tensor_model_parallel_size if self.sequence_parallel else 1)


def is_megatron(args: object) -> bool:
    """Returns whether these are the arguments of a Megatron training run, and not of `megatron export`."""
    names = {base.__name__ for base in type(args).__mro__}
    return isinstance(args, OfflineArguments) or bool(names & {"MegatronSftArguments", "MegatronTrainArguments"})


def megatron_flags() -> set[str]:
    """Returns the names of the arguments that Megatron-SWIFT declares. They are read from its source."""
    files = Path(swift.__file__).parent.glob("megatron/arguments/*.py")
    classes = [node for file in files for node in ast.parse(file.read_bytes()).body if isinstance(node, ast.ClassDef)]
    return {ast.unparse(line.target) for node in classes for line in node.body if isinstance(line, ast.AnnAssign)}
