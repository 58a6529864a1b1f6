"""Finding runs, and telling when they change."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from longrein.runtime.run_folder import RunFolder
from longrein.types.errors import LongreinError, RequestError

_RECORDS = ("run.json", "evals/*/run.json")


class Runs:
    """Each path is a run or a folder of runs. Those that begin later are found too."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100  # A link keeps its name.
        for given, path in zip(paths, self._paths, strict=True):
            if not path.is_dir():
                raise LongreinError(f"There is no folder {given}. Give a run's folder, or a folder of runs.")
            if not _runs_in(path):
                raise LongreinError(
                    f"{given} has no run.json, and nor has any folder in it. Give the run_dir of a run."
                )
        self._base = os.path.commonpath([path.parent if _own_runs(path) else path for path in self._paths])
        self._found: dict[str, RunFolder] = {}

    def find(self) -> dict[str, RunFolder]:
        folders = (folder for path in self._paths for folder in _runs_in(path))
        self._found = {str(folder.relative_to(self._base)): RunFolder(folder) for folder in folders}
        return self._found

    def named(self, name: str) -> RunFolder:
        if run := self._found.get(name) or self.find().get(name):
            return run
        raise RequestError(f"There is no run {name!r} in the folders that this viewer was given.", status=404)


def state(name: str, run: RunFolder) -> dict[str, Any]:
    """Cheap enough to ask for every few seconds. `changed` tells when to ask for more, and `stepped` for metrics."""
    shards = [path for path in run.trajectories.glob("*.sqlite*") if not path.name.endswith("-shm")]
    files = [run.record_file, run.config, run.metrics, run.timeline, *shards]  # Readers touch a shard's -shm file.
    changed = max(map(written_at, files))
    return {"name": name, "live": _is_live(run), "changed": changed, "stepped": written_at(run.metrics)}


def written_at(path: Path) -> float:
    """In seconds since the epoch, or 0 for a file that is missing or empty."""
    with suppress(FileNotFoundError):
        if (status := path.stat()).st_size:
            return status.st_mtime
    return 0.0


def frozen_policies(run: RunFolder) -> set[str]:
    return {name for name, table in run.settings().get("policies", {}).items() if table.get("frozen")}


def _own_runs(path: Path) -> list[Path]:
    return [record.parent for pattern in _RECORDS for record in sorted(path.glob(pattern))]


def _runs_in(path: Path) -> list[Path]:
    return _own_runs(path) or [run for folder in sorted(path.glob("*/")) for run in _own_runs(folder)]


def _is_live(run: RunFolder) -> bool:
    """`kill -9` leaves the scratch folder. Trying the lock could turn a command away, so we ask Linux about it."""
    if not run.scratch.exists():
        return False
    try:
        return f":{(run.path / '.lock').stat().st_ino} " in Path("/proc/locks").read_text()
    except OSError:
        return False
