"""Child processes that never outlive their owner."""

import asyncio
import ctypes
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import Any

from longrein.redaction.key_patterns import HIDDEN
from longrein.redaction.masking import masked, masked_bytes
from longrein.runtime import tethered
from longrein.runtime.accelerator import installed_accelerator, listed_devices, with_devices
from longrein.types.errors import LongreinError, ProcessLost, first_cause

_LONGEST_LINE = 2**20
_LAST_OUTPUT_SECONDS = 1
"""How long to wait for the rest of a process's output, which its children may hold open after it has gone."""
_MALLOC_ON_A_CPU = {
    # Tensors come from one heap of huge pages that never shrinks, so only the first pass has page faults.
    "mmap_max": 0,
    "arena_max": 1,
    "trim_threshold": 2**50,
    "hugetlb": 1,
    # The scrap that aligning a tensor leaves beside it is not cached. It would keep the gap from fitting the next.
    "tcache_count": 0,
    "mxfast": 0,
}
"""Settings with which glibc's allocator reuses the memory of freed tensors, as torch's own does on a GPU."""


@asynccontextmanager
async def background_task(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run the work in a task for the length of the block, which fails if the work does."""
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(work)
        yield
        task.cancel()


async def capture_error(work: Coroutine[Any, Any, None]) -> LongreinError | None:
    """Run work that may be tried again, and return the `LongreinError` that ended it, if one did.

    The work gets a task of its own, so that its failure cannot swallow the caller's cancellation.
    """
    task = asyncio.create_task(work)
    try:
        await asyncio.wait([task])
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
    error = task.exception()
    if error is None:
        return None
    cause = first_cause(error)
    if isinstance(cause, LongreinError):
        return cause
    raise error


@asynccontextmanager
async def child_process(
    name: str,
    command: Sequence[str],
    log: Path,
    env: Mapping[str, str],
    pass_fds: Sequence[int] = (),
) -> AsyncIterator[None]:
    """Run a command for the length of the block, with its output in `log`.

    If it exits by itself, the block fails with `ProcessLost`, which quotes the end of the log. `name` is what that
    message calls it, and `env` is added to this process's environment. It may list devices under any kind's variable.
    """
    devices = listed_devices(env)
    if devices is not None:
        env = with_devices(env, devices)
    log.parent.mkdir(parents=True, exist_ok=True)
    log.touch(0o600)
    start = log.stat().st_size
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", tethered.__file__, str(os.getpid()), *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, **env},
        pass_fds=pass_fds,
        start_new_session=True,  # Or Ctrl-C would reach it first.
    )
    copying = threading.Thread(target=_copy_without_keys, args=(process.stdout, log), name=name, daemon=True)
    copying.start()

    async def watch() -> None:
        while (code := process.poll()) is None:
            await asyncio.sleep(0.2)
        await asyncio.to_thread(copying.join, _LAST_OUTPUT_SECONDS)
        how = f"exited with code {code}" if code >= 0 else f"was killed by {signal.Signals(-code).name}"
        hint = " (out of memory?)" if code == -signal.SIGKILL else ""
        raise ProcessLost(f"The {name} {how}{hint}. The end of {log}:\n{_last_lines(log, start)}")

    try:
        async with background_task(watch()):
            yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        copying.join(_LAST_OUTPUT_SECONDS)


def _copy_without_keys(output: BufferedReader, log: Path) -> None:
    """Copy a process's output to its log, with keys masked. SGLang, for one, prints its keys as it starts.

    Whole lines are copied, so that no key is cut in two.
    """

    def append(data: bytes) -> None:
        with suppress(OSError), log.open("ab") as file:  # A full disk must not leave the process waiting to print.
            file.write(masked_bytes(data))

    with output:
        waiting = b""
        while block := output.read1(_LONGEST_LINE):
            waiting += block
            last_line_end = max(waiting.rfind(b"\n"), waiting.rfind(b"\r")) + 1
            end = len(waiting) if len(waiting) > _LONGEST_LINE else last_line_end
            append(waiting[:end])
            waiting = waiting[end:]
        append(waiting)


def hide_own_arguments() -> None:
    """Blank the keys in this process's command line, which other users, Ray's dashboard and W&B can read."""
    sys.argv[:] = map(masked, sys.argv)
    if sys.platform != "linux":
        return
    given = Path("/proc/self/cmdline").read_bytes()
    hidden = b"\0".join(_blanked(argument) for argument in given.split(b"\0"))
    fields_after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    start, end = map(int, fields_after_name[45:47])  # These are arg_start and arg_end in proc(5).
    if hidden != given and end - start == len(given):
        ctypes.memmove(start, hidden, len(given))


def _blanked(argument: bytes) -> bytes:
    """Return an argument of the same length, with stars from its first key on."""
    before_key, stand_in, _ = masked_bytes(argument).partition(HIDDEN.encode())
    return before_key.ljust(len(argument), b"*") if stand_in else argument


def allow_many_files() -> None:
    """Raise the limit on open files, since each open call takes two sockets and a shell often allows only 1,024."""
    with suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        limit = min(hard_limit, 2**20)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))


def torch_environment(sharers: int) -> dict[str, str]:
    """Return variables for one of `sharers` torch processes that compute at once. What the user has set is kept."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    wanted = {"OMP_NUM_THREADS": str(max(1, cores // sharers))}  # Idle OpenMP threads spin, so the cores are split.
    if installed_accelerator() is None:
        wanted["GLIBC_TUNABLES"] = ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC_ON_A_CPU.items())
    else:
        wanted["THP_MEM_ALLOC_ENABLE"] = "1"  # Huge pages spare most page faults on the host's large tensors.
    return {name: os.environ.get(name, value) for name, value in wanted.items()}


def _last_lines(log: Path, start: int) -> str:
    with log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - 4000))
        lines = file.read().decode(errors="replace").strip().splitlines()
    frames = [index for index, line in enumerate(lines) if line.startswith((" ", "Traceback"))]
    if frames:  # Keep what was raised, and leave the frames in the log.
        lines = lines[frames[-1] + 1 :] or lines
    lines = [line.removeprefix(f"{LongreinError.__module__}.LongreinError: ") for line in lines]
    return "\n".join(f"  {line}" for line in lines[-5:] or ["It is empty, as it would be if its disk is full."])
