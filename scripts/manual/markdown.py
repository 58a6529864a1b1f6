"""Writing docstrings and tables as Markdown."""

import inspect
import re
from collections.abc import Iterable, Sequence

_ESCAPES = str.maketrans({"|": "\\|", "<": "&lt;"})


def own_docstring(documented: object) -> str:
    """Return a class's or a function's docstring, and never one that it inherits."""
    return inspect.cleandoc(documented.__doc__ or "")


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table. A cell may have several lines, which are joined."""
    lines = [_row(headings), _row(["---"] * len(headings))]
    lines += map(_row, rows)
    return "\n".join(lines)


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_cell, cells))} |"


def _cell(text: str) -> str:
    """Put a text on one line, and escape what a table or HTML would take for its own. Code spans need no escapes."""
    pieces = re.split(r"(`[^`]*`)", " ".join(text.split()))
    return "".join(piece if piece.startswith("`") else piece.translate(_ESCAPES) for piece in pieces)
