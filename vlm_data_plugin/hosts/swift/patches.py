"""Lists everything that the plugin patches in ms-swift."""

from vlm_data_plugin.patching import Patch, PatchTable

_HOST = "vlm_data_plugin.hosts.swift.versions"  # exports these classes for every supported version of ms-swift
_ROLLOUT = "swift.rlhf_trainers.rollout_mixin:RolloutTrainerMixin"
_QWEN = "qwen_vl_utils.vision_process"

_LIMIT = "Applies the pixel limit that fitting chose for a video."
_ONCE = "Decodes a video once for both sides of a pair, and for all epochs."


class Patches(PatchTable):
    """The patch table for ms-swift, grouped by when each patch applies."""

    # Applied as soon as the register file is loaded. These patches leave the data of export and inference unchanged.
    TEMPLATE_ARGUMENTS = Patch(
        f"{_HOST}:TemplateArguments",
        "__post_init__",
        "Records the flags that the user gave, before ms-swift fills in defaults.",
    )
    DATA_ARGUMENTS = Patch(
        f"{_HOST}:DataArguments", "__post_init__", "Refuses settings that the plugin does not support."
    )
    SAVE_ARGUMENTS = Patch(
        f"{_HOST}:SftArguments", "save_args", "Points args.json to the file of held-out rows, and hides URL secrets."
    )
    PREPARE_DATASET = Patch(f"{_HOST}:SwiftSft", "_prepare_dataset", "Returns lazy datasets.")
    TRAIN = Patch(f"{_HOST}:SwiftSft", "train", "Attaches the plugin's data loaders to the trainer.")

    # Applied to the trainer, the trainer's prediction writer, each dataset's preprocessor and the run's template.
    COUNT_LABELS = Patch(
        "transformers:Trainer",
        "_get_num_items_in_batch",
        "Counts a row's labels over all sequence-parallel shards in evaluation.",
    )
    PREPARE_INPUTS = Patch("transformers:Trainer", "_prepare_inputs", "Makes all ranks call the same media encoders.")
    WANTS_DUMMY = Patch(
        "swift.utils", "is_deepspeed_enabled", "Turns on a model's dummy image under FSDP too.", is_optional=True
    )
    WRITE_PREDICTIONS = Patch(
        "swift.utils:JsonlWriter", "append", "Writes one prediction line for each row, including skipped rows."
    )
    CHECK_MESSAGES = Patch(
        f"{_HOST}:dataset.RowPreprocessor",
        "_check_messages",
        "Reports an unknown role under its own reason in the ledger.",
    )
    CHECK_REJECTED = Patch(
        f"{_HOST}:dataset.RowPreprocessor",
        "_check_rejected_response",
        "Allows two answers that differ only in their boxes or their media.",
        is_optional=True,
    )
    ENCODE_EMBEDDING = Patch(f"{_HOST}:Template", "_embedding_encode", "Encodes a query or a document by itself.")
    ENCODE_RERANKER = Patch(f"{_HOST}:Template", "_reranker_encode", "Encodes a query with one document.")
    ENCODE_SEQUENCE = Patch(
        f"{_HOST}:Template", "_encode_truncated", "Builds a row from queries and documents that are already encoded."
    )
    EMBEDDING_LOSS = Patch(
        "swift.loss.embedding:InfonceLoss", "__call__", "Leaves out filler rows in evaluation.", is_optional=True
    )
    SPLIT_ROW = Patch(
        f"{_HOST}:Template", "_fetch_inputs_startswith", "Lets documents with and without media share a batch."
    )
    COLLATE_MEDIA = Patch(
        f"{_HOST}:Template",
        "_data_collator_mm_data",
        "Does not copy the pixels of a batch with one row.",
        is_optional=True,
    )
    PAD_SEQUENCES = Patch(
        f"{_HOST}:Template",
        "_handle_megatron_cp",
        "Pads copies of the rows for context parallelism, so that a row can be collated twice.",
    )
    TOKENIZE = Patch(
        f"{_HOST}:Template", "_tokenize", "Tokenizes a placeholder that stands for no media as plain text."
    )

    # Applied in GRPO and GKD: to the trainer, and to the templates of the trainer and of its rollout engine.
    TO_SAMPLES = Patch(_ROLLOUT, "to_samples", "Takes the records out of the prepared prompts.", versions=">=4")
    RESAMPLE_FAILED = Patch(
        _ROLLOUT, "resample_encode_failed_inputs", "Leaves the replacing of bad prompts to the loader.", versions=">=4"
    )
    GENERATE_AHEAD = Patch(_ROLLOUT, "_prefetch", "Starts --async_generate at the right prompts.", versions=">=4")
    ENCODE = Patch(f"{_HOST}:Template", "encode", "Reuses the media that a worker has processed.", versions=">=4")
    REWARD_METRICS = Patch(
        "swift.rlhf_trainers.grpo_trainer",
        "compute_reward_metrics",
        "Counts each prompt once in the reward metrics of an evaluation.",
        versions=">=4",
    )
    COUNT_COMPLETIONS = Patch(
        "swift.rlhf_trainers.args_mixin:RolloutTrainerArgumentsMixin",
        "_init_generation_batch_params",
        "In the commands, leaves the size of a generation batch open until the number of ranks is known.",
        versions=">=4",
    )

    # Applied when an encoder is created. These patches affect a video only if the video carries a pixel limit, or
    # while the video's row is being encoded.
    FETCH_VIDEO = Patch("qwen_vl_utils", "fetch_video", f"{_LIMIT} {_ONCE}", is_optional=True)
    FETCH_OMNI_VIDEO = Patch("qwen_omni_utils", "fetch_video", _LIMIT, is_optional=True)

    # Applied while a row with audio or a video file is being encoded.
    LOAD_AUDIO = Patch(
        f"{_HOST}:vision_utils",
        "load_audio",
        "Loads a video's audio from the original file and the row's segment.",
        is_optional=True,
    )
    VIDEO_TO_IMAGES = Patch(f"{_HOST}:Template", "replace_video2image", _ONCE, is_optional=True)
    LOAD_WHOLE_VIDEOS = Patch(
        f"{_HOST}:vision_utils", "load_video_hf", "Decodes a video once for both sides of a pair.", is_optional=True
    )
    DECORD_READER = Patch("decord", "VideoReader", "Records which frames a template requests.", is_optional=True)
    QWEN_READERS = Patch(
        _QWEN, "VIDEO_READER_BACKENDS", "Returns stand-in frames, so that nothing is decoded yet.", is_optional=True
    )
    QWEN_TRANSFORMS = Patch(
        _QWEN, "transforms", "Records how frames are resized, and skips resizing for blank videos.", is_optional=True
    )
    OMNI_TRANSFORMS = Patch(
        "qwen_omni_utils.v2_5.vision_process", "transforms", "Skips resizing for blank videos.", is_optional=True
    )

    @classmethod
    def library(cls) -> str:
        return "ms-swift"
