"""Controls what ms-swift writes to args.json, and how `--load_data_args` reads that file back.

Every checkpoint has a copy of args.json, and people publish the file with their weights. So the secrets of URLs are
removed from the file.

If the run has a validation split, `val_dataset` names the file of held-out rows, which `swift infer` then scores. Stock
training with these arguments would train on all of `dataset`, including the held-out rows, because stock has no setting
to exclude single rows. So `dataset` names a path that does not exist, which stops such a run. The real list of datasets
is stored under the plugin's own key.
"""

import json
import logging
import os
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from swift.utils import get_logger, is_master

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.swift.datasets import USER_FLAGS
from vlm_data_plugin.hosts.swift.held_out import HELD_OUT_FILE, held_out_path
from vlm_data_plugin.hosts.swift.hook import REGISTER_FILE
from vlm_data_plugin.hosts.swift.versions import SftArguments
from vlm_data_plugin.hosts.trainer.earlier_runs import refuse_stock_split, require_untrained_validation, with_split_of
from vlm_data_plugin.log import HIDDEN, hide_secrets
from vlm_data_plugin.patching import assigned
from vlm_data_plugin.rows.dataset import LazyDataset

_REAL_DATASET = "vlm_stream_dataset"
# ms-swift quotes a missing path in its error, so this path is worded as a message to the user.
_STOPS_STOCK = "/vlm-stream must stay on with --load_data_args, or the held-out rows would train"
_MAY_HOLD_URLS = ("dataset", "val_dataset", "custom_dataset_info", "model_kwargs")
_CONFIG_FILE = "SWIFT_CONFIG_FILE"  # the environment variable for the user's YAML file, copied next to args.json


def save_args(stock: Callable[..., None], args: SftArguments, output_dir: str | None = None) -> None:
    """Writes args.json through `stock`, without secrets or the register file, and with the held-out rows.

    The arguments of the running job stay unchanged. The user's YAML file, if any, is also copied without secrets.
    """
    saved = {name: _without_secrets(getattr(args, name, None)) for name in _MAY_HOLD_URLS}
    for name in "external_plugins", "custom_register_path":  # `swift infer` fails on a machine that lacks such a file
        saved[name] = [path for path in getattr(args, name, None) or [] if Path(path).name != REGISTER_FILE]
    if args.dataset and args.split_dataset_ratio:
        saved[_REAL_DATASET] = saved["dataset"]
        saved |= {"dataset": [_STOPS_STOCK], "val_dataset": [str(held_out_path(args))]}
    config_file = os.environ.pop(_CONFIG_FILE, None)
    with ExitStack() as changes:
        if USER_FLAGS in vars(args):
            changes.callback(setattr, args, USER_FLAGS, vars(args).pop(USER_FLAGS))
        for name, value in saved.items():
            changes.enter_context(assigned(args, name, value))
        stock(args, output_dir)
    if config_file:
        os.environ[_CONFIG_FILE] = config_file
        _copy_without_secrets(Path(config_file), Path(output_dir or args.output_dir))


def restore_data_args(args: SftArguments) -> None:
    """Undoes the changes of `save_args` in a training run that has loaded the data arguments of a checkpoint.

    Raises:
        StreamError: If a saved URL had a secret, and the command line does not give the whole URL again.
    """
    if not args.load_data_args or not args.ckpt_dir:
        return
    if args.dataset == [_STOPS_STOCK]:
        args.dataset = read_saved_args(args.ckpt_dir)[_REAL_DATASET]
    if args.split_dataset_ratio and [Path(name).name for name in args.val_dataset] == [HELD_OUT_FILE]:
        args.val_dataset = []
    # ms-swift has replaced the URLs from the command line with the saved URLs, which lack their secrets.
    typed = {hide_secrets(word): word for word in sys.argv}
    args.dataset = [typed.get(name, name) for name in args.dataset]
    args.val_dataset = [typed.get(name, name) for name in args.val_dataset]
    for name in *args.dataset, *args.val_dataset:
        if HIDDEN in name:
            raise StreamError(
                f"{args.ckpt_dir} does not keep the password or the query of {name}. "
                "Give the whole URL again, in --dataset or --val_dataset."
            )


def read_saved_args(folder: str | Path | None) -> dict[str, Any]:
    """Returns the contents of args.json in `folder`, or an empty dictionary if ms-swift did not train that model."""
    file = Path(folder or "", "args.json")
    return json.loads(file.read_bytes()) if folder and file.is_file() else {}


def with_split_of_earlier_run(
    args: SftArguments, dataset: LazyDataset, checkpoint: str | Path | None, is_resumed: bool
) -> LazyDataset:
    """Returns the training dataset with the validation split of any earlier run that this run continues.

    Args:
        args: ms-swift's arguments.
        dataset: The training dataset, as the arguments give it.
        checkpoint: The checkpoint that the user asks to resume from, if any.
        is_resumed: Whether the loader will resume from that checkpoint, and so restores the split itself. With
            `--load_data_args` or `--resume_only_model`, a run starts at step 0 and must still keep the split.

    Raises:
        StreamError: If a row would be used for both training and validation.
    """
    checkpoint = checkpoint or (args.load_data_args and args.ckpt_dir)
    earlier = read_saved_args(checkpoint or args.ckpt_dir)
    if checkpoint and earlier.get("split_dataset_ratio"):
        refuse_stock_split(Path(checkpoint))
    if not checkpoint and args.ckpt_dir:
        require_untrained_validation(Path(args.ckpt_dir), dataset, _shared_datasets(args, earlier))
    return with_split_of(Path(checkpoint), dataset) if checkpoint and not is_resumed else dataset


def _shared_datasets(args: SftArguments, earlier: dict[str, Any]) -> list[str]:
    """Returns the datasets of this run that the `earlier` arguments also list, ignoring any `#N` sample size."""

    def without_sample(name: str) -> str:
        return os.path.realpath(hide_secrets(name).partition("#")[0])

    listed = set(map(without_sample, earlier.get(_REAL_DATASET) or earlier.get("dataset") or []))
    return [name for name in args.dataset if without_sample(name) in listed]


def refuse_registered_urls(args: SftArguments) -> None:
    """Raises StreamError if a `dataset_path` in `--custom_dataset_info` is a URL.

    ms-swift would treat the URL as a local path, fail to find that path, and print the URL with its secrets.
    """
    given = args.custom_dataset_info
    for info in [given] if isinstance(given, str) else given:
        text = Path(info).read_text("utf-8") if os.path.isfile(info) else info
        url = re.search(r'"dataset_path"\s*:\s*"(\w+://[^"]*)', text)
        if url:
            raise StreamError(
                f"In --custom_dataset_info, dataset_path must be a local path, but is {hide_secrets(url[1])}. "
                "Give that URL in --dataset, and its columns in --columns."
            )


def hide_secrets_in_log() -> None:
    """Hides the secrets of URLs in ms-swift's log, where ms-swift prints all its arguments."""

    def hide(record: logging.LogRecord) -> bool:
        record.msg, record.args = hide_secrets(record.getMessage()), ()
        return True

    get_logger().addFilter(hide)


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {_without_secrets(key): _without_secrets(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    return hide_secrets(value) if isinstance(value, str) else value


def _copy_without_secrets(file: Path, folder: Path) -> None:
    """Copies a text file into `folder` on the main rank, with the secrets of URLs hidden."""
    if is_master() and not folder.samefile(file.parent):
        (folder / file.name).write_text(hide_secrets(file.read_text("utf-8")), "utf-8")
