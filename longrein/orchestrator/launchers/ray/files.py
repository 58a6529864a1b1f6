"""What each node is sent: the files that the config names, which only the controller's machine may have."""

import hashlib
import io
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from filelock import FileLock

from longrein.redaction.masking import Secret, known_secrets, shown_texts
from longrein.runtime.files import atomically
from longrein.types.errors import LongreinError

_NAMING_FILES = {"kind", "preset", "source", "env", "function", "files"}


@dataclass(frozen=True)
class FileBundle:
    run_name: str
    """The same at each resume, and for no other run."""
    paths: tuple[str, ...]
    archive: bytes
    secrets: tuple[Secret, ...]
    """The keys that the controller knows, which no node may store or log either."""
    shown: tuple[str, ...]

    @classmethod
    def pack(cls, run_name: str, table: dict[str, Any]) -> Self:
        """A file goes with the Python files beside it, as those may be its verifiers or its imports."""
        named = set(_paths_in(table))
        paths = sorted(named.union(*(path.parent.glob("*.py") for path in named if path.is_file())))
        try:
            with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", dereference=True) as archive:
                for path in paths:
                    archive.add(path)
        except OSError as error:
            raise LongreinError(f"Cannot send {error.filename} to the cluster: {error.strerror}.") from error
        return cls(run_name, tuple(map(str, paths)), buffer.getvalue(), known_secrets(), shown_texts())

    def unpack(self, folder: Path) -> Path:
        """Once on each node."""
        copies = folder / f"files-{hashlib.sha256(self.archive).hexdigest()[:12]}"
        with FileLock(folder / "files.lock"):
            if not copies.exists():
                with atomically(copies) as draft, tarfile.open(fileobj=io.BytesIO(self.archive)) as archive:
                    draft.mkdir()
                    archive.extractall(draft, filter="data")
        return copies

    def moved(self, value: Any, copies: Path) -> Any:
        """A config's table, with its paths leading to the copies."""
        if isinstance(value, dict):
            return {key: self.moved(item, copies) for key, item in value.items()}
        if isinstance(value, list):
            return [self.moved(item, copies) for item in value]
        if not isinstance(value, str) or not any(map(_path_of(value).is_relative_to, self.paths)):
            return value
        return f"@{copies}{value.removeprefix('@')}" if value.startswith("@") else f"{copies}{value}"


def _paths_in(value: Any, key: str = "") -> Iterator[Path]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _paths_in(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _paths_in(item, key)
    elif isinstance(value, str):
        is_file_of_ids = key in ("include", "exclude") and value.startswith("@/")
        if is_file_of_ids or (key in _NAMING_FILES and value.startswith("/")):
            yield _path_of(value)


def _path_of(name: str) -> Path:
    source = name.rpartition(":")[0]
    return Path(source if source.endswith(".py") else name.removeprefix("@"))
