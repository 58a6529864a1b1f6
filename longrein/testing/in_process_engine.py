"""The built-in engine and its sidecar inside the calling process, which saves a test the seconds of importing torch."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from longrein.engines.builtin.scheduler import Scheduler
from longrein.engines.builtin.server import EngineServer
from longrein.engines.clients.base import engine_session
from longrein.engines.clients.sglang import BuiltinClient
from longrein.engines.config import BuiltinEngine
from longrein.engines.sidecar import EngineSidecar
from longrein.engines.sidecar_client import SidecarClient
from longrein.models.files import ModelFiles
from longrein.runtime.files import remove
from longrein.runtime.http import listen, serving, url_of
from longrein.runtime.processes import background_task
from longrein.types.errors import ProcessLost

_CACHE_TOKENS = 2048
_LOADING = threading.Lock()


class _TakingTurnsToLoad(Scheduler):
    """A scheduler that can share a process with others. transformers patches its classes while it loads a model."""

    def __init__(self, folder: Path) -> None:
        with _LOADING:
            super().__init__(folder, cache_tokens=_CACHE_TOKENS, seed=0)

    def load(self, folder: Path, version: str, *, flush_cache: bool) -> None:
        with _LOADING:
            super().load(folder, version, flush_cache=flush_cache)


class InProcessEngine:
    """One engine for an `EnginePool`, whose `launch` method is the `EngineLaunch`.

    Only the process is left out. The model, the two HTTP servers and the proof of each update are the real ones.
    """

    def __init__(
        self, model: Path, scratch: Path, *, key: str = "key", make_scheduler: Callable[[], Scheduler] | None = None
    ) -> None:
        self.running = False
        self._files = ModelFiles(model)
        self._scratch = scratch
        self._key = key
        self._make_scheduler = make_scheduler or (lambda: _TakingTurnsToLoad(model))
        self._killed = asyncio.Event()

    def kill(self) -> None:
        """End the running engine as if its process had died. The next launch starts from the model's own weights."""
        self._killed.set()

    @asynccontextmanager
    async def launch(self) -> AsyncIterator[list[SidecarClient]]:
        """Run the engine for the length of the block, and yield a client of its one sidecar."""
        self._killed.clear()
        remove(self._scratch)
        self._files.copy_without_weights(self._scratch)
        server = EngineServer(self._make_scheduler(), self._key)
        async with AsyncExitStack() as stack:
            session = await stack.enter_async_context(engine_session())
            engine_listener = stack.enter_context(listen("127.0.0.1", 0))
            sidecar_listener = stack.enter_context(listen("127.0.0.1", 0))
            client = BuiltinClient(session, url_of(engine_listener), self._key)
            port = engine_listener.getsockname()[1]
            sidecar = EngineSidecar(client, port, self._files, self._scratch, config=BuiltinEngine(), leads=True)
            stack.callback(sidecar.close)
            sidecar.status.ready = True
            await stack.enter_async_context(background_task(server.run()))
            await stack.enter_async_context(serving(sidecar.create_app(self._key), sidecar_listener))
            await stack.enter_async_context(serving(server.create_app(), engine_listener))
            await stack.enter_async_context(background_task(sidecar.unload_retired_adapters()))
            await stack.enter_async_context(background_task(self._fail_when_killed()))
            self.running = True
            try:
                yield [SidecarClient(session, url_of(sidecar_listener), self._key)]
            finally:
                self.running = False

    async def _fail_when_killed(self) -> None:
        await self._killed.wait()
        raise ProcessLost("The engine was killed.")
