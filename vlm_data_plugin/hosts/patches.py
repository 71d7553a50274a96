"""What we patch in transformers and `datasets`, under either host and under `attach`."""

from vlm_data_plugin.patching import Patch, PatchTable

_TRAINER = "transformers:Trainer"  # only the trainer that is attached
_PROCESSOR = "transformers:Qwen2VLVideoProcessor"  # and the others that normalising.py knows


class TransformersPatches(PatchTable):
    """Those of a Trainer apply only to one that is attached, and the others only while they are needed."""

    TRAIN = Patch(_TRAINER, "train", "Learns which checkpoint is resumed, and ends the workers after the run.")
    TRAIN_LOADER = Patch(_TRAINER, "get_train_dataloader", "Gives our DataLoader.")
    SKIP_BATCHES = Patch("transformers.trainer", "skip_first_batches", "Resumes without loading what is skipped.")
    COUNT_STEPS = Patch(_TRAINER, "set_initial_training_values", "Lets extra steps follow the last packed epoch.")
    LOAD_OPTIMIZER = Patch(_TRAINER, "_load_optimizer_and_scheduler", "Under FSDP, forks the workers' parent first.")
    SAVE_CHECKPOINT = Patch(_TRAINER, "_save_checkpoint", "Writes the data state before the rest.")
    LOG = Patch(_TRAINER, "log", "Adds the data_ figures beside the loss.")
    EVAL_LOADER = Patch(_TRAINER, "get_eval_dataloader", "Gives our loader for a lazy dataset.")
    TEST_LOADER = Patch(_TRAINER, "get_test_dataloader", "The same, for prediction.")
    EVALUATION_LOOP = Patch(_TRAINER, "evaluation_loop", "Has every usable row count once, on any number of ranks.")

    # Around each batch, in a worker.
    IMAGE_TO_TENSOR = Patch(_PROCESSOR, "process_image", "Views the pixels, with no copy.", is_optional=True)
    VIDEOS_TO_TENSORS = Patch(_PROCESSOR, "_prepare_input_videos", "The same, for videos.", is_optional=True)
    PREPROCESS = Patch(_PROCESSOR, "_preprocess", "Runs on shapes, and one pass writes the values.", is_optional=True)
    RESIZE = Patch(_PROCESSOR, "resize", "Meanwhile gets the real pixels.", is_optional=True)
    NORMALISE = Patch(_PROCESSOR, "rescale_and_normalize", "Meanwhile gives a table of all bytes.", is_optional=True)

    IMAGE_TO_BYTES = Patch(
        "datasets.features.image",
        "image_to_bytes",
        "In `compare`, keeps stock from compressing a JPEG again.",
        is_optional=True,
    )

    @classmethod
    def library(cls) -> str:
        return "transformers"
