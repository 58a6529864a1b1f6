"""The host's memory: how much there is, and files that lie in it."""

import ctypes
import os
import sys
from pathlib import Path
from typing import BinaryIO

import psutil

HAS_MEMORY_FILES = sys.platform == "linux"
_CGROUP = Path("/sys/fs/cgroup")
_MFD_CLOEXEC = 1


def total_memory() -> int:
    """Return the bytes of the machine's memory, or its container's limit if that is less."""
    memory: int = psutil.virtual_memory().total
    return min(memory, _container_limit() or memory)


def available_memory() -> int:
    """Return the bytes that can still be taken without swapping, or passing the container's limit."""
    available: int = psutil.virtual_memory().available
    limit = _container_limit()
    if limit is None:
        return available
    usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
    return min(available, limit - int(usage["anon"]) - int(usage["shmem"]))


def can_spare(size: int) -> bool:
    """Say whether so many bytes can be taken for something that is merely faster in memory.

    A quarter of the memory must stay free for the rest of a run. For a small size, eight times as much is enough.
    """
    return available_memory() - size >= min(total_memory() // 4, 8 * size)


def create_memory_file(path: Path) -> BinaryIO:
    """Create a file in memory that this user's other processes can open as `path`, until it is closed.

    Unlike a file in /dev/shm, it is freed however this process ends, and a container sets no small limit on it.
    """
    libc = ctypes.CDLL(None, use_errno=True)  # Portable builds of Python lack `os.memfd_create`.
    descriptor = libc.memfd_create(b"longrein", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    file = os.fdopen(descriptor, "r+b")
    path.symlink_to(Path("/proc/self").resolve() / "fd" / str(descriptor))
    return file


def _container_limit() -> int | None:
    limit_file = _CGROUP / "memory.max"
    if not limit_file.exists():
        return None
    limit = limit_file.read_text().strip()
    return int(limit) if limit.isdecimal() else None
