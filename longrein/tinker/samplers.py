"""Sampling from saved adapters, for Tinker's clients and the gateway. Each goes to the engines when it is used."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from longrein.engines.clients.base import engine_session
from longrein.engines.generation import Generation
from longrein.engines.pool import EnginePool
from longrein.engines.router import Router
from longrein.engines.weight_sync.base import ReceiverContext
from longrein.engines.weight_sync.delta import DeltaReceiver
from longrein.gateway.token_policy import Engines, TokenPolicy
from longrein.runtime.processes import capture_error
from longrein.tinker.checkpoints import Checkpoints
from longrein.types.errors import Fault, RequestError
from longrein.types.versions import Version
from longrein.weights.store import SCHEME, WeightStore

BASE = "base"
"""The id that turns record when they use no adapter."""
_IDLE_ADAPTERS = 4
"""How many stay on the engines with no reply under way."""


@dataclass
class _Loaded:
    router: asyncio.Future[Router] = field(default_factory=asyncio.Future)
    unwanted: asyncio.Event = field(default_factory=asyncio.Event)
    users: int = 0


class Samplers:
    """It is also the gateway's `Policies`."""

    def __init__(self, base: TokenPolicy, fleet: EnginePool, saved: Checkpoints) -> None:
        self.listed, self._fleet, self._saved = (base,), fleet, saved
        self._session, self._keepers = engine_session(), set[asyncio.Task[None]]()
        self._loaded: dict[Version, _Loaded] = {}
        """The one that was used last is last."""

    async def aclose(self) -> None:
        for task in self._keepers:
            task.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
        await self._session.close()

    async def find(self, name: str) -> TokenPolicy:
        if name in (BASE, (base := self.listed[0]).name):
            return base
        if not name.startswith(SCHEME):
            raise RequestError(
                f"The model {name[:100]!r} is neither {base.name!r} nor a path from save_weights_for_sampler. If the "
                "harness cannot name one, open its episode with model=PATH.",
                status=404,
                code="model_not_found",
                param="model",
            )
        self._saved.find(name, "sampler_weights")
        return replace(base, id=name, name=name, engines=self.engines(self._saved.folder(name)))

    def engines(self, exported: Path | None) -> Engines:
        return self.listed[0].engines if exported is None else _Adapted(self, exported)

    @asynccontextmanager
    async def using(self, exported: Path) -> AsyncIterator[Router]:
        if not (store := WeightStore(exported.parent, exported.name)).numbers():
            raise RequestError("These sampler weights have been deleted.", status=404)
        if (loaded := self._loaded.pop(version := store.version(0), None)) is None:
            self._keepers.add(keeper := asyncio.create_task(self._keep(store, version, loaded := _Loaded())))
            keeper.add_done_callback(self._keepers.discard)
        self._loaded[version] = loaded
        loaded.users += 1
        try:
            yield await asyncio.shield(loaded.router)
        finally:
            loaded.users -= 1
            for idle in [each for each, held in self._loaded.items() if not held.users][:-_IDLE_ADAPTERS]:
                self._loaded.pop(idle).unwanted.set()

    async def _keep(self, store: WeightStore, version: Version, loaded: _Loaded) -> None:
        async def damaged() -> Version:
            raise Fault(f"The files in {store.folder} are damaged. Save the weights again.")

        async def hold() -> None:
            async with AsyncExitStack() as stack:
                supply = DeltaReceiver(ReceiverContext(store=store, engine=self._fleet.config))
                stack.push_async_callback(supply.close)
                fleet = await stack.enter_async_context(self._fleet.adapter_pool(secrets.token_hex(8), supply))
                await fleet.update_to(version, damaged)
                # All that serve, so that they share the load.
                while len(fleet.states) < max(1, len(self._fleet.states)):
                    await asyncio.sleep(0.01)
                router = Router(self._session, fleet.key, fleet.states, supervised=True)
                await stack.enter_async_context(fleet.subscribed(router.announce))
                loaded.router.set_result(router)
                await loaded.unwanted.wait()

        if (cause := await capture_error(hold())) and not loaded.router.done():
            loaded.router.set_exception(Fault(f"The engines cannot load {version.policy}. {cause}"))
        if self._loaded.get(version) is loaded:
            del self._loaded[version]


@dataclass(frozen=True)
class _Adapted:
    samplers: Samplers
    exported: Path
    returns_routed_experts = False

    async def generate(self, *arguments: Any, **named: Any) -> Generation:
        async with self.samplers.using(self.exported) as router:
            return await router.generate(*arguments, **named)
