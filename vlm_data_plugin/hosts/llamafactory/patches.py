"""Lists everything that the plugin patches in LLaMA-Factory.

Every run of LLaMA-Factory imports this module, so the module imports nothing heavy.
"""

from vlm_data_plugin.patching import Patch, PatchTable

SWITCH = "dataset_loader"  # the config key that turns the plugin on

_SFT, _RM, _DPO, _KTO = (f"llamafactory.train.{stage}.workflow" for stage in ("sft", "rm", "dpo", "kto"))
_LOADER = "llamafactory.data.loader"
_PLUGINS = "llamafactory.data.mm_plugin"

_LAZY = "Returns lazy datasets in place of preprocessed datasets."
_ATTACH = "Attaches the plugin's data loaders to the trainer."
_TOKENS = "Uses the number of tokens counted during training, to avoid another pass over the dataset."
_LINES = "Writes one line of predictions for each row, including skipped rows."


class Patches(PatchTable):
    """The patches for LLaMA-Factory, grouped by when they apply."""

    # In every run. Without these patches, LLaMA-Factory rejects `dataset_loader` as an unknown key.
    TRAIN_ARGS = Patch("llamafactory.hparams.parser", "get_train_args", "Takes the plugin's options out of the config.")
    V1_ARGS = Patch("llamafactory.v1.config.arg_parser", "get_args", "Says why USE_V1 is refused.", is_optional=True)

    # In a run that uses the plugin, and only for that run's stage.
    SFT_DATASET = Patch(_SFT, "get_dataset", _LAZY)
    SFT_TRAINER = Patch(f"{_SFT}:CustomSeq2SeqTrainer", "__init__", _ATTACH)
    SFT_TOKEN_RATE = Patch(_SFT, "calculate_tps", _TOKENS, is_optional=True)
    RM_DATASET = Patch(_RM, "get_dataset", _LAZY)
    RM_TRAINER = Patch(f"{_RM}:PairwiseTrainer", "__init__", _ATTACH)
    DPO_DATASET = Patch(_DPO, "get_dataset", _LAZY)
    DPO_TRAINER = Patch("llamafactory.train.dpo.trainer:CustomDPOTrainer", "__init__", _ATTACH)
    DPO_TOKEN_RATE = Patch(_DPO, "calculate_tps", _TOKENS, is_optional=True)
    KTO_DATASET = Patch(_KTO, "get_dataset", _LAZY)
    KTO_TRAINER = Patch("llamafactory.train.kto.trainer:CustomKTOTrainer", "__init__", _ATTACH)

    # On the trainer instance of such a run.
    PREDICTION_STEP = Patch(
        f"{_SFT}:CustomSeq2SeqTrainer",
        "prediction_step",
        "Raises max_length so that generation works after a prompt of cutoff_len tokens.",
    )
    SAVE_PREDICTIONS = Patch(f"{_SFT}:CustomSeq2SeqTrainer", "save_predictions", _LINES, is_optional=True)
    SAVE_SCORES = Patch(f"{_RM}:PairwiseTrainer", "save_predictions", _LINES, is_optional=True)

    # While datasets are opened.
    READ_ENTRY = Patch(
        "llamafactory.data.parser:DatasetAttr", "join", "Checks each entry of dataset_info.json for unsupported keys."
    )
    ALIGN_DATASET = Patch(_LOADER, "align_dataset", "Lets the host load a table without converting its rows.")
    LOAD_DATASET = Patch(
        _LOADER,
        "load_dataset",
        "In `compare`, makes stock read files in the plugin's order, and reveals which rows stock puts in each split.",
    )

    # While a row is encoded or a batch is collated. The first seven are overridden in subclasses of the template's
    # multimodal plugin.
    OPEN_IMAGES = Patch(f"{_PLUGINS}:BasePlugin", "_regularize_images", "Decodes each image once.")
    OPEN_VIDEOS = Patch(f"{_PLUGINS}:BasePlugin", "_regularize_videos", "Decodes each video once.")
    MEDIA_INPUTS = Patch(f"{_PLUGINS}:BasePlugin", "_get_mm_inputs", "Counts the tokens of images by their sizes.")
    EXPAND_MEDIA = Patch(
        f"{_PLUGINS}:BasePlugin", "process_messages", "Gives each video of Qwen3-VL its own frame count and timestamps."
    )
    TILE_ORDER = Patch(
        f"{_PLUGINS}:InternVLPlugin", "get_mm_inputs", "Keeps image and video tiles in the order of their tokens."
    )
    VIDEO_GRID = Patch(
        f"{_PLUGINS}:Qwen2VLPlugin",
        "_get_qwen_video_grid_metadata",
        "Counts the tokens of a shrunk video under that video's own pixel limit.",
        versions=">=0.9.5",
        is_optional=True,
    )
    VIDEO_HEADER = Patch(
        f"{_PLUGINS}:Qwen2VLPlugin",
        "_get_qwen_video_stream_metadata",
        "Counts a video's tokens from its header only if the header is reliable.",
        versions=">=0.9.5",
        is_optional=True,
    )
    VIDEO_LIBRARY = Patch(_PLUGINS, "av", "Gives the host's video loop only the frames that the host samples.")
    CHOOSE_FRAMES = Patch(
        f"{_PLUGINS}:BasePlugin",
        "_get_video_sample_indices",
        "Records which frames the host samples, and keeps the host from using an unreliable video header.",
    )
    ENCODE_FOR_PACK = Patch(
        "llamafactory.data.processor:PackedSupervisedDatasetProcessor",
        "_encode_data_example",
        "Lets the host pack rows that are already encoded.",
    )
    PACK_POSITIONS = Patch(
        "llamafactory.data:MultiModalDataCollatorForSeq2Seq",
        "_compute_rope_position_ids_with_packing",
        "Fixes two bugs: the attention mask of a pack with no images is extended twice, and padding gets no positions.",
        versions=">=0.9.5",
        is_optional=True,
    )

    @classmethod
    def library(cls) -> str:
        return "llamafactory"
