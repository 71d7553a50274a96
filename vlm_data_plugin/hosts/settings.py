"""Accounts for a host's settings, so that none is ignored without a word."""

import logging
from dataclasses import MISSING, dataclass, fields
from typing import Any

from vlm_data_plugin.log import announce


@dataclass(frozen=True)
class Settings:
    """Every field of one of a host's classes of arguments, by what becomes of it. Names are parted by spaces."""

    honoured: str  # by us, or by the host's own code, which we call
    refused: str = ""  # at least for some values
    no_effect_on_data: str = ""

    def __contains__(self, name: str) -> bool:
        return name in f"{self.honoured} {self.refused} {self.no_effect_on_data}".split()

    def unknown_in(self, arguments: Any, declared_by: Any = None) -> list[str]:
        """The fields that a newer host has added, and the user has set."""
        return [
            field.name
            for field in fields(declared_by or arguments)
            if field.name not in self
            and getattr(arguments, field.name, None)
            != (field.default if field.default_factory is MISSING else field.default_factory())
        ]


def warn_of_unknown(names: list[str]) -> None:
    if names:
        announce(
            f"This version of vlm-stream does not know {', '.join(names)}, and may load as if it were not set. "
            "`vlm-stream compare` shows whether that changes your rows.",
            logging.WARNING,
        )
