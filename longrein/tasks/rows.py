"""Rows of tasks or examples: where they come from, what their columns hold, and naming the one that is bad."""

import ast
import difflib
import functools
import gc
import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, ValidationError, ValidationInfo

from longrein.config.base import describe, resolve_path
from longrein.tasks.tables import SUFFIXES, Cell, check_text, read_records
from longrein.types.errors import LongreinError

T = TypeVar("T")
Row = dict[str, Any]

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?")
_STRUCTURE = re.compile(r"""\s*(\{\s*(\}|"[^"]*"\s*:|'[^']*'\s*:)|\[(\s*\{|-?\d|["'\]]))""")
"""How an object or a list starts, and a shell's `{ "$x"; }` or `[ -f x ]` does not."""
_MESSAGE_LIST = re.compile(r"""\s*\[\s*\{.*["']role["']\s*:""", re.DOTALL)


def _file_or_name(value: Any, info: ValidationInfo) -> Any:
    path = resolve_path(value, info)
    if not isinstance(path, Path):
        return value
    is_name = isinstance(value, str) and _HUB_NAME.fullmatch(value) and not value.lower().endswith(SUFFIXES)
    return value if is_name and not path.exists() else str(path)


Source = Annotated[str, BeforeValidator(_file_or_name)]
"""A path that is relative to the config file, or a dataset's hub name, as "owner/name" or "owner/name:config"."""


@contextmanager
def _collector_paused() -> Iterator[None]:
    """It would search all the rows so far for cycles, again and again, and they have none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def load_rows(
    source: str, split: str | None, make: Callable[[Row, int], T | None], *, headers: Collection[str] = ()
) -> list[T]:
    """`make` gets each row, without its empty values, and its number. What it raises is named with the row's place.

    With `headers`, the header of a CSV file or a spreadsheet is the first row that has one of those names. It may
    then stand below a title, and its names are read in lower case.
    """
    made: list[T] = []
    is_empty = True
    for place, number, row in read_records(source, split, headers):
        is_empty = False
        try:
            if not isinstance(row, dict):
                raise LongreinError("each row must be one JSON object.")
            item = make({key: value for key, value in row.items() if value is not None}, number)
        except ValidationError as error:
            raise LongreinError(f"{place}: {describe(error)}") from error
        except RecursionError as error:
            raise LongreinError(f"{place}: it is nested too deeply.") from error
        except LongreinError as error:
            raise LongreinError(f"{place}: {error}") from error
        if item is not None:
            made.append(item)
    if is_empty:
        raise LongreinError(f"{source} is empty. Write one JSON object on each line, or one row.")
    return made


def structured(value: Any) -> Any:
    """For a column of objects or lists, which may be stored as text: as JSON, or as Python prints them."""
    if not (isinstance(value, str) and _STRUCTURE.match(value)):
        return value
    try:
        parsed = json.loads(value)
    except ValueError as error:
        try:
            parsed = ast.literal_eval(value.strip())
        except (ValueError, TypeError, SyntaxError, MemoryError):
            raise LongreinError(f"{value!r:.60} is not valid JSON: {error}") from error
    check_text(parsed)
    return parsed


def typed(value: Any) -> Any:
    """For a column of any type: a cell that is JSON, such as a number, is read as that."""
    if not isinstance(value, Cell):
        return value
    try:
        parsed = json.loads(value)
    except ValueError:
        return structured(str(value))
    check_text(parsed)
    return parsed


def text_or_messages(value: Any) -> Any:
    """For a column of either. A cell that happens to hold other JSON stays text."""
    return structured(value) if isinstance(value, Cell) and _MESSAGE_LIST.match(value) else value


@functools.lru_cache(maxsize=4096)
def misspelling_of(column: str, keys: tuple[str, ...]) -> str | None:
    """The key that an unknown column was probably meant to be. Many real names are close to a very short one."""
    name = column.strip().lower()
    if name in keys:
        return name
    close = difflib.get_close_matches(name, [key for key in keys if len(key) > 3], n=1, cutoff=0.8)
    return close[0] if close else None
