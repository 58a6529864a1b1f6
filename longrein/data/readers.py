"""Reading the rows of a file, a folder or a dataset on the hub."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from longrein.data.arrow import BATCH_ROWS, read_arrow_file, rows_of_batches
from longrein.data.csv import read_csv
from longrein.data.jsonl import read_json
from longrein.data.records import SourceRow
from longrein.data.spreadsheets import read_spreadsheet
from longrein.types.errors import LongreinError

if TYPE_CHECKING:
    import datasets

T = TypeVar("T")
_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods")
_ARCHIVES = (".gz", ".zip", ".zst", ".bz2", ".xz")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", *_SPREADSHEETS, *_ARCHIVES)
"""The endings that show a source to be a file, and not a name on the hub."""


def read_source(source: str, split: str | None, headers: Collection[str]) -> Iterator[SourceRow]:
    """Read the rows of a source, which is an absolute path or a name on the hub.

    `headers` are column names by which the header of a CSV file or a spreadsheet is found below a title.
    """
    path = Path(source)
    if not path.is_absolute():
        return _read_from_hub(source, split)
    if path.is_dir():
        return _read_folder(path, split, headers)
    if split is not None:
        raise LongreinError(f"`split` is for a dataset or a folder, and {path} is a file. Use `part` to split that.")
    return _read_file(path, headers)


def _read_file(path: Path, headers: Collection[str]) -> Iterator[SourceRow]:
    """Read one file. `datasets` would name no line in its errors, and read the text 1.10 in a CSV file as 1.1."""
    suffix = path.suffix.lower()
    if suffix in _ARCHIVES:
        raise LongreinError(f"{path} is compressed. Unpack it, and name the file that is inside.")
    if suffix in (".parquet", ".arrow"):
        return read_arrow_file(path)
    if suffix in _SPREADSHEETS:
        return read_spreadsheet(path, headers)
    if suffix in (".csv", ".tsv"):
        return read_csv(path, headers)
    return read_json(path)


def _read_folder(folder: Path, split: str | None, headers: Collection[str]) -> Iterator[SourceRow]:
    """Read the files that `datasets` says make up a split. The rows are numbered through all of them."""
    import datasets

    datasets.disable_progress_bars()
    try:
        if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
            yield from _read_dataset(str(folder), datasets.load_from_disk(str(folder)), split)
            return
        files_by_split = datasets.load_dataset_builder(str(folder)).config.data_files
    except (OSError, ValueError) as error:
        raise LongreinError(f"Cannot read {folder} as a dataset: {_first_line(error)} Name a file in it.") from error
    number = 0
    for file in _one_split(str(folder), files_by_split, split):
        for row in _read_file(Path(file), headers):
            number += 1
            yield replace(row, number=number)


def _read_from_hub(source: str, split: str | None) -> Iterator[SourceRow]:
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
    return _read_dataset(source, loaded, None)


def _read_dataset(
    name: str, loaded: "datasets.Dataset | datasets.DatasetDict", split: str | None
) -> Iterator[SourceRow]:
    splits = loaded if isinstance(loaded, dict) else {loaded.split or "train": loaded}
    dataset = _one_split(name, splits, split)
    return rows_of_batches(name, dataset.with_format("arrow").iter(BATCH_ROWS))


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
