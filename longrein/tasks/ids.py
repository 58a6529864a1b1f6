"""The task ids that `include` and `exclude` name."""

import dataclasses
import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ValidationInfo

from longrein.config.base import NamesFile, folder_of
from longrein.runtime.files import read_text


def _anchor_files(entries: Any, info: ValidationInfo) -> Any:
    """Make each "@FILE" absolute, so that a stored config means the same in any folder."""
    if isinstance(entries, str):
        entries = [entries]
    if not isinstance(entries, list | tuple):
        return entries
    anchored = []
    for entry in entries:
        if isinstance(entry, str) and entry.startswith("@"):
            path = folder_of(entry, info) / Path(entry.removeprefix("@")).expanduser()
            anchored.append(f"@{path.resolve()}")
        else:
            anchored.append(entry)
    return anchored


IdEntries = Annotated[NamesFile[list[str]], BeforeValidator(_anchor_files)]
"""A list of which each entry is a glob pattern, or "@FILE" for a file with one exact id on each line."""


@dataclass(frozen=True, kw_only=True)
class IdSet:
    """The ids that match some glob patterns, or that some files list."""

    patterns: tuple[str, ...] = ()
    listed: frozenset[str] = frozenset()

    @classmethod
    def read(cls, entries: Sequence[str]) -> Self:
        """Make the set from the entries of `include` or `exclude`, reading the files that they name."""
        patterns = []
        listed = set()
        for entry in entries:
            if entry.startswith("@"):
                lines = read_text(Path(entry.removeprefix("@")), "file of task ids").split("\n")
                listed.update(lines)
                listed.update(line.strip() for line in lines)
            else:
                patterns.append(entry)
        return cls(patterns=tuple(patterns), listed=frozenset(listed - {""}))

    def __contains__(self, task_id: str) -> bool:
        if task_id in self.listed:
            return True
        return bool(self.patterns) and any(fnmatch.fnmatchcase(task_id, pattern) for pattern in self.patterns)

    def under(self, prefix: str) -> Self:
        """Return the set for a suite whose ids get `prefix` later, which a file may list in either form."""
        return dataclasses.replace(self, listed=self.listed | {task_id.removeprefix(prefix) for task_id in self.listed})
