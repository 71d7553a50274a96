"""What both hosts say about settings that are no longer needed, and those that cannot be served."""

from collections.abc import Mapping, Sequence

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.log import announce

NOT_ROW_BY_ROW = {
    "pt": "pre-training joins rows end to end, which needs a pass over all of them",
    "kto": "KTO pairs each row with its neighbour's answer, which goes wrong when rows are loaded one by one",
    "ppo": "PPO builds its own loader around generation",
    "grpo": "GRPO builds its own loader around generation",
}
OTHER_STAGE = "only supervised fine-tuning, preference pairs and reward modelling are supported"
NEEDS_ALL_LENGTHS = "it needs the length of every row before step 1"
MEGATRON = "Megatron has its own data loader"
ALREADY_TOKENIZED = "it reads or writes a fully tokenized dataset, which is the pass that this loader does away with"


def refuse(reasons: Mapping[str, str | bool | None], how_to_leave: str) -> None:
    """Raises for the first setting that has a reason against it."""
    for setting, reason in reasons.items():
        if reason:
            raise StreamError(f"vlm-stream cannot run with {setting}: {reason}. Change that, or {how_to_leave}.")


def refuse_download(name: str) -> None:
    raise StreamError(
        f"{name} is on a hub and streaming is on, but vlm-stream needs random access and would download all of it. "
        "Turn streaming off to allow the download, or run without vlm-stream to keep streaming."
    )


def mention_workarounds(names: Sequence[str]) -> None:
    if names:
        announce(f"No longer needed, and safe to remove: {', '.join(names)}.")
