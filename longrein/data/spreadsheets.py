"""Reading rows from the one sheet of a workbook that holds the table."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from longrein.data.grids import MAX_TITLE_ROWS, is_header, rows_under_header
from longrein.data.records import SourceRow
from longrein.types.errors import LongreinError

_Sheets = dict[str, list[list[Any]]]
"""Each sheet's rows of cells, by the sheet's name."""


def read_spreadsheet(path: Path, headers: Collection[str]) -> Iterator[SourceRow]:
    """Read the rows of an Excel or OpenDocument workbook, from the sheet whose header has one of `headers`."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            sheets = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names}
    except (OSError, CalamineError) as error:
        raise LongreinError(f"Cannot read the spreadsheet {path}: {getattr(error, 'strerror', error)}.") from error

    starts = _table_starts(sheets, headers)
    if len(starts) > 1:
        raise LongreinError(f"{path} has rows on the sheets {', '.join(starts)}. Save each as a file of its own.")
    for name, start in starts.items():
        rows = (list(map(_whole_if_possible, cells)) for cells in sheets[name][start:])
        yield from rows_under_header(enumerate(rows, start + 1), unit=f"{path}, row", headers=headers, whole_rows=False)


def _table_starts(sheets: _Sheets, headers: Collection[str]) -> dict[str, int]:
    """Return the index of the header on each sheet that has one. If none has, any sheet with rows may be the table."""
    starts = {}
    for name, rows in sheets.items():
        for index, cells in enumerate(rows[:MAX_TITLE_ROWS]):
            if is_header(cells, headers):
                starts[name] = index
                break
    return starts or {name: 0 for name, rows in sheets.items() if rows}


def _whole_if_possible(cell: Any) -> Any:
    """Turn 3.0 into 3, since a spreadsheet has only floating-point numbers."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell
