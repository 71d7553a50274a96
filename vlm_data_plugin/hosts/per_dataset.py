"""Matches the names in the option `per_dataset` to the datasets of a run."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from vlm_data_plugin.config import Config, suggest
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.storage.remote import is_url, redact


def options_by_dataset(
    config: Config, spellings: Mapping[str, Sequence[str]], lists_all: bool = True
) -> dict[str, dict[str, Any]]:
    """Returns the options that `per_dataset` sets for each dataset in `spellings`.

    Args:
        config: The plugin's options.
        spellings: Maps each dataset, as the user listed it, to all of its names, with the most specific name first.
        lists_all: Whether `spellings` has every dataset of the run. A script may open more datasets later, so if this
            is False, `per_dataset` may also name another existing file or folder, or a URL.

    Raises:
        StreamError: If a name in `per_dataset` matches no dataset.
    """
    found: dict[str, dict[str, Any]] = {dataset: {} for dataset in spellings}
    unused = dict.fromkeys(config.per_dataset)
    for dataset, names in spellings.items():
        for name in reversed(names):  # so that the options of the most specific name win
            for key, options in config.per_dataset.items():
                if _canonical(str(key)) == _canonical(name):
                    found[dataset].update(options)
                    unused.pop(key, None)
    for key in map(str, unused):
        if spellings and (lists_all or not _is_another_dataset(key, spellings)):
            hint = suggest(redact(key), map(redact, spellings))
            raise StreamError(f"per_dataset names {redact(key)}, which is not a dataset of this run. {hint}")
    return found


def _is_another_dataset(name: str, datasets: Iterable[str]) -> bool:
    """Returns whether `name` is a URL or an existing path that could be a dataset separate from `datasets`.

    A file inside a dataset's folder is not a separate dataset, and neither is a folder that contains a dataset.
    """
    path = PurePath(_canonical(name))
    others = [PurePath(_canonical(dataset)) for dataset in datasets]
    is_nested = any(path.is_relative_to(other) or other.is_relative_to(path) for other in others)
    return not is_nested and (is_url(name) or os.path.exists(path))


def _canonical(name: str) -> str:
    return name if is_url(name) else os.path.realpath(os.path.expanduser(name))
