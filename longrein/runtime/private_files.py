"""The files that no sandbox may see: a run's tasks, verifiers, config, keys and run folder."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

_PRIVATE_NAMES = (".git", ".env", ".env.*", ".envrc", "__pycache__")
"""Git and Python keep copies of tasks and verifiers, and the others are where people keep keys."""
_RUN_FOLDER_FILES = ("run.json", "admin.key")
_RUN_CONFIG = re.compile(rb"^(run_dir\s*=|\[(eval\.)?tasks[.\]])", re.MULTILINE)


def looks_private(path: Path) -> bool:
    """Return whether a path is private whichever run it belongs to, as a run folder or a `.env` file is."""
    if any(path.match(pattern) for pattern in _PRIVATE_NAMES):
        return True
    if path.is_dir():
        return any(os.path.lexists(path / name) for name in _RUN_FOLDER_FILES) or (path / "evals/001").is_dir()
    return path.suffix == ".toml" and path.is_file() and _RUN_CONFIG.search(path.read_bytes()) is not None


def files_under(path: Path, private: Collection[Path] = ()) -> list[Path]:
    """Return the file at `path`, or the files in that folder that are not private."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    files = []
    for child in sorted(path.iterdir()):
        target = child.resolve()
        is_private = looks_private(child) or any(place in private for place in (target, *target.parents))
        if not is_private and not (child.is_symlink() and child.is_dir()):
            files += files_under(child, private)
    return files


def private_in(folder: Path, private: Iterable[Path]) -> list[Path]:
    """Return the private paths under a folder, with what looks private on the way to them. None is inside another."""
    hidden = set()
    for path in private:
        if folder not in path.parents:
            continue
        hidden.add(path)
        for parent in path.parents:
            if parent.is_relative_to(folder) and parent.is_dir():
                hidden.update(child for child in parent.iterdir() if not child.is_symlink() and looks_private(child))
    return sorted(path for path in hidden if not hidden.intersection(path.parents))
