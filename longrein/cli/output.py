"""The small pieces of formatting that several commands use."""

import json
from pathlib import Path
from typing import Any


def print_json(value: Any) -> None:
    """Print a command's result as one line of JSON."""
    print(json.dumps(value, default=str))


def short(path: Path) -> Path:
    """Return a path as seen from the current folder, if it lies in that."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def counted(count: float, noun: str) -> str:
    """Format a count with its noun, such as "1 task" or "1,024 tasks"."""
    return f"1 {noun}" if count == 1 else f"{count:,.0f} {noun}s"
