"""Lists what the plugin patches in transformers, PyTorch and `datasets`, under either host and under `attach`."""

from vlm_data_plugin.patching import Patch, PatchTable

_TRAINER = "transformers:Trainer"  # patched only on the attached instance, never on the class
_PROCESSOR = "transformers:Qwen2VLVideoProcessor"  # represents every processor that normalising.py supports


class TransformersPatches(PatchTable):
    """The patch table. Trainer patches apply only to an attached trainer, and the other patches are temporary."""

    TRAIN = Patch(_TRAINER, "train", "Notes which checkpoint is resumed, and stops the workers after the run.")
    TRAIN_LOADER = Patch(_TRAINER, "get_train_dataloader", "Returns the plugin's training loader.")
    SKIP_BATCHES = Patch(
        "transformers.trainer", "skip_first_batches", "Resumes without loading the batches that are skipped."
    )
    COUNT_STEPS = Patch(_TRAINER, "set_initial_training_values", "Lets extra steps follow the last packed epoch.")
    LOAD_OPTIMIZER = Patch(
        _TRAINER,
        "_load_optimizer_and_scheduler",
        "Under FSDP, starts the workers' fork server before the optimizer's state is loaded.",
    )
    SAVE_CHECKPOINT = Patch(_TRAINER, "_save_checkpoint", "Writes the data state before the rest of the checkpoint.")
    TRAINING_STEP = Patch(_TRAINER, "training_step", "Notes which rows the model is about to train on.")
    COMPUTE_LOSS = Patch(_TRAINER, "compute_loss", "Wraps the loss of each micro-batch. See trainer/row_loss.py.")
    CROSS_ENTROPY = Patch(
        "torch.nn.functional",
        "cross_entropy",
        "While the model runs, finds the loss of each row and applies its weight.",
    )
    LOG = Patch(_TRAINER, "log", "Adds the data_* and loss_* metrics to each log entry that has a loss.")
    PRINT_ABOVE_BAR = Patch("transformers:ProgressCallback", "on_log", "Keeps the loss_* metrics off the console.")
    PRINT = Patch("transformers:PrinterCallback", "on_log", "Keeps the loss_* metrics off the console.")
    PREDICTION_STEP = Patch(_TRAINER, "prediction_step", "Finds the evaluation loss of each dataset.")
    EVAL_LOADER = Patch(_TRAINER, "get_eval_dataloader", "Returns the plugin's loader to evaluate on a lazy dataset.")
    TEST_LOADER = Patch(_TRAINER, "get_test_dataloader", "Returns the plugin's loader to predict on a lazy dataset.")
    EVALUATION_LOOP = Patch(_TRAINER, "evaluation_loop", "Counts every usable row once, on any number of ranks.")

    # These patches are active only while a worker builds a batch. See normalising.py.
    IMAGE_TO_TENSOR = Patch(
        _PROCESSOR, "process_image", "Converts an image to a tensor without copying its pixels.", is_optional=True
    )
    VIDEOS_TO_TENSORS = Patch(
        _PROCESSOR,
        "_prepare_input_videos",
        "Converts a video to a tensor without copying its pixels.",
        is_optional=True,
    )
    PREPROCESS = Patch(
        _PROCESSOR,
        "_preprocess",
        "Runs the processor on empty tensors, and then writes all pixel values in one pass.",
        is_optional=True,
    )
    RESIZE = Patch(
        _PROCESSOR, "resize", "Resizes the real pixels while _preprocess runs on empty tensors.", is_optional=True
    )
    NORMALISE = Patch(
        _PROCESSOR,
        "rescale_and_normalize",
        "Builds a lookup table of all 256 byte values while _preprocess runs on empty tensors.",
        is_optional=True,
    )

    IMAGE_TO_BYTES = Patch(
        "datasets.features.image",
        "image_to_bytes",
        "In `compare`, keeps stock from compressing a JPEG again.",
        is_optional=True,
    )

    @classmethod
    def library(cls) -> str:
        return "transformers"
