"""What we patch in ms-swift."""

from vlm_data_plugin.patching import Patch, PatchTable

_HOST = "vlm_data_plugin.hosts.swift.versions"  # which knows where each version keeps these classes
_QWEN = "qwen_vl_utils.vision_process"

_LIMIT = "Gives a fitted video its own limit on pixels."
_ONCE = "Decodes a video once for both sides of a pair, and for all epochs."


class Patches(PatchTable):
    """ms-swift's table, by when each row applies."""

    # As soon as the register file is loaded. Export and inference pass through them untouched.
    TEMPLATE_ARGUMENTS = Patch(
        f"{_HOST}:TemplateArguments", "__post_init__", "Notes which flags were typed, before defaults replace them."
    )
    DATA_ARGUMENTS = Patch(f"{_HOST}:DataArguments", "__post_init__", "Refuses what cannot be served.")
    SAVE_ARGUMENTS = Patch(f"{_HOST}:SftArguments", "save_args", "Names our held-out rows, and hides secrets.")
    PREPARE_DATASET = Patch(f"{_HOST}:SwiftSft", "_prepare_dataset", "Gives lazy datasets.")
    TRAIN = Patch(f"{_HOST}:SwiftSft", "train", "Attaches our loaders to the trainer.")

    # On the trainer and its writer, each dataset's preprocessor and the run's template.
    COUNT_LABELS = Patch(
        "transformers:Trainer", "_get_num_items_in_batch", "Counts a row's labels over all its shards in evaluation."
    )
    PREPARE_INPUTS = Patch("transformers:Trainer", "_prepare_inputs", "Has all ranks call the same encoders.")
    WANTS_DUMMY = Patch(
        "swift.utils", "is_deepspeed_enabled", "Turns on a model's dummy image under FSDP too.", is_optional=True
    )
    WRITE_PREDICTIONS = Patch(
        "swift.utils:JsonlWriter", "append", "Keeps one line for each row, also for an unusable one."
    )
    CHECK_MESSAGES = Patch(f"{_HOST}:dataset.RowPreprocessor", "_check_messages", "Gives a wrong role its own reason.")
    CHECK_REJECTED = Patch(
        f"{_HOST}:dataset.RowPreprocessor",
        "_check_rejected_response",
        "Allows two answers that differ only in their boxes or their media.",
        is_optional=True,
    )
    ENCODE_EMBEDDING = Patch(f"{_HOST}:Template", "_embedding_encode", "Encodes a query or a document by itself.")
    ENCODE_RERANKER = Patch(f"{_HOST}:Template", "_reranker_encode", "Encodes a query with one document.")
    ENCODE_SEQUENCE = Patch(f"{_HOST}:Template", "_encode_truncated", "Gives a row the sequences that were fitted.")
    TOKENIZE = Patch(f"{_HOST}:Template", "_tokenize", "Lets a placeholder that is only text stay text.")

    # From when an encoder is made. They change only a video that carries a limit, or whose row is being encoded.
    FETCH_VIDEO = Patch("qwen_vl_utils", "fetch_video", f"{_LIMIT} {_ONCE}", is_optional=True)
    FETCH_OMNI_VIDEO = Patch("qwen_omni_utils", "fetch_video", _LIMIT, is_optional=True)

    # While a row with audio or a video file is encoded.
    LOAD_AUDIO = Patch(
        f"{_HOST}:vision_utils", "load_audio", "Takes a video's audio from its own file and segment.", is_optional=True
    )
    VIDEO_TO_IMAGES = Patch(f"{_HOST}:Template", "replace_video2image", _ONCE, is_optional=True)
    LOAD_WHOLE_VIDEOS = Patch(
        f"{_HOST}:vision_utils", "load_video_hf", "Decodes a video once for both sides of a pair.", is_optional=True
    )
    DECORD_READER = Patch("decord", "VideoReader", "Learns which frames are wanted.", is_optional=True)
    QWEN_READERS = Patch(_QWEN, "VIDEO_READER_BACKENDS", "Gives frames that have no pixels.", is_optional=True)
    QWEN_TRANSFORMS = Patch(
        _QWEN, "transforms", "Learns how those are resized, and spares blanks that.", is_optional=True
    )
    OMNI_TRANSFORMS = Patch(
        "qwen_omni_utils.v2_5.vision_process", "transforms", "Spares blanks their resizing.", is_optional=True
    )

    @classmethod
    def library(cls) -> str:
        return "ms-swift"
