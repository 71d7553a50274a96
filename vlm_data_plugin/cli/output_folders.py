"""Finds the files that a run has written, and guards the files that a command writes."""

import os
from pathlib import Path

from vlm_data_plugin.errors import StreamError


def find_record(output_dir: Path) -> Path | None:
    """Returns the plugin's folder of the run in `output_dir`, or None if no run has recorded its steps there.

    ms-swift gives each run a subfolder, such as v0-20260101-120000. Of several such runs, the newest is chosen. A
    checkpoint stands for the run that saved it.
    """
    from vlm_data_plugin.loader.run_stats import FOLDER
    from vlm_data_plugin.loader.step_record import has_record

    output_dir = output_dir.expanduser()
    versions = sorted(output_dir.glob(f"v[0-9]*-*/{FOLDER}"), key=lambda folder: folder.parent.name.partition("-")[2])
    beside = [output_dir.parent / FOLDER] * output_dir.name.startswith("checkpoint-")
    return next(filter(has_record, [output_dir / FOLDER, output_dir, *beside, *reversed(versions)]), None)


def require_safe_to_write(path: Path, replaceable_suffixes: tuple[str, ...] = ()) -> None:
    """Raises StreamError if `path` cannot be written, or if writing would destroy a file that is not a report.

    A typo on the command line must neither waste a whole pass over the data nor overwrite a dataset. An existing file
    may be overwritten only if it is empty, is a ledger, or has one of `replaceable_suffixes`.
    """
    if not os.access(path.parent, os.W_OK) or path.is_dir():
        raise StreamError(f"{path} cannot be written. Give the path of a file in an existing, writable folder.")
    if not path.exists() or path.suffix.lower() in replaceable_suffixes:
        return
    with path.open("rb") as file:
        first_line = file.readline(2**20)
    is_ledger = first_line.startswith(b'{"source": ') and b'"action": ' in first_line
    if first_line and not is_ledger:
        raise StreamError(f"{path} already exists and is not an earlier report. Give another name, or remove the file.")
