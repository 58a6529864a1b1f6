"""What every sandbox backend shares: the `[sandbox]` table, and starting the supervisor."""

import asyncio
import json
import shutil
import sys
import tempfile
from abc import abstractmethod
from collections.abc import AsyncIterator, Collection
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from pydantic import Field

from longrein.core.errors import Fault, LongreinError
from longrein.core.plugins import Plugin
from longrein.sandboxes.bundles import RUNTIME, Bundle
from longrein.sandboxes.sandbox import Sandbox

START_SECONDS = 120
GATEWAY_SOCKET = "gateway.sock"
_CONTROL, _GATEWAY = "/opt/longrein/control", "/opt/longrein/gateway"


@dataclass(frozen=True)
class Box:
    """What a backend is to start."""

    image: str | None
    mounts: dict[str, Path]
    """Read-only, by their path inside."""
    settings: dict[str, Any]
    scratch: Path
    """A host folder that lasts as long as the sandbox."""

    def command(self, **settings: Any) -> list[str]:
        """Process 1. A backend whose limits are not the kernel's adds them as settings."""
        return [RUNTIME.python, "-IS", f"{_CONTROL}/supervisor.py", json.dumps(self.settings | settings)]


class Running(Protocol):
    async def last_words(self) -> str | None:
        """What process 1 printed, or None if it still runs."""

    async def out_of_memory(self) -> bool:
        """Whether the kernel ended process 1 for the sandbox's memory limit."""


class Sandboxes(Plugin):
    entry_points: ClassVar[str] = "longrein.sandboxes"
    default_kind: ClassVar[str] = "auto"

    workdir: str = Field("/workspace", pattern="^/.")
    """Where a task's files go and commands start."""
    memory_mb: int = Field(4096, ge=64)
    processes: int = Field(512, ge=16)
    """Threads count too."""

    async def prepare(self, images: Collection[str | None]) -> "Sandboxes":
        """Gets what the tasks' images need, or says why it cannot. Returns the backend to use."""
        if sys.platform != "linux":
            raise LongreinError("Sandboxes need Linux. `longrein serve` runs anywhere.")
        await RUNTIME.build()
        return self

    @abstractmethod
    def start(self, box: Box) -> AbstractAsyncContextManager[Running]:
        """Runs `box.command()` as process 1, with no network. Leaving the block removes every trace of it."""

    @asynccontextmanager
    async def open(
        self, *, image: str | None = None, bundles: Collection[Bundle] = (), gateway: Path | None = None
    ) -> AsyncIterator[Sandbox]:
        """`gateway` is the folder that holds the gateway's socket."""
        with tempfile.TemporaryDirectory(prefix="longrein-") as scratch:
            control = Path(scratch, "control")
            control.mkdir(0o755)
            shutil.copyfile(Path(__file__).with_name("supervisor.py"), control / "supervisor.py")
            mounts = {bundle.mount: bundle.folder for bundle in (RUNTIME, *bundles)} | {_CONTROL: control}
            mounts |= {_GATEWAY: gateway} if gateway else {}
            settings = {
                "control": f"{_CONTROL}/sock",
                "gateway": f"{_GATEWAY}/{GATEWAY_SOCKET}",
                "workdir": self.workdir,
            }
            calls: asyncio.Queue[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = asyncio.Queue()
            server = await asyncio.start_unix_server(
                lambda *ends: calls.put_nowait(ends), control / "sock", limit=2**26
            )
            (control / "sock").chmod(0o666)
            try:
                async with self.start(Box(image, mounts, settings, Path(scratch))) as running:
                    reader, writer = await _first_call(calls, running)
                    server.close()  # Before anything else runs inside, so only the supervisor ever connects.
                    try:
                        yield await _greet(reader, writer, running, bundles)
                    finally:
                        writer.close()
            finally:
                server.close()


async def _first_call(
    calls: asyncio.Queue[tuple[asyncio.StreamReader, asyncio.StreamWriter]], running: Running
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    for _ in range(START_SECONDS * 2):
        try:
            return await asyncio.wait_for(calls.get(), 0.5)
        except TimeoutError:
            if (words := await running.last_words()) is not None:
                raise Fault(f"The sandbox could not start: {words}") from None
    raise Fault(f"The sandbox did not start within {START_SECONDS} s.")


async def _greet(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, running: Running, bundles: Collection[Bundle]
) -> Sandbox:
    try:
        greeting = json.loads(await asyncio.wait_for(reader.readuntil(), START_SECONDS))
    except (asyncio.IncompleteReadError, ConnectionError, TimeoutError) as error:
        await asyncio.sleep(0.5)  # It is still exiting.
        raise Fault(f"The sandbox could not start: {await running.last_words()}") from error
    # Last, so that the image's own programs win.
    folders = [greeting["env"].get("PATH", "/usr/bin:/bin"), *(bundle.bin for bundle in (RUNTIME, *bundles))]
    greeting["env"]["PATH"] = ":".join(dict.fromkeys(folders))
    return Sandbox(reader, writer, greeting, running.out_of_memory)
