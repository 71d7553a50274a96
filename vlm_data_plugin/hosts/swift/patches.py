"""What we patch in ms-swift."""

from vlm_data_plugin.patching import Patch, PatchTable

_HOST = "vlm_data_plugin.hosts.swift.versions"  # which knows where each version keeps these classes


class Patches(PatchTable):
    """ms-swift's table, by when each row applies."""

    # As soon as the register file is loaded. Export and inference pass through them untouched.
    TEMPLATE_ARGUMENTS = Patch(
        f"{_HOST}:TemplateArguments", "__post_init__", "Notes which flags were typed, before defaults replace them."
    )
    DATA_ARGUMENTS = Patch(f"{_HOST}:DataArguments", "__post_init__", "Refuses what cannot be served.")
    SAVE_ARGUMENTS = Patch(f"{_HOST}:SftArguments", "save_args", "Points `swift infer` to our held-out rows.")
    PREPARE_DATASET = Patch(f"{_HOST}:SwiftSft", "_prepare_dataset", "Gives lazy datasets.")
    TRAIN = Patch(f"{_HOST}:SwiftSft", "train", "Attaches our loaders to the trainer.")

    # On the trainer's writer, each dataset's preprocessor and the run's template.
    WRITE_PREDICTIONS = Patch(
        "swift.utils:JsonlWriter", "append", "Keeps one line for each row, also for an unusable one."
    )
    CHECK_MESSAGES = Patch(f"{_HOST}:dataset.RowPreprocessor", "_check_messages", "Gives a wrong role its own reason.")
    REPLACE_TAG = Patch(f"{_HOST}:Template", "replace_tag", "Keeps a row's video settings true for a thinned copy.")
    TOKENIZE = Patch(f"{_HOST}:Template", "_tokenize", "Lets a placeholder that is only text stay text.")

    @classmethod
    def library(cls) -> str:
        return "ms-swift"
