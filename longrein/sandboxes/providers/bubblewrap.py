"""Sandboxes on bubblewrap: the host's programs, read-only, with no daemon."""

import asyncio
import os
import secrets
import shutil
import subprocess
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from longrein.sandboxes.base import Box, Sandboxes
from longrein.sandboxes.sandbox import Running
from longrein.sandboxes.spec import SandboxSpec
from longrein.types.errors import Fault, LongreinError

_HOST_PATHS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_TO_BECOME_A_USER = ("CAP_SETUID", "CAP_SETGID", "CAP_CHOWN")
_HOME = "/home/agent"
_ENV = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": _HOME, "USER": "agent", "LANG": "C.UTF-8"}


class BubblewrapSandboxes(Sandboxes):
    host_folders = _HOST_PATHS

    async def prepare(self, specs: Collection[SandboxSpec]) -> Sandboxes:
        if self.agent_network or self.verifier_network:
            raise LongreinError('Only `[sandbox] kind = "docker"` can give a sandbox a network.')
        if any(spec.user or spec.cpus for spec in specs if not spec.image):
            raise LongreinError('A task names a user or a number of CPUs, which needs `[sandbox] kind = "docker"`.')
        if image := next((spec.image for spec in specs if spec.image), None):
            raise LongreinError(f'A task needs the image {image}, and only `[sandbox] kind = "docker"` runs images.')
        if shutil.which("bwrap") is None:
            raise LongreinError("bubblewrap is not installed. Run `sudo apt-get install bubblewrap`, or use Docker.")
        return await super().prepare(specs)

    @asynccontextmanager
    async def start(self, box: Box) -> AsyncIterator[Running]:
        log = box.scratch / "log"
        try:
            with log.open("wb") as output:
                process = await asyncio.create_subprocess_exec(
                    *self._command(box),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
        except OSError as error:
            raise Fault(f"Cannot start bubblewrap: {error}") from error
        try:
            yield _Running(process, log)
        finally:
            try:
                async with asyncio.timeout(2):
                    await process.wait()  # The supervisor exits when we hang up.
            except TimeoutError:
                pass
            finally:
                if process.returncode is None:
                    process.kill()

    def _command(self, box: Box) -> list[str]:
        command = ["bwrap", "--die-with-parent", "--new-session", "--as-pid-1", "--clearenv", "--cap-drop", "ALL"]
        command += ["--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--hostname", "sandbox"]
        # The process limit is counted for each user in each user namespace, and never binds root. So under root
        # the sandbox becomes a user of its own, and under anyone else it gets a namespace of its own.
        uid = 2**30 + secrets.randbelow(2**30) if os.geteuid() == 0 else None
        command += [word for right in _TO_BECOME_A_USER for word in ("--cap-add", right)] if uid else ["--unshare-user"]
        for path in map(Path, _HOST_PATHS):
            if path.is_symlink():
                command += ["--symlink", str(path.readlink()), str(path)]
            elif path.exists():
                command += _mount("--ro-bind", str(path), str(path))
        for name, text in _etc_files(uid or os.geteuid()).items():
            (box.scratch / name).write_text(text)
            (box.scratch / name).chmod(0o644)
            command += _mount("--ro-bind", str(box.scratch / name), f"/etc/{name}")
        command += ["--proc", "/proc", "--dev", "/dev"]
        for device in Path("/dev").glob("nvidia*") if box.spec.gpus else ():
            command += ["--dev-bind", str(device), str(device)]
        memory, disk = ((limit or 0) * 2**20 for limit in (box.spec.memory_mb, box.spec.disk_mb))
        writable = list(dict.fromkeys(["/tmp", "/dev/shm", _HOME, box.spec.workdir or self.workdir]))
        for folder in writable:
            command += _mount("--size", str(min(memory, disk)), "--perms", "0777", "--tmpfs", folder)
        for inside, outside in box.mounts.items():
            command += _mount("--ro-bind", str(outside), inside)
        command += ["--remount-ro", "/dev", "--remount-ro", "/"]
        for name, value in _ENV.items():
            command += ["--setenv", name, value]
        return command + box.command(uid=uid, processes=self.processes, memory=memory, memory_folders=writable)


def _mount(*arguments: str) -> list[str]:
    """Makes the target's parents first, since bubblewrap would let only their owner through."""
    return ["--perms", "0755", "--dir", str(Path(arguments[-1]).parent), *arguments]


def _etc_files(uid: int) -> dict[str, str]:
    return {
        "passwd": f"agent:x:{uid}:{uid}::{_HOME}:/bin/sh\n",
        "group": f"agent:x:{uid}:\n",
        "hosts": "127.0.0.1 localhost sandbox\n",
    }


@dataclass(frozen=True)
class _Running(Running):
    process: asyncio.subprocess.Process
    log: Path

    async def last_words(self) -> str | None:
        if self.process.returncode is None:
            return None
        words = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
        if "namespace" in words or "uid map" in words or "RTM_NEWADDR" in words:
            words += ' (bubblewrap needs the right to make namespaces: allow that, or set kind = "docker")'
        return words
