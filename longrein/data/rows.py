"""Turning the rows of a source into tasks or examples, and naming the row that is bad."""

import gc
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, ValidationError, ValidationInfo

from longrein.config.base import NamesFile, describe, resolve_path
from longrein.data.readers import SUFFIXES, read_source
from longrein.data.records import SourceRow
from longrein.types.errors import LongreinError

T = TypeVar("T")
Row = dict[str, Any]
"""A row's values by column name. A column that is null or blank in this row is left out."""
CellParser = Callable[[str, str], Any]
"""A function from a column's name and the text in one of its cells to the value that the text stands for."""

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?")


def _file_or_name(value: Any, info: ValidationInfo) -> Any:
    path = resolve_path(value, info)
    if not isinstance(path, Path):
        return value
    is_name = isinstance(value, str) and _HUB_NAME.fullmatch(value) and not value.lower().endswith(SUFFIXES)
    return value if is_name and not path.exists() else str(path)


Source = Annotated[NamesFile[str], BeforeValidator(_file_or_name)]
"""A path that is relative to the config file, or a dataset's hub name, as "owner/name" or "owner/name:config"."""


def load_rows(
    source: str,
    split: str | None,
    make: Callable[[Row, int], T | None],
    *,
    headers: Collection[str] = (),
    parse_cell: CellParser | None = None,
) -> list[T]:
    """Call `make` with each row of a source and its number, and return the results that are not None.

    An error that `make` raises is reported with the row's place. The last two arguments are for CSV files and
    spreadsheets. With `headers`, the header is the first row that has one of those names. It may then stand below a
    title, and its names are read in lower case. Without `parse_cell`, a cell's text stays text.
    """
    items: list[T] = []
    is_empty = True
    with _collector_paused():
        for row in read_source(source, split, headers):
            is_empty = False
            try:
                item = make(_values_of(row, parse_cell), row.number)
            except ValidationError as error:
                raise LongreinError(f"{row.place}: {describe(error)}") from error
            except RecursionError as error:
                raise LongreinError(f"{row.place}: it is nested too deeply.") from error
            except LongreinError as error:
                raise LongreinError(f"{row.place}: {error}") from error
            if item is not None:
                items.append(item)
    if is_empty:
        raise LongreinError(f"{source} is empty. Write one JSON object on each line, or one row.")
    return items


def _values_of(row: SourceRow, parse_cell: CellParser | None) -> Row:
    if not isinstance(row.columns, dict):
        raise LongreinError("each row must be one JSON object.")
    values = {name: value for name, value in row.columns.items() if value is not None}
    if parse_cell and row.has_text_cells:
        for name, value in values.items():
            if isinstance(value, str):
                values[name] = parse_cell(name, value)
    return values


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would search all the rows so far for cycles, again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
