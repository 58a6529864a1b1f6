"""Reading the rows of a file, a folder or a dataset on the hub, each with the place where it stands."""

import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import msgspec

from longrein.runtime.files import read_text
from longrein.types.errors import LongreinError

if TYPE_CHECKING:
    import datasets
    import pyarrow

T = TypeVar("T")
_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods")
_ARCHIVES = (".gz", ".zip", ".zst", ".bz2", ".xz")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", *_SPREADSHEETS, *_ARCHIVES)
_MOST_TITLE_ROWS = 20
_TOTALS = ("Total", "TOTAL", "Totals", "Grand Total")
_BATCH_ROWS = 1024
_LONGEST_QUICK_LINE = 2**14
_JSON_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"\S")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


class Record(NamedTuple):
    place: str
    """Such as "tasks.csv, line 3"."""
    number: int
    row: Any


class Cell(str):
    """Text from a CSV file or a spreadsheet, which have no other way to hold a list or an object."""


def read_records(source: str, split: str | None, headers: Collection[str]) -> Iterator[Record]:
    """`headers` are column names by which the header of a CSV file or a spreadsheet is found below a title."""
    path = Path(source)
    if not path.is_absolute():
        return _from_hub(source, split)
    if path.is_dir():
        return _from_folder(path, split, headers)
    if split is not None:
        raise LongreinError(f"`split` is for a dataset or a folder, and {path} is a file. Use `part` to split that.")
    return _from_file(path, headers)


def check_text(value: object) -> None:
    """JSON can escape half of a surrogate pair, which could not be stored or sent."""
    try:
        json.dumps(value, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        raise LongreinError("it has half of a surrogate pair, which is not text. Remove it.") from error


def _from_file(path: Path, headers: Collection[str]) -> Iterator[Record]:
    """Not by `datasets`, which names no line and reads the text 1.10 in a CSV file as the number 1.1."""
    suffix = path.suffix.lower()
    if suffix in _ARCHIVES:
        raise LongreinError(f"{path} is compressed. Unpack it, and name the file that is inside.")
    if suffix in (".parquet", ".arrow"):
        return _from_arrow_file(path)
    if suffix in _SPREADSHEETS:
        return _from_spreadsheet(path, headers)
    if suffix in (".csv", ".tsv"):
        return _from_csv(path, headers)
    return _from_json(path)


def _from_json(path: Path) -> Iterator[Record]:
    """Objects one after another, on a line each or on several, or one list of them."""
    text = read_text(path, "file")
    may_have_surrogates = _SURROGATE_ESCAPE.search(text) is not None
    for record in _json_records(str(path), text):
        if may_have_surrogates:
            try:
                check_text(record.row)
            except LongreinError as error:
                raise LongreinError(f"{record.place}: {error}") from error
        yield record


def _json_records(name: str, text: str) -> Iterator[Record]:
    offset = 0
    line = 1
    while found := _NOT_SPACE.search(text, offset):
        start = found.start()
        line += text.count("\n", offset, start)
        try:
            value, offset = _json_value_at(text, start)
        except json.JSONDecodeError as error:
            where = f"column {error.colno}" + (f" of line {error.lineno}" if error.lineno != line else "")
            raise LongreinError(
                f"{name}, line {line}: {error.msg} at {where}, where it has {text[error.pos : error.pos + 20]!r}. "
                "Each row must be one JSON object."
            ) from error
        except (RecursionError, ValueError) as error:
            raise LongreinError(f"{name}, line {line}: it is nested too deeply, or has too long a number.") from error
        if isinstance(value, list):
            for number, row in enumerate(value, 1):
                yield Record(f"{name}, item {number}", number, row)
        else:
            yield Record(f"{name}, line {line}", line, value)
        line += text.count("\n", start, offset)


def _json_value_at(text: str, start: int) -> tuple[Any, int]:
    """Returns it, and where it ends. msgspec shares keys between rows, but reads only a value that fills its line."""
    if (end := text.find("\n", start, start + _LONGEST_QUICK_LINE)) > 0:
        try:
            return msgspec.json.decode(text[start:end]), end
        except msgspec.DecodeError:
            pass
    return _JSON_DECODER.raw_decode(text, start)


def _from_csv(path: Path, headers: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(2**30)
    lines = io.StringIO(read_text(path, "file"))
    top = [(number, line) for number, line in enumerate(itertools.islice(lines, _MOST_TITLE_ROWS), 1) if line.strip()]
    separators = ",;\t"
    if top and (hint := re.fullmatch(r"sep=(.)\n", top[0][1])):  # Excel's.
        separators = hint[1]
        top = top[1:]
    if not top:
        return
    named = (each for each in top if _is_header(re.split('[",;\t|]', each[1]), headers))
    header_number, header = next(named, top[0])
    separator = max(separators, key=header.count)
    lines.seek(0)
    table = _without_padding("".join(itertools.islice(lines, header_number - 1, None)), header, separator)
    reader = csv.reader(io.StringIO(table), delimiter=separator, strict=True)

    def numbered() -> Iterator[tuple[int, list[str]]]:
        line = header_number
        try:
            for cells in reader:
                yield line, cells
                line = header_number + reader.line_num
        except csv.Error as error:
            raise LongreinError(f"{path}, line {line}: {error}. Check the quotes of that row.") from error

    has_title = header_number != top[0][0]
    yield from _under_header(f"{path}, line", numbered(), lower=bool(headers), whole_rows=has_title)


def _without_padding(table: str, header: str, separator: str) -> str:
    """Spaces at the start of a cell are text, beyond those that the header shows to follow each separator."""
    if not 0 < header.count(separator) == header.count(f"{separator} "):
        return table
    padding = " *" if f"{separator}  " in header else " ?"  # Several spaces line the columns up.
    quoted_cell = r'"[^"]*(?:""[^"]*)*"'
    start_of_cell = rf"(?:({re.escape(separator)}){padding}|^)(?: *({quoted_cell}))?"
    return re.sub(start_of_cell, r"\1\2", table, flags=re.MULTILINE)


def _from_spreadsheet(path: Path, headers: Collection[str]) -> Iterator[Record]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            sheets = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names}
    except (OSError, CalamineError) as error:
        raise LongreinError(f"Cannot read the spreadsheet {path}: {getattr(error, 'strerror', error)}.") from error
    starts = {
        name: index
        for name, rows in sheets.items()
        for index, cells in reversed(list(enumerate(rows[:_MOST_TITLE_ROWS])))
        if _is_header(cells, headers)
    } or {name: 0 for name, rows in sheets.items() if rows}
    if len(starts) > 1:
        raise LongreinError(f"{path} has rows on the sheets {', '.join(starts)}. Save each as a file of its own.")
    for name, start in starts.items():
        # A spreadsheet has only floating-point numbers.
        rows = ([int(v) if isinstance(v, float) and v.is_integer() else v for v in row] for row in sheets[name][start:])
        yield from _under_header(f"{path}, row", enumerate(rows, start + 1), lower=bool(headers), whole_rows=False)


def _is_header(cells: Iterable[object], headers: Collection[str]) -> bool:
    return any(str(cell).strip().lower() in headers for cell in cells)


def _under_header(
    unit: str, rows: Iterable[tuple[int, Sequence[Any]]], *, lower: bool, whole_rows: bool
) -> Iterator[Record]:
    """The first row that is not empty names the columns. A blank cell has no value."""
    names: list[str] = []
    for number, cells in rows:
        place = f"{unit} {number}"
        filled = {index: cell for index, cell in enumerate(cells) if str(cell).strip()}
        if not filled:
            continue
        if not names:
            names = [str(cell).strip().lower() if lower else str(cell).strip() for cell in cells]
            if len({names[index] for index in filled}) < len(filled):
                raise LongreinError(f"{place}: two columns have the same name.")
            continue
        if any(index >= len(names) or not names[index] for index in filled):
            raise LongreinError(
                f"{place}: a value has no column name. The header must be the first row and name every column, and a "
                "cell that holds the separator must be in quotes."
            )
        if lower and str(cells[0]).strip() in _TOTALS:
            raise LongreinError(f"{place}: this looks like a row of totals. Remove it.")
        if whole_rows and len(cells) < len(names):
            raise LongreinError(f"{place}: {cells[0]!r:.40} is not a whole row. Remove the text round the table.")
        row = {names[index]: Cell(cell) if isinstance(cell, str) else cell for index, cell in filled.items()}
        yield Record(place, number, row)


def _from_arrow_file(path: Path) -> Iterator[Record]:
    import pyarrow.ipc
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            if path.suffix.lower() == ".arrow":
                batches = pyarrow.ipc.open_stream(file)
            else:
                batches = pyarrow.parquet.ParquetFile(file).iter_batches(_BATCH_ROWS)
            yield from _from_batches(str(path), batches)
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise LongreinError(f"Cannot read the file {path}: {getattr(error, 'strerror', None) or error}") from error


def _from_batches(name: str, batches: Iterable["pyarrow.RecordBatch | pyarrow.Table"]) -> Iterator[Record]:
    number = 0
    for batch in batches:
        nested = [(field.name, field.type) for field in batch.schema if field.type.num_fields or _is_json(field.type)]
        for row in batch.to_pylist(maps_as_pydicts="strict"):
            number += 1
            row.pop("__index_level_0__", None)  # pandas adds it.
            for column, kind in nested:
                if column in row:
                    row[column] = _as_written(row[column], kind)
            yield Record(f"{name}, row {number}", number, row)


def _as_written(value: Any, kind: "pyarrow.DataType") -> Any:
    """Undoes how Arrow stores objects: with null for each key that only other rows have, or else as JSON text."""
    if isinstance(value, list):
        return [_as_written(item, kind.value_type) for item in value]
    if isinstance(value, dict) and hasattr(kind, "item_type"):  # A map.
        return {key: _as_written(item, kind.item_type) for key, item in value.items() if item is not None}
    if isinstance(value, dict):
        return {key: _as_written(item, kind.field(key).type) for key, item in value.items() if item is not None}
    return json.loads(value) if isinstance(value, str) and _is_json(kind) else value


def _is_json(kind: "pyarrow.DataType") -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _from_folder(folder: Path, split: str | None, headers: Collection[str]) -> Iterator[Record]:
    """`datasets` says which files make up a split. The rows are numbered through all of them."""
    import datasets

    datasets.disable_progress_bars()
    try:
        if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
            saved = datasets.load_from_disk(str(folder))
            yield from _from_dataset(str(folder), saved, split)
            return
        files = datasets.load_dataset_builder(str(folder)).config.data_files
    except (OSError, ValueError) as error:
        raise LongreinError(f"Cannot read {folder} as a dataset: {_first_line(error)} Name a file in it.") from error
    records = (each for file in _one_split(str(folder), files, split) for each in _from_file(Path(file), headers))
    for number, record in enumerate(records, 1):
        yield record._replace(number=number)


def _from_hub(source: str, split: str | None) -> Iterator[Record]:
    import datasets

    name, _, subset = source.partition(":")
    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would report each load to a host other than the hub.
    try:
        loaded = datasets.load_dataset(name, subset or None, split=split)
    except OSError as error:
        why = _first_line(error)
        raise LongreinError(f"{name!r} is neither a file here nor a dataset to be had from the hub ({why})") from error
    except (ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        why = " ".join(str(error.__cause__ or error).partition("Example of usage")[0].split())
        hint = f' Name one as source = "{name}:CONFIG".' if "config" in why.lower() else ""
        raise LongreinError(f"Cannot read the dataset {source}: {why}{hint}") from error
    return _from_dataset(source, loaded, None)


def _from_dataset(name: str, loaded: "datasets.Dataset | datasets.DatasetDict", split: str | None) -> Iterator[Record]:
    dataset = _one_split(name, loaded if isinstance(loaded, dict) else {loaded.split or "train": loaded}, split)
    return _from_batches(name, dataset.with_format("arrow").iter(_BATCH_ROWS))


def _one_split(name: str, splits: dict[Any, T], split: str | None) -> T:
    by_name = {str(key): value for key, value in splits.items()}
    if split is None and len(by_name) == 1:
        [split] = by_name
    if split not in by_name:
        problem = f"no split {split!r}" if split else f"{len(by_name)} splits"
        raise LongreinError(f"{name} has {problem}. Set `split` to one of {', '.join(sorted(by_name))}.")
    return by_name[split]


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") + "."
