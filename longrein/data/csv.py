"""Reading rows from CSV and TSV files, as people and spreadsheet programs save them. Every cell is text."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from longrein.data.grids import MAX_TITLE_ROWS, is_header, rows_under_header
from longrein.data.records import SourceRow
from longrein.runtime.files import read_text
from longrein.types.errors import LongreinError

_SEPARATORS = ",;\t"
_EXCEL_SEPARATOR_LINE = re.compile(r"sep=(.)\n")


def read_csv(path: Path, headers: Collection[str]) -> Iterator[SourceRow]:
    """Read the rows of a CSV file. Its header is the first line with one of `headers`, or else its first line."""
    lines = io.StringIO(read_text(path, "file"))
    numbered_lines = enumerate(itertools.islice(lines, MAX_TITLE_ROWS), 1)
    top_lines = {number: line for number, line in numbered_lines if line.strip()}

    separators = _SEPARATORS
    if top_lines and (match := _EXCEL_SEPARATOR_LINE.fullmatch(top_lines[min(top_lines)])):
        separators = match[1]
        del top_lines[min(top_lines)]
    if not top_lines:
        return

    header_number = _header_number(top_lines, headers)
    header = top_lines[header_number]
    separator = max(separators, key=header.count)
    lines.seek(0)
    table = "".join(itertools.islice(lines, header_number - 1, None))
    cells = _cells_by_line(path, _without_padding(table, header, separator), separator, header_number)
    has_title = header_number != min(top_lines)
    yield from rows_under_header(cells, unit=f"{path}, line", headers=headers, whole_rows=has_title)


def _header_number(top_lines: dict[int, str], headers: Collection[str]) -> int:
    for number, line in top_lines.items():
        if is_header(re.split('[",;\t|]', line), headers):
            return number
    return min(top_lines)


def _cells_by_line(path: Path, table: str, separator: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's cells, with the number of the line on which the row begins."""
    csv.field_size_limit(2**30)
    reader = csv.reader(io.StringIO(table), delimiter=separator, strict=True)
    line = first_line
    try:
        for cells in reader:
            yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise LongreinError(f"{path}, line {line}: {error}. Check the quotes of that row.") from error


def _without_padding(table: str, header: str, separator: str) -> str:
    """Remove the spaces that the header shows to follow each separator. Any others at the start of a cell are text."""
    is_padded = 0 < header.count(separator) == header.count(f"{separator} ")
    if not is_padded:
        return table
    padding = " *" if f"{separator}  " in header else " ?"  # Several spaces line the columns up.
    quoted_cell = r'"[^"]*(?:""[^"]*)*"'
    start_of_cell = rf"(?:({re.escape(separator)}){padding}|^)(?: *({quoted_cell}))?"
    return re.sub(start_of_cell, r"\1\2", table, flags=re.MULTILINE)
