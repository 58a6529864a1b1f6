"""Where the paths that a run has stored lead, after its project was moved or copied.

A run stores absolute paths, and with them its own. A file that lay beside the run folder, or further up in the same
project, is looked for in the same place relative to where the folder is now.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_NAME = re.compile(r"(?P<before>@?)(?P<path>/.*?)(?P<after>(?<=\.py):\w+)?")
"""A path as a config has it: alone, as "file.py:attribute", or as "@file"."""
_INSIDE_SANDBOXES = ("workdir", "command", "paths", "keep", "logs", "write")
"""Keys whose paths are not the host's. So are those in a table of environment variables."""


@dataclass(frozen=True)
class Move:
    old: Path
    """Where a folder was when the paths were stored."""
    new: Path

    def applied(self, value: Any) -> Any:
        """A config's table or one of its values, with each path that has moved along with the folder replaced."""
        if isinstance(value, dict):
            return {key: self.applied(item) if _on_host(key, item) else item for key, item in value.items()}
        if isinstance(value, list):
            return [self.applied(item) for item in value]
        if self.old == self.new or not isinstance(value, str) or not (name := _NAME.fullmatch(value)):
            return value
        moved = self._counterpart(Path(name["path"]))
        return f"{name['before']}{moved}{name['after'] or ''}" if moved else value

    def is_same(self, held: object, given: object) -> bool:
        """Whether a setting that a command gives names what the run holds, to which this move has been applied."""
        if held in (given, self.applied(given)):
            return True
        if isinstance(held, list) and isinstance(given, list):
            return len(held) == len(given) and all(map(self.is_same, held, given))
        if isinstance(held, dict) and isinstance(given, dict):
            return held.keys() == given.keys() and all(self.is_same(held[key], given[key]) for key in held)
        old, new = (_NAME.fullmatch(value) if isinstance(value, str) else None for value in (held, given))
        # The project may have moved without its run folder.
        return bool(old and new and Path(old[0]).name == Path(new[0]).name and not Path(old["path"]).exists())

    def _counterpart(self, path: Path) -> Path | None:
        project = Path(os.path.commonpath([path, self.old]))
        place = self.old.relative_to(project).parts
        if project == project.parent or self.new.parts[len(self.new.parts) - len(place) :] != place:
            return None
        moved = [self.new, *self.new.parents][len(place)] / path.relative_to(project)
        if not os.path.exists(moved):  # noqa: PTH110  # Unlike `Path.exists`, it takes any text.
            return None
        if path == project and place and path.exists():  # Some folder is above the run, even if that was copied alone.
            others = (each.name for each in path.glob("*") if each.name != place[0])
            return moved if any((moved / name).exists() for name in others) else None
        return moved


def host_paths(value: Any) -> Iterator[str]:
    """The values in a config's table that name a file or folder of this machine."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if _on_host(key, item)]
    if isinstance(value, list):
        for item in value:
            yield from host_paths(item)
    elif isinstance(value, str) and _NAME.fullmatch(value):
        yield value


def _on_host(key: str, value: object) -> bool:
    return key not in _INSIDE_SANDBOXES and not (key == "env" and isinstance(value, dict))
