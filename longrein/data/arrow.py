"""Reading rows from Arrow's batches, which is what parquet files and `datasets` give."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longrein.data.records import SourceRow
from longrein.types.errors import LongreinError

if TYPE_CHECKING:
    import pyarrow

BATCH_ROWS = 1024


def read_arrow_file(path: Path) -> Iterator[SourceRow]:
    """Read the rows of a `.parquet` or `.arrow` file."""
    import pyarrow.ipc
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            if path.suffix.lower() == ".arrow":
                batches = pyarrow.ipc.open_stream(file)
            else:
                batches = pyarrow.parquet.ParquetFile(file).iter_batches(BATCH_ROWS)
            yield from rows_of_batches(str(path), batches)
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise LongreinError(f"Cannot read the file {path}: {getattr(error, 'strerror', None) or error}") from error


def rows_of_batches(name: str, batches: Iterable["pyarrow.RecordBatch | pyarrow.Table"]) -> Iterator[SourceRow]:
    """Yield the batches' rows as they were before Arrow stored them. `name` is the source's, for messages."""
    number = 0
    for batch in batches:
        nested = [field for field in batch.schema if field.type.num_fields or _is_json(field.type)]
        for columns in batch.to_pylist(maps_as_pydicts="strict"):
            for field in nested:
                columns[field.name] = _as_written(columns[field.name], field.type)
            columns.pop("__index_level_0__", None)  # pandas adds it.
            number += 1
            yield SourceRow(place=f"{name}, row {number}", number=number, columns=columns)


def _as_written(value: Any, arrow_type: "pyarrow.DataType") -> Any:
    """Undo how Arrow stores objects: with null for each key that only other rows have, or else as JSON text."""
    if isinstance(value, list):
        return [_as_written(item, arrow_type.value_type) for item in value]
    if isinstance(value, dict):
        present = {key: item for key, item in value.items() if item is not None}
        if hasattr(arrow_type, "item_type"):  # It is a map, and not a struct.
            return {key: _as_written(item, arrow_type.item_type) for key, item in present.items()}
        return {key: _as_written(item, arrow_type.field(key).type) for key, item in present.items()}
    if isinstance(value, str) and _is_json(arrow_type):
        return json.loads(value)
    return value


def _is_json(arrow_type: "pyarrow.DataType") -> bool:
    return getattr(arrow_type, "extension_name", None) == "arrow.json"
