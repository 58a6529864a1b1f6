"""A running sandbox, from the host's side. Every backend gives one of these."""

import asyncio
import base64
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal

import msgspec

from longrein.core.clock import Excused, done_within
from longrein.core.errors import Fault, LongreinError

ANSWER_SECONDS = 120
"""How long the supervisor may take over anything but a command."""


class CommandResult(msgspec.Struct, frozen=True):
    exit_code: int
    stdout: str
    stderr: str
    limit: Literal["time", "memory"] | None = None
    """The limit that ended it, and with it every process in the sandbox."""


class SandboxError(LongreinError):
    """Something that what ran in the sandbox can bring about, such as a full disk or a missing file."""


class Sandbox:
    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        greeting: dict[str, Any],
        out_of_memory: Callable[[], Awaitable[bool]],
    ) -> None:
        self.gateway_url = f"http://127.0.0.1:{greeting['port']}"
        """The gateway's model routes, as seen from inside."""
        self.env: dict[str, str] = greeting["env"]
        """The image's environment, which every command gets."""
        self._reader = reader
        self._writer = writer
        self._out_of_memory = out_of_memory
        self._lock = asyncio.Lock()

    async def run(
        self,
        command: Sequence[str],
        *,
        timeout: float,
        env: Mapping[str, str] | None = None,
        stdin: str = "",
        excused: Excused | None = None,
    ) -> CommandResult:
        """Runs a command in the work folder. `excused` gives the seconds that do not count against `timeout`."""
        async with self._lock:
            env = {**self.env, **(env or {})}
            answer = asyncio.ensure_future(self._ask("run", command=list(command), env=env, stdin=stdin))
            try:
                if not await done_within(answer, timeout, excused):
                    self._writer.write(b"\n")
                return msgspec.convert(await self._in_time(answer), CommandResult)
            finally:
                answer.cancel()

    async def write(self, files: Mapping[str, str | bytes]) -> None:
        """Paths are relative to the work folder. A file that starts with `#!` is made executable."""
        encoded = {
            path: base64.b64encode(data.encode() if isinstance(data, str) else data).decode()
            for path, data in files.items()
        }
        async with self._lock:
            await self._in_time(self._ask("write", files=encoded))

    async def read(self, path: str) -> bytes:
        async with self._lock:
            return base64.b64decode((await self._in_time(self._ask("read", path=path)))["data"])

    async def read_logs(self, patterns: Sequence[str]) -> dict[str, str]:
        """The start and the end of the first few files that match."""
        async with self._lock:
            return dict((await self._in_time(self._ask("logs", patterns=list(patterns))))["texts"])

    async def _in_time(self, answer: Awaitable[dict[str, Any]]) -> dict[str, Any]:
        try:
            return await asyncio.wait_for(answer, ANSWER_SECONDS)
        except TimeoutError as error:
            raise Fault(f"The sandbox did not answer for {ANSWER_SECONDS} s.") from error

    async def _ask(self, action: str, **arguments: Any) -> dict[str, Any]:
        try:
            if not self._reader.at_eof():
                self._writer.write(msgspec.json.encode({"do": action, **arguments}) + b"\n")
            answer: dict[str, Any] = msgspec.json.decode(await self._reader.readuntil())
        except (ConnectionError, asyncio.IncompleteReadError) as error:
            if await self._out_of_memory():
                raise SandboxError("The sandbox ran out of memory.") from error
            raise Fault("The sandbox was ended from outside.") from error
        if "error" in answer:
            raise SandboxError(answer["error"])
        return answer
