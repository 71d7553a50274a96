"""Lazy, sharded, mixed data loading for fine-tuning vision-language models.

Every interpreter in the environment imports this module at start-up, so it imports nothing itself.
"""

TYPE_CHECKING = False  # importing `typing` for this would slow every start-up
if TYPE_CHECKING:
    from vlm_data_plugin.config import Config

__all__ = ["Config"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    if name == "Config":
        from vlm_data_plugin.config import Config

        return Config
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
