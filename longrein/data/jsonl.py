"""Reading rows from JSON: objects one after another, on a line each or on several, or one list of them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from longrein.data.records import SourceRow, check_surrogates
from longrein.runtime.files import read_text
from longrein.types.errors import LongreinError

_LONGEST_QUICK_LINE = 2**14
_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"\S")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


def read_json(path: Path) -> Iterator[SourceRow]:
    """Read the rows of a JSON or JSON Lines file."""
    text = read_text(path, "file")
    may_have_surrogates = _SURROGATE_ESCAPE.search(text) is not None
    for row in _rows_in(str(path), text):
        if may_have_surrogates:
            try:
                check_surrogates(row.columns)
            except LongreinError as error:
                raise LongreinError(f"{row.place}: {error}") from error
        yield row


def _rows_in(name: str, text: str) -> Iterator[SourceRow]:
    end = 0
    line = 1
    while match := _NOT_SPACE.search(text, end):
        start = match.start()
        line += text.count("\n", end, start)
        try:
            value, end = _value_at(text, start)
        except json.JSONDecodeError as error:
            where = f"column {error.colno}"
            if error.lineno != line:
                where += f" of line {error.lineno}"
            raise LongreinError(
                f"{name}, line {line}: {error.msg} at {where}, where it has {text[error.pos : error.pos + 20]!r}. "
                "Each row must be one JSON object."
            ) from error
        except (RecursionError, ValueError) as error:
            raise LongreinError(f"{name}, line {line}: it is nested too deeply, or has too long a number.") from error
        if isinstance(value, list):
            for number, item in enumerate(value, 1):
                yield SourceRow(place=f"{name}, item {number}", number=number, columns=item)
        else:
            yield SourceRow(place=f"{name}, line {line}", number=line, columns=value)
        line += text.count("\n", start, end)


def _value_at(text: str, start: int) -> tuple[Any, int]:
    """Return the JSON value that begins at `start`, and where it ends.

    msgspec saves memory, as it shares keys between rows. But it reads only a value that fills its line.
    """
    line_end = text.find("\n", start, start + _LONGEST_QUICK_LINE)
    if line_end > 0:
        try:
            return msgspec.json.decode(text[start:line_end]), line_end
        except msgspec.DecodeError:
            pass
    return _DECODER.raw_decode(text, start)
