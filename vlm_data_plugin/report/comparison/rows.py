"""Takes one row through both paths, and gives a verdict on it."""

import copy
import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vlm_data_plugin.errors import OverlongRow, UnusableRow
from vlm_data_plugin.hosts.differences import Difference
from vlm_data_plugin.hosts.stock import StockProcess, StockRow
from vlm_data_plugin.patching import assigned
from vlm_data_plugin.report.comparison.causes import cause_of, is_bad_in_stock_too
from vlm_data_plugin.report.comparison.findings import Result, Verdict
from vlm_data_plugin.report.comparison.records import first_change
from vlm_data_plugin.rows.batch_builder import checked_batch
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.matching import Mismatch, is_tensor, mismatches
from vlm_data_plugin.rows.row_loader import LoadOptions
from vlm_data_plugin.sampling.mixture import RowId
from vlm_data_plugin.types import Collate

_NO_LIMIT = 2**40
_TOKENS_SHOWN = 8


class _Ours(NamedTuple):
    batch: Any = None  # of the whole row
    fault: UnusableRow | None = None
    result: Result = "identical"  # if stock agrees


@dataclass(frozen=True)
class RowComparison:
    dataset: LazyDataset
    is_evaluation: bool
    collate: Collate
    tokenizer: Any
    stock: StockProcess

    def verdict(self, position: int) -> Verdict:
        row = self.dataset.sampler.row_at(0, position)
        part = self.dataset.components[row.component]
        stock = self.stock.row(part.key, row.row, self.is_evaluation, self.dataset.seed_at(0, position))
        ours = self._load(self.dataset, row, position)
        found = self._mismatches(ours, stock)
        if found == []:
            if stock.recompresses:
                return Verdict("different on purpose", Difference.EMBEDDED_JPEG)
            return Verdict(ours.result, None if ours.result == "identical" else Difference.LONG_ROW)
        verdict = self._explained(row, position, ours, stock, found) if found else _one_sided(ours, stock)
        # Nothing excuses a reader that found another record.
        if change := self._change_in_record(row, stock):
            key, detail = (verdict.key, f"{verdict.detail} ") if verdict.key else ("record", "")
            return Verdict("unexplained", None, key, f"{detail}The record's {change}")
        return verdict

    def _load(self, dataset: LazyDataset, row: RowId, position: int) -> _Ours:
        encoder = dataset.encoder
        result: Result = "identical"
        try:
            with encoder.shortcuts():
                try:
                    sample = dataset.load(row, 0, position, LoadOptions())
                    result = "fitted" if sample.tokens_before > encoder.limit else result
                except OverlongRow:
                    result = "too long"
                if result != "identical":
                    with assigned(encoder, "limit", _NO_LIMIT):
                        sample = dataset.load(row, 0, position, LoadOptions())
                return _Ours(checked_batch(dataset, self.collate, [dict(sample.features)]), None, result)
        except UnusableRow as error:
            return _Ours(fault=error)
        except ImportError as error:  # such as for a decoder
            return _Ours(fault=UnusableRow("missing package", f"a package is missing, which stops training. {error}"))

    def _mismatches(self, ours: _Ours, stock: StockRow) -> list[Mismatch] | None:
        """None unless both made a batch."""
        if ours.fault or stock.error:
            return None
        # A column that this record lacks is a null in the table, which ms-swift can be told to pass on.
        expected = {key: value for key, value in stock.batch.items() if not _is_nulls(value) or key in ours.batch}
        return list(mismatches(ours.batch, expected))

    def _explained(self, row: RowId, position: int, ours: _Ours, stock: StockRow, found: list[Mismatch]) -> Verdict:
        part, config = self.dataset.components[row.component], self.dataset.configs[row.component]
        cause = cause_of(found, part.row(row.row), ours.batch, stock, config, self.tokenizer)
        if not cause and stock.record and self._agrees_on_its_record(row, position, stock):
            cause = Difference.RECORD_AS_WRITTEN
        key, detail = found[0].key, _described(found[0], self.tokenizer)
        if cause:
            return Verdict("different on purpose", cause, key, detail)
        return Verdict("unexplained", None, key, detail)

    def _agrees_on_its_record(self, row: RowId, position: int, stock: StockRow) -> bool:
        """Given the record as the host's table has it, do we come to the host's batch?"""
        dataset, part = self.dataset, self.dataset.components[row.component]
        assert stock.record
        record = _with_our_images(stock.record, part.source.read(row.row))
        parts = list(dataset.components)
        parts[row.component] = replace(part, reader=lambda _, home: part.reader(copy.deepcopy(record), home))
        twin = LazyDataset(parts, dataset.encoder, dataset.config, seed=dataset.sampler.seed)
        found = self._mismatches(self._load(twin, row, position), stock)
        is_fast = dataset.config.decode == "fast"
        return found is not None and all(is_fast and mismatch.is_slight for mismatch in found)

    def _change_in_record(self, row: RowId, stock: StockRow) -> str | None:
        if stock.record is None:
            return None
        try:
            record = self.dataset.components[row.component].source.read(row.row)
        except UnusableRow as error:
            return None if error.reason == "too large" else f"reading fails here: {error}"
        return first_change(record, stock.record)


def _is_nulls(value: Any) -> bool:
    return isinstance(value, list) and all(item is None for item in value)


def _with_our_images(theirs: Any, ours: Any) -> Any:
    """The host's decoded images would hide a fault in our decoding."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return {key: _with_our_images(value, ours.get(key)) for key, value in theirs.items()}
    if isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        return list(map(_with_our_images, theirs, ours))
    return ours if isinstance(theirs, Image.Image) else theirs


def _one_sided(ours: _Ours, stock: StockRow) -> Verdict:
    if not ours.fault:
        return Verdict("different on purpose", Difference.UNTIDY_ROW, "", f"stock fails: {stock.error}", False)
    if stock.error:
        return Verdict("unusable in both", None, "", ours.fault.detail, False)
    if is_bad_in_stock_too(ours.fault, stock):
        return Verdict("different on purpose", Difference.BAD_ROW, "", ours.fault.detail, False)
    return Verdict("unexplained", None, "row", f"stock trains on it, and it is skipped here: {ours.fault}", False)


def _described(mismatch: Mismatch, tokenizer: Any) -> str:
    """The first difference."""
    key, ours, theirs = mismatch
    if not (is_tensor(ours) and is_tensor(theirs)):
        return f"it is {_brief(ours)} here and {_brief(theirs)} in stock."
    if key in ("input_ids", "labels") and len(ours) == len(theirs):
        sides = next((a.tolist(), b.tolist()) for a, b in zip(ours, theirs, strict=True) if not a.equal(b))
        place = next((i for i, (a, b) in enumerate(zip(*sides, strict=False)) if a != b), min(map(len, sides)))
        here, there = (_spelt(side[place : place + _TOKENS_SHOWN], tokenizer) for side in sides)
        return f"from token {place} it reads {here!r} here and {there!r} in stock."
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return f"it is {_brief(ours)} here and {_brief(theirs)} in stock."
    index = tuple(int(each) for each in np.unravel_index(int((ours != theirs).flatten().byte().argmax()), ours.shape))
    return f"at {list(index)} it is {ours[index].item():g} here and {theirs[index].item():g} in stock."


def _spelt(tokens: list[int], tokenizer: Any) -> str:
    runs = itertools.groupby(tokens, lambda token: token < 0)
    return "".join("(not learnt)" if is_ignored else tokenizer.decode(list(run)) for is_ignored, run in runs)


def _brief(value: Any) -> str:
    if is_tensor(value):
        return f"{str(value.dtype).removeprefix('torch.')} of shape {list(value.shape)}"
    return "absent" if value is None else f"{value!r:.80}"
