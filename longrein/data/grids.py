"""Turning a grid of cells into rows with named columns. CSV files and spreadsheets share this."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from longrein.data.records import SourceRow
from longrein.types.errors import LongreinError

MAX_TITLE_ROWS = 20
"""How far down a header is looked for."""
_TOTALS = ("Total", "TOTAL", "Totals", "Grand Total")


def is_header(cells: Iterable[object], headers: Collection[str]) -> bool:
    """Return whether any of the cells is one of the column names in `headers`, which are in lower case."""
    return any(str(cell).strip().lower() in headers for cell in cells)


def rows_under_header(
    numbered_rows: Iterable[tuple[int, Sequence[Any]]], *, unit: str, headers: Collection[str], whole_rows: bool
) -> Iterator[SourceRow]:
    """Yield the rows below the first one that is not empty, which names the columns. A blank cell has no value.

    `unit` goes before a row's number in a message, as in "tasks.csv, line". If the caller knows column names, as
    `headers`, the names are read in lower case and a row of totals is refused. With `whole_rows`, so is a short row.
    """
    names: list[str] = []
    for number, cells in numbered_rows:
        place = f"{unit} {number}"
        filled = {index: cell for index, cell in enumerate(cells) if str(cell).strip()}
        if not filled:
            continue
        if not names:
            names = [str(cell).strip() for cell in cells]
            if headers:
                names = [name.lower() for name in names]
            if len({names[index] for index in filled}) < len(filled):
                raise LongreinError(f"{place}: two columns have the same name.")
            continue
        if any(index >= len(names) or not names[index] for index in filled):
            raise LongreinError(
                f"{place}: a value has no column name. The header must be the first row and name every column, and a "
                "cell that holds the separator must be in quotes."
            )
        if headers and str(cells[0]).strip() in _TOTALS:
            raise LongreinError(f"{place}: this looks like a row of totals. Remove it.")
        if whole_rows and len(cells) < len(names):
            raise LongreinError(f"{place}: {cells[0]!r:.40} is not a whole row. Remove the text round the table.")
        columns = {names[index]: cell for index, cell in filled.items()}
        yield SourceRow(place=place, number=number, columns=columns, has_text_cells=True)
