"""Reading a column's value where it is stored as text, and spotting a column whose name is misspelled."""

import ast
import difflib
import functools
import json
import re
from typing import Any

from longrein.data.records import check_surrogates
from longrein.types.errors import LongreinError

_STRUCTURE = re.compile(r"""\s*(\{\s*(\}|"[^"]*"\s*:|'[^']*'\s*:)|\[(\s*\{|-?\d|["'\]]))""")
"""How an object or a list starts, and a shell's `{ "$x"; }` or `[ -f x ]` does not."""
_MESSAGE_LIST = re.compile(r"""\s*\[\s*\{.*["']role["']\s*:""", re.DOTALL)


def structured(value: Any) -> Any:
    """Parse text that spells an object or a list, as JSON or as Python prints it. Any other value is left as it is."""
    if not (isinstance(value, str) and _STRUCTURE.match(value)):
        return value
    try:
        parsed = json.loads(value)
    except ValueError as error:
        try:
            parsed = ast.literal_eval(value.strip())
        except (ValueError, TypeError, SyntaxError, MemoryError):
            raise LongreinError(f"{value!r:.60} is not valid JSON: {error}") from error
    check_surrogates(parsed)
    return parsed


def typed(cell: str) -> Any:
    """Parse a cell of a column that may have any type. One that is JSON, such as a number, is read as that."""
    try:
        parsed = json.loads(cell)
    except ValueError:
        return structured(cell)
    check_surrogates(parsed)
    return parsed


def text_or_messages(cell: str) -> Any:
    """Parse a cell if it spells a list of chat messages. One that happens to hold other JSON stays text."""
    return structured(cell) if _MESSAGE_LIST.match(cell) else cell


@functools.lru_cache(maxsize=4096)
def misspelling_of(column: str, keys: tuple[str, ...]) -> str | None:
    """Return the key that an unknown column was probably meant to be, or None."""
    name = column.strip().lower()
    if name in keys:
        return name
    long_keys = [key for key in keys if len(key) > 3]  # Many real names are close to a very short one.
    close = difflib.get_close_matches(name, long_keys, n=1, cutoff=0.8)
    return close[0] if close else None
