"""What every sandbox backend shares: the `[sandbox]` table, and starting the supervisor."""

import asyncio
import dataclasses
import json
import sys
from abc import abstractmethod
from collections.abc import AsyncIterator, Collection
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field, PositiveFloat, PositiveInt

from longrein.config.base import ScoreNeutral, Timeout
from longrein.config.plugins import Plugin
from longrein.runtime.http import listen_at
from longrein.runtime.private_files import private_in
from longrein.runtime.temporary import temporary_folder
from longrein.sandboxes import supervisor
from longrein.sandboxes.bundles import RUNTIME, Bundle
from longrein.sandboxes.sandbox import CONTROL_MOUNT, Running, Sandbox
from longrein.sandboxes.spec import SandboxSpec
from longrein.telemetry.logs import warn_once
from longrein.types.errors import Fault, LongreinError

START_SECONDS = 120
GATEWAY_SOCKET = "gateway.sock"
_GATEWAY = "/opt/longrein/gateway"
_NETWORK_ADVICE = {
    "agent_network": "Set sandbox.agent_network to true to give their agents one, or to false to run them without.",
    "verifier_network": (
        "Set sandbox.verifier_network to true to give their verifiers one. Without one, a verifier that downloads its "
        "tools scores every answer 0, so set it to false only if `longrein tasks check` then passes."
    ),
}
_Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass(frozen=True)
class Box:
    """What a backend is to start."""

    spec: SandboxSpec
    """With the table's values filled in."""
    mounts: dict[str, Path]
    """Read-only files and folders, by their path inside. A folder comes before what is mounted in it."""
    scratch: Path
    """A host folder that lasts as long as the sandbox."""

    def command(self, **settings: Any) -> list[str]:
        """Process 1. A backend whose limits are not the kernel's adds them as settings."""
        sockets = {"control": f"{CONTROL_MOUNT}/sock", "gateway": f"{_GATEWAY}/{GATEWAY_SOCKET}"}
        return [*supervisor.COMMAND, json.dumps({**sockets, "workdir": self.spec.workdir, **settings})]


class Sandboxes(Plugin):
    entry_points: ClassVar[str] = "longrein.sandboxes"
    default_kind: ClassVar[str] = "auto"

    workdir: str = Field("/workspace", pattern="^/.")
    """Where a task's files go and commands start."""
    memory_mb: int = Field(4096, ge=64)
    disk_mb: PositiveInt = 10_240
    """What a sandbox may write."""
    processes: int = Field(512, ge=16)
    """Threads count too."""
    starts: ScoreNeutral[PositiveInt] = 8
    """How many may be starting at one time."""
    setup_timeout: Timeout[PositiveFloat] = 600
    """Seconds for what a task does before its agent starts."""
    agent_network: bool | None = None
    """True gives a network to each task that does not rule one out. Unset, a task that asks for one is refused."""
    verifier_network: bool | None = None

    host_folders: ClassVar[tuple[str, ...]] = ()
    """The host's folders that the backend itself shows in every sandbox, at the same paths."""
    _private: Collection[Path] = ()

    async def prepare(self, specs: Collection[SandboxSpec]) -> "Sandboxes":
        """Gets what the tasks need, or says why it cannot. Returns the backend to use."""
        if sys.platform != "linux":
            raise LongreinError("Sandboxes need Linux. `longrein serve` runs anywhere.")
        for key in ("agent_network", "verifier_network"):
            if getattr(self, key) is None and (asking := sum(bool(getattr(spec, key)) for spec in specs)):
                raise LongreinError(f"{asking} of the tasks' sandboxes ask for a network. {_NETWORK_ADVICE[key]}")
        await RUNTIME.build()
        return self

    def hide(self, private: Collection[Path]) -> None:
        """Keeps these host files out of every sandbox, even if they lie in a folder that it mounts."""
        self._private = private

    @abstractmethod
    def start(self, box: Box) -> AbstractAsyncContextManager[Running]:
        """Runs `box.command()` as process 1, with no network. Leaving the block removes every trace of it."""

    def filled(self, spec: SandboxSpec) -> SandboxSpec:
        return dataclasses.replace(
            spec,
            workdir=self.workdir if spec.workdir is None else spec.workdir,
            memory_mb=spec.memory_mb or self.memory_mb,
            disk_mb=spec.disk_mb or self.disk_mb,
            agent_network=bool(self.agent_network) and spec.agent_network is not False,
            verifier_network=bool(self.verifier_network) and spec.verifier_network is not False,
        )

    @asynccontextmanager
    async def open(
        self, spec: SandboxSpec | None = None, *, bundles: Collection[Bundle] = (), gateway: Path | None = None
    ) -> AsyncIterator[Sandbox]:
        """`gateway` is the folder that holds the gateway's socket. It has no network until that is turned on."""
        async with AsyncExitStack() as stack:
            spec = self.filled(spec or SandboxSpec())
            scratch = stack.enter_context(temporary_folder())
            (control := scratch / "control").mkdir(0o755)
            mounts = {bundle.mount: bundle.folder for bundle in (RUNTIME, *bundles)}
            mounts |= {supervisor.MOUNT: supervisor.installed(), CONTROL_MOUNT: control}
            mounts |= self._host_mounts(spec, scratch)
            if gateway is not None:
                mounts[_GATEWAY] = gateway
            calls: asyncio.Queue[_Connection] = asyncio.Queue()
            listener = stack.enter_context(listen_at(control / "sock"))
            server = await asyncio.start_unix_server(lambda *ends: calls.put_nowait(ends), sock=listener, limit=2**27)
            stack.callback(server.close)
            await stack.enter_async_context(self.holding_image(spec))
            async with self._starting:
                running = await stack.enter_async_context(self.start(Box(spec, mounts, scratch)))
                reader, writer = await _first_call(calls, running)
            server.close()  # Before anything else runs inside, so only the supervisor ever connects.
            stack.callback(writer.close)
            greeting = await _greeting(reader, running)
            if not greeting["watches_kills"]:
                warn_once(
                    "This kernel cannot report who kills a process in a sandbox, which takes Linux 5.5 with seccomp. "
                    "So an agent that is killed from outside is scored."
                )
            # The bundles come last, so that the image's own programs win.
            folders = [spec.env.get("PATH"), greeting["env"].get("PATH", "/usr/bin:/bin")]
            folders += [bundle.bin for bundle in (RUNTIME, *bundles)]
            env = {**greeting["env"], **spec.env, "PATH": ":".join(dict.fromkeys(filter(None, folders)))}
            yield Sandbox(reader, writer, running, spec, env, greeting["port"], bundles, control)

    def _host_mounts(self, spec: SandboxSpec, scratch: Path) -> dict[str, Path]:
        """The task's own mounts, and an empty file or folder over each private one that would show."""
        mounts = {folder: folder for folder in spec.mounts}
        for shown in (*map(Path, self.host_folders), *spec.mounts):
            real = shown.resolve()
            if shown != real and shown not in spec.mounts:
                continue  # Such as /bin, which is a link in the sandbox too.
            for path in filter(Path.exists, private_in(real, self._private)):
                cover = scratch / f"cover-{len(mounts)}"
                if path.is_dir():
                    cover.mkdir(0o755)
                    for needed in (mount for mount in spec.mounts if path in mount.parents):
                        (cover / needed.relative_to(path)).mkdir(0o755, parents=True, exist_ok=True)
                else:
                    cover.touch(0o644)
                mounts.setdefault(shown / path.relative_to(real), cover)
        return {str(inside): outside for inside, outside in sorted(mounts.items())}

    def holding_image(self, spec: SandboxSpec) -> AbstractAsyncContextManager[object]:
        """Makes sure that the image is there, and keeps it for the length of the block."""
        return nullcontext()

    @cached_property
    def _starting(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(self.starts)


async def _first_call(calls: asyncio.Queue[_Connection], running: Running) -> _Connection:
    for _ in range(START_SECONDS * 2):
        try:
            async with asyncio.timeout(0.5):
                return await calls.get()
        except TimeoutError:
            if (words := await running.last_words()) is not None:
                raise Fault(f"The sandbox could not start: {words}") from None
    raise Fault(f"The sandbox did not start within {START_SECONDS} s.")


async def _greeting(reader: asyncio.StreamReader, running: Running) -> Any:
    try:
        async with asyncio.timeout(START_SECONDS):
            greeting = json.loads(await reader.readuntil())
    except (asyncio.IncompleteReadError, ConnectionError, TimeoutError) as error:
        await asyncio.sleep(0.5)  # It is still exiting.
        raise Fault(f"The sandbox could not start: {await running.last_words()}") from error
    if "error" in greeting:
        raise Fault(f"The sandbox could not start: {greeting['error']}")
    return greeting
