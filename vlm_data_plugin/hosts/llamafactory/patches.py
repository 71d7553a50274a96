"""What we patch in LLaMA-Factory. The argument parser loads this in every run, so it imports nothing heavy."""

from vlm_data_plugin.patching import Patch, PatchTable

SWITCH = "dataset_loader"  # the key that asks for the plugin

_SFT, _RM, _DPO = (f"llamafactory.train.{stage}.workflow" for stage in ("sft", "rm", "dpo"))
_LOADER = "llamafactory.data.loader"
_PLUGINS = "llamafactory.data.mm_plugin"

_LAZY = "Gives lazy datasets."
_ATTACH = "Attaches our loaders to the trainer."
_TOKENS = "Takes the count of tokens from the run, and not from another pass."
_LINES = "Keeps one line for each row, also for an unusable one."


class Patches(PatchTable):
    """LLaMA-Factory's table, by when each row applies."""

    # In every run. Without it, LLaMA-Factory itself rejects `dataset_loader` as an unknown key.
    TRAIN_ARGS = Patch("llamafactory.hparams.parser", "get_train_args", "Takes our keys out of the config.")
    V1_ARGS = Patch("llamafactory.v1.config.arg_parser", "get_args", "Says why USE_V1 is refused.", is_optional=True)

    # For the stage of a run that asks for the plugin.
    SFT_DATASET = Patch(_SFT, "get_dataset", _LAZY)
    SFT_TRAINER = Patch(f"{_SFT}:CustomSeq2SeqTrainer", "__init__", _ATTACH)
    SFT_TOKEN_RATE = Patch(_SFT, "calculate_tps", _TOKENS, is_optional=True)
    RM_DATASET = Patch(_RM, "get_dataset", _LAZY)
    RM_TRAINER = Patch(f"{_RM}:PairwiseTrainer", "__init__", _ATTACH)
    DPO_DATASET = Patch(_DPO, "get_dataset", _LAZY)
    DPO_TRAINER = Patch("llamafactory.train.dpo.trainer:CustomDPOTrainer", "__init__", _ATTACH)
    DPO_TOKEN_RATE = Patch(_DPO, "calculate_tps", _TOKENS, is_optional=True)

    # On its trainer.
    PREDICTION_STEP = Patch(
        f"{_SFT}:CustomSeq2SeqTrainer", "prediction_step", "Leaves room to generate after a prompt of cutoff_len."
    )
    SAVE_PREDICTIONS = Patch(f"{_SFT}:CustomSeq2SeqTrainer", "save_predictions", _LINES, is_optional=True)
    SAVE_SCORES = Patch(f"{_RM}:PairwiseTrainer", "save_predictions", _LINES, is_optional=True)

    # While datasets are opened.
    READ_ENTRY = Patch("llamafactory.data.parser:DatasetAttr", "join", "Reviews each entry of dataset_info.json.")
    ALIGN_DATASET = Patch(_LOADER, "align_dataset", "Has the host load a table and convert none of it.")
    LOAD_DATASET = Patch(
        _LOADER, "load_dataset", "In `compare`, has stock read files in our order, and show its split."
    )

    # While a row or a batch is made. The first six are overridden in a subclass of the template's plugin.
    OPEN_IMAGES = Patch(f"{_PLUGINS}:BasePlugin", "_regularize_images", "Decodes each image once.")
    OPEN_VIDEOS = Patch(f"{_PLUGINS}:BasePlugin", "_regularize_videos", "Decodes each video once.")
    MEDIA_INPUTS = Patch(f"{_PLUGINS}:BasePlugin", "_get_mm_inputs", "Counts the tokens of images by their sizes.")
    EXPAND_MEDIA = Patch(
        f"{_PLUGINS}:BasePlugin", "process_messages", "Gives each video of Qwen3-VL its own frames and times."
    )
    TILE_ORDER = Patch(f"{_PLUGINS}:InternVLPlugin", "get_mm_inputs", "Keeps tiles in the order of their tokens.")
    VIDEO_GRID = Patch(
        f"{_PLUGINS}:Qwen2VLPlugin",
        "_get_qwen_video_grid_metadata",
        "Counts a fitted video by its own limit on pixels.",
        versions=">=0.9.5",
        is_optional=True,
    )
    VIDEO_HEADER = Patch(
        f"{_PLUGINS}:Qwen2VLPlugin",
        "_get_qwen_video_stream_metadata",
        "Counts from a header only if it is true.",
        versions=">=0.9.5",
        is_optional=True,
    )
    VIDEO_LIBRARY = Patch(_PLUGINS, "av", "Gives the plugin's loop only the frames that it chose.")
    CHOOSE_FRAMES = Patch(
        f"{_PLUGINS}:BasePlugin", "_get_video_sample_indices", "Learns that choice, and distrusts a wrong header."
    )
    ENCODE_FOR_PACK = Patch(
        "llamafactory.data.processor:PackedSupervisedDatasetProcessor",
        "_encode_data_example",
        "Has the host pack rows that are already encoded.",
    )
    PACK_POSITIONS = Patch(
        "llamafactory.data:MultiModalDataCollatorForSeq2Seq",
        "_compute_rope_position_ids_with_packing",
        "The mask of a pack with no images is lengthened twice, and padding gets no positions.",
        versions=">=0.9.5",
        is_optional=True,
    )

    @classmethod
    def library(cls) -> str:
        return "llamafactory"
