"""Finding runs, and telling when they change."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from longrein.runtime.run_folder import RunFolder
from longrein.types.errors import LongreinError, RequestError

_RECORDS = ("run.json", "evals/*/run.json")


class RunFinder:
    """The runs under some paths, each of which is a run or a folder of runs. Runs that begin later are found too."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100  # A link keeps its name.
        for given, path in zip(paths, self._paths, strict=True):
            if not path.is_dir():
                raise LongreinError(f"There is no folder {given}. Give a run's folder, or a folder of runs.")
            if not _runs_under(path):
                raise LongreinError(
                    f"{given} has no run.json, and nor has any folder in it. Give the run_dir of a run."
                )
        self._base = os.path.commonpath([path.parent if _runs_at(path) else path for path in self._paths])
        self._runs: dict[str, RunFolder] = {}

    def find(self) -> dict[str, RunFolder]:
        """Look for runs again, and return them by name. A name is a path from the folder that holds them all."""
        runs = {}
        for path in self._paths:
            for folder in _runs_under(path):
                runs[str(folder.relative_to(self._base))] = RunFolder(folder)
        self._runs = runs
        return runs

    def named(self, name: str) -> RunFolder:
        """Return the run with this name, or refuse the request."""
        run = self._runs.get(name) or self.find().get(name)
        if run is None:
            raise RequestError(f"There is no run {name!r} in the folders that this viewer was given.", status=404)
        return run


def change_status(name: str, run: RunFolder) -> dict[str, Any]:
    """Say whether a run is live, and when it was last written to. This is cheap enough to ask every few seconds.

    `changed` tells the page when to read the run again, and `stepped` when to read its metrics again.
    """
    shards = [path for path in run.trajectories.glob("*.sqlite*") if not path.name.endswith("-shm")]
    files = [run.record_file, run.config, run.metrics, run.timeline, *shards]  # Readers touch a shard's -shm file.
    changed = max(written_at(path) for path in files)
    return {"name": name, "live": _is_live(run), "changed": changed, "stepped": written_at(run.metrics)}


def written_at(path: Path) -> float:
    """Return when a file was last written, in seconds since the epoch, or 0 if it is missing or empty."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return 0.0
    return status.st_mtime if status.st_size else 0.0


def frozen_policies(run: RunFolder) -> set[str]:
    """Return the names of the run's policies that are served and not trained."""
    return {name for name, table in run.settings().get("policies", {}).items() if table.get("frozen")}


def _runs_at(path: Path) -> list[Path]:
    """List the run whose folder this is, and its evaluations."""
    return [record.parent for pattern in _RECORDS for record in sorted(path.glob(pattern))]


def _runs_under(path: Path) -> list[Path]:
    """List the runs at this folder, or if there are none, those at the folders in it."""
    return _runs_at(path) or [run for folder in sorted(path.glob("*/")) for run in _runs_at(folder)]


def _is_live(run: RunFolder) -> bool:
    """Return whether a command holds the run's lock.

    `kill -9` leaves the scratch folder behind. Trying the lock could turn a command away, so Linux is asked.
    """
    if not run.scratch.exists():
        return False
    try:
        return f":{(run.path / '.lock').stat().st_ino} " in Path("/proc/locks").read_text()
    except OSError:
        return False
