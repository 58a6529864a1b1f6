"""Delivering the supervisor and the bundles over the byte stream, for providers that cannot mount host folders."""

import asyncio
import hashlib
import shlex
import tarfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from filelock import FileLock

from longrein.runtime.files import atomically, cache_folder
from longrein.sandboxes.base import SandboxHandle, SandboxLaunch
from longrein.sandboxes.bundles import BUNDLES_ROOT

_CHUNK_BYTES = 2**20


@dataclass(frozen=True, kw_only=True)
class SandboxUpload:
    """A sandbox's bundles as one tar archive, to be unpacked at the far end before the supervisor starts.

    The provider has `unpack_command` run on the stream first, and calls `send`. The files must then become a read-only
    mount, or the supervisor refuses to start. A provider with its own way to copy a file can take `archive` instead.
    """

    archive: Path
    """The tar file on the host. Its members are relative to `/opt/longrein`, and its name is a digest of them."""

    @classmethod
    async def of(cls, launch: SandboxLaunch) -> "SandboxUpload":
        """Pack a launch's bundles, unless the cache has that archive already."""
        return cls(archive=await asyncio.to_thread(_cached_archive, launch.bundles))

    def unpack_command(self, folder: str = BUNDLES_ROOT) -> str:
        """Give a shell command that unpacks the archive from its standard input into a folder, and reads no further."""
        quoted = shlex.quote(folder)
        return f"mkdir -p {quoted} && head -c {self.archive.stat().st_size} | tar -x -o -C {quoted}"

    async def send(self, handle: SandboxHandle) -> None:
        """Write the archive to the stream."""
        # If the far end has failed, the handle's `exit_output` will say why. uvloop raises RuntimeError for that.
        with self.archive.open("rb") as file, suppress(ConnectionError, RuntimeError):
            while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
                await handle.send(chunk)


def _cached_archive(bundles: Mapping[str, Path]) -> Path:
    names = sorted(folder.name for folder in bundles.values())
    digest = hashlib.sha256(repr(names).encode()).hexdigest()
    archive = cache_folder() / "bundles" / f"upload-{digest[:12]}.tar"
    with FileLock(archive.with_suffix(".lock")):
        if not archive.exists():
            with atomically(archive) as draft, tarfile.open(draft, "w", format=tarfile.GNU_FORMAT) as tar:
                for inside, folder in bundles.items():
                    tar.add(folder, str(PurePosixPath(inside).relative_to(BUNDLES_ROOT)))
    return archive
