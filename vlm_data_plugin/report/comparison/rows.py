"""Loads one row with the plugin and with stock, and returns a verdict that describes the first difference.

The comparison covers the two batches and, if they differ, also the records that the two sides read.
"""

import copy
import itertools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vlm_data_plugin.errors import MissingPackage, OverlongRow, Reason, UnusableRow
from vlm_data_plugin.hosts.causes import cause_of, is_bad_in_stock_too
from vlm_data_plugin.hosts.differences import Difference
from vlm_data_plugin.hosts.stock import StockProcess, StockRow
from vlm_data_plugin.hosts.tokenizer import Tokenizer
from vlm_data_plugin.loader.work import checked_batch
from vlm_data_plugin.patching import assigned
from vlm_data_plugin.report.comparison.findings import Result, Verdict, not_compared
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.matching import Mismatch, is_tensor, mismatches
from vlm_data_plugin.rows.row_loader import LoadOptions
from vlm_data_plugin.sampling.mixture import RowId
from vlm_data_plugin.types import Batch, Collate

_NO_LIMIT = 2**40
_TOKENS_SHOWN = 8


class _OurRow(NamedTuple):
    """The plugin's result for one row: either a batch that holds only this row, or an error."""

    batch: Batch = None  # holds the whole row, even if the row is over the length limit
    fault: UnusableRow | None = None
    result: Result = "identical"  # the result to report if stock has the same batch


@dataclass(frozen=True)
class RowComparison:
    """Compares the rows of one dataset with stock's, one at a time. Both sides get the same seed and no length limit.

    A difference counts as deliberate only if the row shows its cause and both sides read the same record.
    """

    dataset: LazyDataset
    is_evaluation: bool
    collate: Collate
    tokenizer: Tokenizer
    stock: StockProcess

    def verdict(self, position: int) -> Verdict:
        """Loads the row at this position of the first epoch on both sides, and returns how the results compare."""
        row = self.dataset.sampler.row_at(0, position)
        component = self.dataset.components[row.component]
        stock = self.stock.row(component.key, row.row, self.is_evaluation, self.dataset.seed_at(0, position))
        ours = self._load(self.dataset, row, position)
        if ours.fault or stock.error:
            verdict = _verdict_on_failure(ours, stock)
        else:
            found = _mismatches(ours, stock)
            if not found:
                return _verdict_on_equal_batches(ours, stock)
            verdict = self._verdict_on_mismatches(row, position, ours, stock, found)

        # If the two sides read different records, the difference is always unexplained.
        change = self._change_in_record(row, stock)
        if not change:
            return verdict
        if verdict.key:
            return Verdict("unexplained", key=verdict.key, detail=f"{verdict.detail} The record's {change}")
        return Verdict("unexplained", key="record", detail=f"The record's {change}")

    def _load(self, dataset: LazyDataset, row: RowId, position: int) -> _OurRow:
        """Loads a row as training would, to see whether it fits. A long row is then loaded again without a limit."""
        encoder = dataset.encoder
        result: Result
        try:
            with encoder.shortcuts():
                try:
                    sample = dataset.load(row, 0, position, LoadOptions())
                    result = "fitted" if sample.tokens_before > encoder.limit else "identical"
                except OverlongRow:
                    result = "too long"
                if result != "identical":
                    with assigned(encoder, "limit", _NO_LIMIT):
                        sample = dataset.load(row, 0, position, LoadOptions())
                return _OurRow(checked_batch(dataset, self.collate, [dict(sample.features)]), result=result)
        except UnusableRow as error:
            return _OurRow(fault=error)
        except MissingPackage as error:
            return _OurRow(fault=UnusableRow("missing package", f"a package is missing, which stops training. {error}"))

    def _verdict_on_mismatches(
        self, row: RowId, position: int, ours: _OurRow, stock: StockRow, found: list[Mismatch]
    ) -> Verdict:
        """Returns the verdict on a row whose two batches differ, with the deliberate cause if there is one."""
        component, config = self.dataset.components[row.component], self.dataset.configs[row.component]
        cause = cause_of(found, component.row(row.row), ours.batch, stock, config, self.tokenizer)
        if not cause and stock.record and self._agrees_given_stocks_record(row, position, stock):
            cause = Difference.RECORD_AS_WRITTEN
        result: Result = "different on purpose" if cause else "unexplained"
        return Verdict(result, cause, key=found[0].key, detail=describe_mismatch(found[0], self.tokenizer))

    def _agrees_given_stocks_record(self, row: RowId, position: int, stock: StockRow) -> bool:
        """Returns whether the plugin produces stock's batch when it is given the record from stock's table."""
        assert stock.record
        dataset = self.dataset
        component = dataset.components[row.component]
        record = _with_our_images(stock.record, component.source.read(row.row))
        components = list(dataset.components)
        components[row.component] = replace(
            component, reader=lambda _, home: component.reader(copy.deepcopy(record), home)
        )
        with_that_record = LazyDataset(components, dataset.encoder, dataset.config, seed=dataset.sampler.seed)
        ours = self._load(with_that_record, row, position)
        if ours.fault:
            return False
        found = _mismatches(ours, stock)
        if dataset.config.decode == "fast":
            return all(mismatch.is_slight for mismatch in found)
        return not found

    def _change_in_record(self, row: RowId, stock: StockRow) -> str | None:
        """Returns how the plugin's record differs from stock's, as words that follow "The record's", or None."""
        if stock.record is None:
            return None
        try:
            record = self.dataset.components[row.component].source.read(row.row)
        except UnusableRow as error:
            return None if error.reason == Reason.TOO_LARGE else f"content cannot be read by the plugin: {error}"
        return first_change(record, stock.record)


def _mismatches(ours: _OurRow, stock: StockRow) -> list[Mismatch]:
    """Returns the differences between the two batches of a row. Both sides must have produced a batch."""
    # Stock's table has a null for each column that this record lacks, and ms-swift can be set to pass it to the batch.
    expected = {key: value for key, value in stock.batch.items() if not _is_list_of_nulls(value) or key in ours.batch}
    return list(mismatches(ours.batch, expected))


def _is_list_of_nulls(value: object) -> bool:
    return isinstance(value, list) and all(item is None for item in value)


def _with_our_images(theirs: Any, ours: Any) -> Any:
    """Returns stock's record, or a value in it, with each decoded image replaced by the value that the plugin read.

    Using stock's decoded images would hide a bug in the plugin's own decoding.
    """
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return {key: _with_our_images(value, ours.get(key)) for key, value in theirs.items()}
    if isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        return list(map(_with_our_images, theirs, ours))
    return ours if isinstance(theirs, Image.Image) else theirs


def _verdict_on_equal_batches(ours: _OurRow, stock: StockRow) -> Verdict:
    if stock.recompresses:
        return Verdict("different on purpose", Difference.EMBEDDED_JPEG)
    if ours.result == "identical":
        return Verdict("identical")
    return Verdict(ours.result, Difference.LONG_ROW)


def _verdict_on_failure(ours: _OurRow, stock: StockRow) -> Verdict:
    """Returns the verdict on a row for which one side or both sides produced no batch."""
    if not ours.fault:
        return not_compared(str(stock.error))
    if stock.error:
        verdict = Verdict("unusable in both", detail=ours.fault.detail)
    elif ours.fault.reason == Reason.TOO_LONG:  # too long even without a token limit, so the cause is its audio
        verdict = Verdict("different on purpose", Difference.LONG_AUDIO, detail=ours.fault.detail)
    elif is_bad_in_stock_too(ours.fault, stock):
        verdict = Verdict("different on purpose", Difference.BAD_ROW, detail=ours.fault.detail)
    else:
        verdict = Verdict("unexplained", key="row", detail=f"stock trains on it, but the plugin skips it: {ours.fault}")
    return verdict._replace(has_both_batches=False)


def describe_mismatch(mismatch: Mismatch, tokenizer: Tokenizer) -> str:
    """Returns a sentence that describes the first difference in a mismatch. It is printed after the mismatch's key."""
    key, ours, theirs = mismatch
    are_tensors = is_tensor(ours) and is_tensor(theirs)
    if are_tensors and key in ("input_ids", "labels") and len(ours) == len(theirs) and not ours.equal(theirs):
        our_row, their_row = next((a, b) for a, b in zip(ours, theirs, strict=True) if not a.equal(b))
        return _describe_tokens(our_row.tolist(), their_row.tolist(), tokenizer)
    if are_tensors and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype):
        first = int((ours != theirs).flatten().byte().argmax())
        index = tuple(int(each) for each in np.unravel_index(first, ours.shape))
        return f"at {list(index)} it is {ours[index].item():g} with the plugin and {theirs[index].item():g} without."
    return f"it is {_in_brief(ours)} with the plugin and {_in_brief(theirs)} without."


def _describe_tokens(ours: list[int], theirs: list[int], tokenizer: Tokenizer) -> str:
    shorter = min(len(ours), len(theirs))
    position = next((i for i in range(shorter) if ours[i] != theirs[i]), shorter)
    here = _decode(ours[position : position + _TOKENS_SHOWN], tokenizer)
    there = _decode(theirs[position : position + _TOKENS_SHOWN], tokenizer)
    return f"from token {position} it reads {here!r} with the plugin and {there!r} without."


def _decode(tokens: list[int], tokenizer: Tokenizer) -> str:
    runs = itertools.groupby(tokens, lambda token: token < 0)
    return "".join("(masked)" if is_ignored else tokenizer.decode(list(run)) for is_ignored, run in runs)


def _in_brief(value: Any) -> str:
    if is_tensor(value):
        return f"{str(value.dtype).removeprefix('torch.')} of shape {list(value.shape)}"
    return "absent" if value is None else f"{value!r:.80}"


def first_change(ours: object, theirs: object, path: str = "") -> str | None:
    """Returns a sentence about the first value that differs between two records, or None if no value differs.

    Changes that a `datasets` table makes to every record are ignored. A table adds nulls, reorders keys, widens
    numbers, parses dates, and decodes images and nested JSON.

    Args:
        ours: The record that the plugin read, or a value in it.
        theirs: The corresponding record or value of stock.
        path: Where the two values are within their records, such as `messages[0].content`.
    """
    if _is_null(ours) and _is_null(theirs):
        return None
    if isinstance(theirs, Image.Image) and ours is not None:
        return None
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        children = [(f"{path}.{key}".lstrip("."), ours.get(key), theirs.get(key)) for key in {**theirs, **ours}]
    elif isinstance(ours, list | tuple) and isinstance(theirs, list | tuple) and len(ours) == len(theirs):
        children = [(f"{path}[{number}]", ours[number], theirs[number]) for number in range(len(ours))]
    elif _is_same(ours, theirs):
        return None
    else:
        return f"{path} is {ours!r:.80} with the plugin and {theirs!r:.80} without."

    for child_path, our_child, their_child in children:
        change = first_change(our_child, their_child, child_path)
        if change:
            return change
    return None


def _is_same(ours: object, theirs: object) -> bool:
    if isinstance(ours, int | float) and isinstance(theirs, int | float):
        return math.isclose(ours, theirs, abs_tol=1e-9)
    if isinstance(ours, str) and isinstance(theirs, date):
        return ours[:10] == theirs.isoformat()[:10]  # compares only the date, and not the time
    if isinstance(ours, str) and ours != theirs:
        try:
            return first_change(json.loads(ours), theirs) is None
        except ValueError:
            return False
    return bool(ours == theirs)


def _is_null(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))
