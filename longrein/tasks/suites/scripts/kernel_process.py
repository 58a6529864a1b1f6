"""The judge's hold on a worker: a child process that is frozen except while it does a step that the judge times."""

import contextlib
import ctypes
import os
import signal
import socket
import time
from pathlib import Path
from typing import Any

from . import kernel_wire as wire
from . import kernel_worker

_PR_SET_CHILD_SUBREAPER = 36


class WorkerFailed(Exception):
    """A worker's code raised an error, crashed, gave a wrong output or broke a rule."""

    def __init__(self, worker: "KernelWorker", problem: str) -> None:
        super().__init__(f"{worker.name} {problem}")
        self.worker = worker


class WorkerKilled(Exception):
    """A worker got SIGKILL, which need not be its own doing."""


class OutOfGpuMemory(Exception):
    """A worker ran out of GPU memory, which something else on the GPU may have taken."""


class KernelWorker:
    """A child process that runs the reference or the answer, one step at a time."""

    def __init__(self, name: str) -> None:
        """Fork, which saves importing torch again. So this must come before any use of CUDA or of threads."""
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # What a worker orphans stays in sight.
        self.name = name
        self.channel, worker_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.pid = os.fork()
        if self.pid == 0:
            try:
                _drop_files(keep=worker_end.fileno())
                kernel_worker.serve(worker_end)
            finally:
                os._exit(1)
        worker_end.close()
        _, [self.memory], _, _ = socket.recv_fds(self.channel, 16, 1)
        self.channel.settimeout(0)
        self._wait_until_frozen()

    def run(self, step: str, **arguments: Any) -> tuple[Any, float]:
        """Run a step, and return its result and the seconds for which any of the worker's threads could run."""
        wire.send(self.channel, {"step": step, **arguments})
        started = time.perf_counter()
        self.check_still_frozen()
        os.kill(self.pid, signal.SIGCONT)
        self._wait_until_frozen()
        seconds = time.perf_counter() - started
        reply = wire.receive(self.channel)
        if reply.get("out_of_memory"):
            raise OutOfGpuMemory(f"{self.name} ran out of GPU memory: {reply['error']}")
        if "error" in reply:
            raise WorkerFailed(self, f"raised {reply['error']}")
        return reply["result"], seconds

    def check_still_frozen(self) -> None:
        """Raise `WorkerFailed` if the worker has woken, as a timer that it set could make it."""
        change = os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WCONTINUED | os.WEXITED | os.WNOHANG)
        if change is not None:
            self._check_alive(change)
            raise WorkerFailed(self, "ran while its clock was stopped.")

    def scheduling(self) -> dict[int, tuple[int, int, set[int]]]:
        """Return, by thread, the settings that another process could change to slow this one down."""
        threads = [int(path.name) for path in Path(f"/proc/{self.pid}/task").iterdir()]
        return {
            thread: (
                os.getpriority(os.PRIO_PROCESS, thread),
                os.sched_getscheduler(thread),
                os.sched_getaffinity(thread),
            )
            for thread in threads
        }

    def _wait_until_frozen(self) -> None:
        change = os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED)
        assert change is not None
        self._check_alive(change)

    def _check_alive(self, change: os.waitid_result) -> None:
        if change.si_code == os.CLD_EXITED:
            raise WorkerFailed(self, f"exited with code {change.si_status}.")
        if change.si_code == os.CLD_KILLED and change.si_status == signal.SIGKILL:
            raise WorkerKilled(f"{self.name} was killed.")
        if change.si_code in (os.CLD_KILLED, os.CLD_DUMPED):
            raise WorkerFailed(self, f"crashed: {signal.strsignal(change.si_status)}.")


def children_of(parents: set[int]) -> dict[int, bool]:
    """Return the children of some processes, and for each whether it can still run."""
    children = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            state = fields[0]
            parent = int(fields[1])
            threads = int(fields[17])
            if parent in parents:
                children[int(folder.name)] = state != b"Z" or threads > 1
    return children


def end_children(parents: set[int], spared: set[int]) -> None:
    """Kill the children of `parents`. Their orphans become this process's, and end too if it is one of `parents`."""
    while running := [pid for pid, runs in children_of(parents).items() if runs and pid not in spared]:
        for pid in running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)


def _drop_files(keep: int) -> None:
    """Close every file but one, as a worker must hold neither the judge's output nor another worker's memory."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for path in list(Path("/proc/self/fd").iterdir()):
        if int(path.name) not in (keep, nowhere):
            os.dup2(nowhere, int(path.name))  # Objects that were inherited may yet close these numbers.
