"""A running sandbox, from the host's side. Every backend gives one of these."""

import asyncio
import base64
import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import msgspec

from longrein.runtime.clock import PausedSeconds, done_within
from longrein.sandboxes.bundles import Bundle
from longrein.sandboxes.spec import SandboxSpec
from longrein.types.errors import Fault, LongreinError

ANSWER_SECONDS = 120
"""How long the supervisor may take over anything but a command."""
DISK_CHECK_SECONDS = 1
ARGUMENT_BYTES = 128 * 1024
CONTROL_MOUNT = "/opt/longrein/control"


class CommandResult(msgspec.Struct, frozen=True):
    exit_code: int
    stdout: str
    stderr: str
    limit: Literal["time", "memory", "disk"] | None = None
    """The limit that ended it, and with it every process in the sandbox."""

    @property
    def succeeded(self) -> bool:
        return self.exit_code == 0 and self.limit is None

    @property
    def output(self) -> str:
        return self.stdout + self.stderr + (f"\n[ended by its {self.limit} limit]" if self.limit else "")


class Executable(bytes):
    """A file's content, to be written with the right to run it."""


class SandboxError(LongreinError):
    """Something that what ran in the sandbox can bring about, such as a full disk or a missing file."""


@contextmanager
def our_doing(problem: str) -> Iterator[None]:
    """For work in a sandbox that no agent has touched, where whatever goes wrong is a fault."""
    try:
        yield
    except SandboxError as error:
        raise Fault(f"{problem}: {error}") from error


def argument_problem(text: str) -> str | None:
    """Why Linux would not take this as a program's argument or variable, if it would not."""
    if "\0" in text:
        return "has a NUL character, which no program's argument can hold"
    if len(text) * 4 >= ARGUMENT_BYTES and len(text.encode(errors="replace")) >= ARGUMENT_BYTES:
        return f"is over the {ARGUMENT_BYTES >> 10} KiB that a program's argument can hold"
    return None


class Running(ABC):
    """What only the backend knows of a sandbox."""

    @abstractmethod
    async def last_words(self) -> str | None:
        """What process 1 printed, or None if it still runs."""

    async def out_of_memory(self) -> bool:
        """Whether the kernel ended a process for the sandbox's memory limit."""
        return False

    async def over_disk(self) -> bool:
        return False

    async def set_network(self, on: bool) -> None:
        raise Fault("This kind of sandbox cannot have a network.")


class Sandbox:
    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        running: Running,
        spec: SandboxSpec,
        env: dict[str, str],
        port: int,
        bundles: Collection[Bundle],
        control_folder: Path,
    ) -> None:
        self.spec = spec
        self.bundles = bundles
        self.control_folder = control_folder
        """On the host. The sandbox sees it at `CONTROL_MOUNT`."""
        self.gateway_url = f"http://127.0.0.1:{port}"
        """The gateway's model routes, as seen from inside."""
        self.env = env
        """The image's environment, which every command gets."""
        self._reader = reader
        self._writer = writer
        self._running = running
        self._online = False
        self._lock = asyncio.Lock()

    async def run(
        self,
        command: Sequence[str],
        *,
        timeout: float,
        env: Mapping[str, str] | None = None,
        stdin: str = "",
        user: str | None = None,
        paused_seconds: PausedSeconds | None = None,
    ) -> CommandResult:
        """Runs a command in the work folder. `paused_seconds` gives the seconds that do not count against `timeout`."""
        async with self._lock:
            env = {**self.env, **(env or {})}
            answer = asyncio.ensure_future(self._ask("run", command=list(command), env=env, stdin=stdin, user=user))
            disk = asyncio.ensure_future(self._watch_disk())
            try:
                if not await done_within(answer, timeout, paused_seconds):
                    self._writer.write(b"\n")
                result = await self._in_time(answer)
                if result.get("limit") and disk.done() and disk.result():
                    result["limit"] = "disk"
            finally:
                answer.cancel()
                disk.cancel()
        if result.get("killed_from_outside"):
            # Under cgroup 2, Docker also reports the host's lack of memory as the container's. The cgroup knows better.
            if result["times_out_of_memory"] == 0 or not await self._running.out_of_memory():
                raise Fault(f"{command[0]} was killed from outside its sandbox, as by the host's lack of memory.")
            result["limit"] = "memory"
            await self.end_processes()
        return msgspec.convert(result, CommandResult)

    async def write(self, files: Mapping[str, str | bytes], *, user: str | None = None) -> None:
        """Paths are relative to the work folder. A file that starts with `#!` is made executable."""
        encoded = {
            path: (
                base64.b64encode(data.encode() if isinstance(data, str) else data).decode(),
                isinstance(data, Executable),
            )
            for path, data in files.items()
        }
        await self.request("write", files=encoded, user=user)

    async def read(self, path: str) -> bytes:
        return base64.b64decode((await self.request("read", path=path))["data"])

    async def collect(self, paths: Sequence[str], exclude: Collection[str] = ()) -> dict[str, bytes]:
        """The regular files at or under some paths, ready for another sandbox's `write`."""
        files = (await self.request("collect", paths=list(paths), exclude=list(exclude)))["files"]
        return {path: (Executable if runs else bytes)(base64.b64decode(data)) for path, (data, runs) in files.items()}

    async def read_logs(self, patterns: Sequence[str]) -> dict[str, str]:
        """The start and the end of the first few files that match."""
        return dict((await self.request("logs", patterns=list(patterns), user=self.spec.user))["texts"])

    async def clear(self, folders: Sequence[str]) -> None:
        """Makes each an empty folder that anyone may write to."""
        await self.request("clear", folders=list(folders))

    async def end_processes(self) -> None:
        await self.request("end_processes")

    async def enter_phase(self, phase: Literal["agent", "verifier"]) -> None:
        """Gives it the network that the phase is to have."""
        wanted = bool(self.spec.agent_network if phase == "agent" else self.spec.verifier_network)
        if wanted != self._online:
            await self._running.set_network(wanted)
            self._online = wanted

    async def _watch_disk(self) -> bool:
        while True:
            await asyncio.sleep(DISK_CHECK_SECONDS)
            if await self._running.over_disk():
                self._writer.write(b"\n")
                return True

    async def request(self, action: str, **arguments: Any) -> dict[str, Any]:
        """Has the supervisor do one of the actions in `inside/`."""
        async with self._lock:
            return await self._in_time(self._ask(action, **arguments))

    async def _in_time(self, answer: Awaitable[dict[str, Any]]) -> dict[str, Any]:
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                return await answer
        except TimeoutError as error:
            raise Fault(f"The sandbox did not answer for {ANSWER_SECONDS} s.") from error

    async def _ask(self, action: str, **arguments: Any) -> dict[str, Any]:
        try:
            if not self._reader.at_eof() and not self._writer.is_closing():
                # Not msgspec, which refuses the lone surrogates that stand for a file name that is not UTF-8.
                self._writer.write(json.dumps({"do": action, **arguments}).encode() + b"\n")
            answer: dict[str, Any] = json.loads(await self._reader.readuntil())
        except asyncio.LimitOverrunError as error:
            self._writer.close()
            raise SandboxError(f"The sandbox's answer to {action} is too large.") from error
        except (ConnectionError, asyncio.IncompleteReadError) as error:
            if await self._running.out_of_memory():
                raise SandboxError("The sandbox ran out of memory.") from error
            raise Fault("The sandbox was ended from outside.") from error
        if "error" in answer:
            raise SandboxError(answer["error"])
        return answer
