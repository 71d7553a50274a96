"""The features of `datasets` that a parquet file declares, and what they make of its stored values."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import pyarrow as pa

from vlm_data_plugin.errors import BadRow
from vlm_data_plugin.sources.base import ImageCell, Record

_Decode = Callable[[Any], Any]

_LISTS = {"LargeList", "List", "Sequence"}
# These are read as they are stored. The hosts take sound and video as files, and have no use for documents.
_PLAIN = {
    "Array2D", "Array3D", "Array4D", "Array5D", "Audio", "ClassLabel", "Nifti", "Pdf", "Translation",
    "TranslationVariableLanguages", "Value", "Video",
}  # fmt: skip
_IMAGE_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


class Features:
    """Decodes records as `datasets` does, but for images, which are only marked so that they can be decoded late."""

    def __init__(self, schema: Any, parses_json: bool) -> None:
        declared = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features")
        self.are_declared = bool(declared)
        self.are_known = True
        self._parses_json = parses_json
        self._decode = self._decoder(pa.struct(schema), declared or {})

    def decode(self, record: Record) -> Record:
        return self._decode(record) if self._decode else record

    def _decoder(self, stored: Any, feature: Any) -> _Decode | None:
        """None where there is nothing to do."""
        feature = {"_type": "List", "feature": feature[0]} if isinstance(feature, list) else feature
        name = feature.get("_type") if isinstance(feature.get("_type"), str) else None
        if name == "Json" or getattr(stored, "extension_name", None) == "arrow.json":
            return _parsed if self._parses_json and feature.get("decode", True) else None
        if name == "Image":
            is_decoded = stored == _IMAGE_TYPE and feature.get("decode", True)
            return partial(_image_cell, feature.get("mode")) if is_decoded else None
        if name and name not in _LISTS:
            self.are_known &= name in _PLAIN
            return None
        if pa.types.is_struct(stored):
            # A `Sequence` of dictionaries is stored as a dictionary of lists.
            inner = {key: [each] for key, each in feature["feature"].items()} if name else feature
            decoders = {field.name: self._decoder(field.type, inner.get(field.name, {})) for field in stored}
            return partial(_each_field, decoders) if any(decoders.values()) else None
        is_list = pa.types.is_list(stored) or pa.types.is_large_list(stored) or pa.types.is_fixed_size_list(stored)
        decode = self._decoder(stored.value_type, feature.get("feature", {})) if is_list else None
        return decode and partial(_each_item, decode)


def _each_field(decoders: dict[str, _Decode | None], values: Record) -> Record:
    return {name: _unless_null(decoders[name], value) for name, value in values.items()}


def _each_item(decode: _Decode, values: list[Any]) -> list[Any]:
    return [_unless_null(decode, value) for value in values]


def _unless_null(decode: _Decode | None, value: Any) -> Any:
    return value if decode is None or value is None else decode(value)


def _image_cell(mode: str | None, stored: Record) -> ImageCell:
    cell = ImageCell(stored)
    cell.mode = mode
    return cell


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadRow("malformed record", f"a Json column holds {text!r:.50}, which is not JSON ({error}).") from None
