"""Lists everything that the plugin patches in Megatron-SWIFT."""

from vlm_data_plugin.patching import Patch, PatchTable

_ARGUMENTS = "swift.megatron.arguments:MegatronSftArguments"
_TRAINER = "swift.megatron.trainers.base:BaseMegatronTrainer"


class MegatronPatches(PatchTable):
    """The patch table for `megatron sft`, `megatron pt` and `megatron rlhf`."""

    # Applied to classes, once the arguments have shown that the run uses Megatron.
    SAVE_ARGUMENTS = Patch(_ARGUMENTS, "save_args", "Points args.json to the held-out rows, and hides URL secrets.")
    RUN = Patch("swift.megatron.pipelines.train.sft:MegatronSft", "run", "Applies the next two patches for one run.")
    COUNT_STEPS = Patch(_ARGUMENTS, "init_iters", "Leaves the counting of steps to the loader, which knows the packs.")
    BUILD_OPTIMIZER = Patch(
        _TRAINER, "get_optimizer_and_scheduler", "Counts the steps and forks, before the optimizer exists."
    )

    # Applied to the trainer of one run, and to its scheduler.
    TRAIN = Patch(_TRAINER, "train", "Starts the ledger, and stops the workers after the run.")
    MAKE_LOADERS = Patch(_TRAINER, "_prepare_data_iterator", "Keeps the host from making its own loaders.")
    TRAIN_STEP = Patch(_TRAINER, "train_step", "Loads the whole step before the pipeline schedule starts.")
    FORWARD_STEP = Patch(_TRAINER, "forward_step", "Finds the loss of each row, and applies the row's weight.")
    AVERAGE_METRICS = Patch(_TRAINER, "_all_reduce_metric", "In evaluation, weighs each micro-batch by its rows.")
    EVALUATE = Patch(_TRAINER, "evaluate", "Scores every validation row once.")
    NEXT_EVALUATION_STEP = Patch(_TRAINER, "_replace_data_iterator", "Loads a whole step of validation rows.")
    FINISH_LOG = Patch(_TRAINER, "_log_callback", "Adds the data_* and loss_* metrics to each log entry.")
    SAVE_CHECKPOINT = Patch(_TRAINER, "save_checkpoint", "Writes the data state before the rest of the checkpoint.")
    ADVANCE_SCHEDULE = Patch(
        "megatron.core.optimizer_param_scheduler:OptimizerParamScheduler",
        "step",
        "Keeps the last learning rate for the extra steps of a packed run.",
    )

    @classmethod
    def library(cls) -> str:
        return "ms-swift"

    @classmethod
    def title(cls) -> str:
        return "Megatron-SWIFT"

    @classmethod
    def needs(cls) -> tuple[str, ...]:
        return "megatron", "mcore_bridge", "transformer_engine"
