"""A row as a reader gives it, with the place where it stands."""

import json
from typing import Any

import msgspec

from longrein.types.errors import LongreinError


class SourceRow(msgspec.Struct, frozen=True, kw_only=True):
    """One row of a source, before anything has checked its columns."""

    place: str
    """Where it stands, for a message, such as "tasks.csv, line 3"."""
    number: int
    """Its line in a text file, or else its position among the rows. The first is 1."""
    columns: Any
    """Its values by column name. In a JSON file it may turn out not to be an object."""
    has_text_cells: bool = False
    """Whether it is from a CSV file or a spreadsheet, which can hold a list or an object only as text."""


def check_surrogates(value: object) -> None:
    """Refuse a parsed value that has half of a surrogate pair. JSON can escape one, but it cannot be stored or sent."""
    try:
        json.dumps(value, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        raise LongreinError("it has half of a surrogate pair, which is not text. Remove it.") from error
