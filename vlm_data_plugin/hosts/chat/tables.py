"""A Hugging Face `Dataset`, as a source for `open_dataset`."""

import sys
from typing import Any

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.sources.table import Table
from vlm_data_plugin.types import Record


def is_table(data: object) -> bool:
    """Raises StreamError for the other classes of `datasets`, which a script that has one has imported."""
    library = sys.modules.get("datasets")
    if library and isinstance(data, library.DatasetDict | library.IterableDatasetDict):
        raise StreamError(f"This is a dictionary of splits ({', '.join(data)}). Give one of them.")
    if library and isinstance(data, library.IterableDataset):
        raise StreamError("An IterableDataset has no random access. Load it without `streaming`, or give its files.")
    return bool(library and isinstance(data, library.Dataset))


class ScriptsTable(Table):
    """Gives the rows that the script itself would get, through any `with_transform`.

    Arrow gives each dictionary of a column the keys of all the others, as nulls. Those are left out again.
    """

    def __init__(self, dataset: Any, name: str) -> None:
        super().__init__(dataset, name, keeps_transform=True)
        self._padded = [column for column, feature in dataset.features.items() if "Json" not in repr(feature)]

    def read(self, row: int) -> Record:
        record = super().read(row)
        return record | {column: _without_nulls(record[column]) for column in self._padded if column in record}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
