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

_PATH_VALUE = re.compile(r"(?P<before>@?)(?P<path>/.*?)(?P<after>(?<=\.py):\w+)?")
"""A path as a config has it: alone, as "file.py:attribute", or as "@file"."""
_INSIDE_SANDBOXES = ("workdir", "command", "paths", "keep", "logs", "write")
"""Keys whose paths are not the host's. So are those in a table of environment variables.

The fields' types cannot say this, as a stored table has to be moved before its plugins' files can be found.
"""


@dataclass(frozen=True)
class Move:
    """The move of a run folder, from which the new places of its project's files follow."""

    old: Path
    """Where the folder was when the paths were stored."""
    new: Path
    """Where it is now."""

    def applied(self, value: Any) -> Any:
        """Return a config's table or one of its values, with each path that has moved with the folder replaced."""
        if isinstance(value, dict):
            return {key: self.applied(item) if _on_host(key, item) else item for key, item in value.items()}
        if isinstance(value, list):
            return [self.applied(item) for item in value]
        match = _match_path(value)
        if match is None or self.old == self.new:
            return value
        moved = self._counterpart(Path(match["path"]))
        return f"{match['before']}{moved}{match['after'] or ''}" if moved else value

    def is_same(self, held: object, given: object) -> bool:
        """Return whether a setting that a command gives names what the run holds, which has this move applied."""
        if held in (given, self.applied(given)):
            return True
        if isinstance(held, list) and isinstance(given, list):
            return len(held) == len(given) and all(map(self.is_same, held, given))
        if isinstance(held, dict) and isinstance(given, dict):
            return held.keys() == given.keys() and all(self.is_same(held[key], given[key]) for key in held)
        old = _match_path(held)
        new = _match_path(given)
        if old is None or new is None:
            return False
        # The project may have moved without its run folder.
        return Path(old[0]).name == Path(new[0]).name and not Path(old["path"]).exists()

    def _counterpart(self, path: Path) -> Path | None:
        """Return the file that lies relative to the new folder as `path` did to the old one, if there is one."""
        old_project = Path(os.path.commonpath([path, self.old]))
        if old_project == old_project.parent:
            return None
        run_in_project = self.old.relative_to(old_project).parts
        depth = len(run_in_project)
        if self.new.parts[len(self.new.parts) - depth :] != run_in_project:
            return None
        new_project = [self.new, *self.new.parents][depth]
        moved = new_project / path.relative_to(old_project)
        if not os.path.exists(moved):  # noqa: PTH110  # Unlike `Path.exists`, it takes any text.
            return None
        if path == old_project and run_in_project and path.exists():
            # Some folder is above the run even if the run was copied alone, so another of its files must be there too.
            siblings = (child.name for child in path.glob("*") if child.name != run_in_project[0])
            return moved if any((moved / name).exists() for name in siblings) else None
        return moved


def host_paths(value: Any) -> Iterator[str]:
    """Yield the values in a config's table that name a file or folder of this machine."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if _on_host(key, item)]
    if isinstance(value, list):
        for item in value:
            yield from host_paths(item)
    elif _match_path(value):
        yield value


def _match_path(value: object) -> re.Match[str] | None:
    return _PATH_VALUE.fullmatch(value) if isinstance(value, str) else None


def _on_host(key: str, value: object) -> bool:
    is_environment = key == "env" and isinstance(value, dict)
    return key not in _INSIDE_SANDBOXES and not is_environment
