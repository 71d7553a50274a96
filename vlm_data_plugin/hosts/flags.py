"""Takes settings out of a host's arguments before the host parses them."""

from collections.abc import Callable
from typing import Any

# They need GPUs, a launcher or a service, and have no bearing on the data.
HARDWARE_SETTINGS = {
    "bf16", "bf16_full_eval", "ddp_backend", "deepspeed", "device_map", "fp16", "fp16_full_eval", "fp8", "fsdp",
    "fsdp_config", "pure_bf16", "push_to_hub", "resume_from_checkpoint", "tf32", "use_ray", "use_swanlab",
}  # fmt: skip


def take(arguments: Any, wanted: Callable[[str], bool]) -> tuple[dict[str, Any], Any]:
    """The wanted settings, and the other arguments in their own form: a yaml's keys or command-line flags."""
    if isinstance(arguments, dict):
        taken = {key: value for key, value in arguments.items() if wanted(key)}
        return taken, {key: value for key, value in arguments.items() if key not in taken}
    taken, rest, awaiting = {}, [], None
    for word in arguments:
        flag, equals, value = word.partition("=")
        key = flag.removeprefix("--").replace("-", "_")
        if word.startswith("--") and wanted(key):
            taken[key], awaiting = (value, None) if equals else (True, key)
        elif awaiting and not word.startswith("--"):
            taken[awaiting], awaiting = word, None
        else:
            rest.append(word)
            awaiting = None
    return taken, rest


def is_on(value: Any) -> bool:
    return str(value).lower() in ("true", "yes", "t", "y", "1")
