"""A run's engines: each is kept alive and brought to the newest version, and the routers are told."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from longrein.engines.clients.base import EngineClient
from longrein.engines.config import Engine
from longrein.engines.proof import WrongWeights
from longrein.engines.router import EngineState, describe
from longrein.engines.sidecar_client import SidecarClient
from longrein.engines.weight_sync import WeightSync
from longrein.runtime.processes import background_task
from longrein.runtime.supervise import MarkHealthy, RestartPolicy, supervise
from longrein.telemetry.logs import log
from longrein.telemetry.metrics import Metrics
from longrein.types.errors import Fault, LongreinError
from longrein.types.versions import Version

EngineLaunch = Callable[[], AbstractAsyncContextManager[list[SidecarClient]]]
"""Starts or finds one engine, as a host on each of its nodes. The block fails if the engine does."""
Listener = Callable[[list[EngineState]], Awaitable[None]]
_POLL_SECONDS = 2


class EnginePool:
    def __init__(self, config: Engine, key: str, launches: Sequence[EngineLaunch], supply: WeightSync | None) -> None:
        """With no `supply`, the engines serve the weights that they start with."""
        self._config, self._launches, self._supply = config, launches, supply
        self.key = key
        self._listeners: list[Listener] = []
        self._serving: dict[int, tuple[EngineState, EngineClient]] = {}
        self._hosts: dict[int, list[SidecarClient]] = {}
        self._wanted: Version | None = None
        self._floor = 0
        """No engine serves a version below this."""
        self._changed = asyncio.Condition()
        self._turns = asyncio.Semaphore(max(1, len(launches) // 4))  # So that the others go on serving.
        self._has_room = asyncio.Event()
        self._has_room.set()
        self._stuck = WeakKeyDictionary[EngineClient, Fault]()
        self._metrics: Metrics = {}

    @property
    def states(self) -> list[EngineState]:
        return [state for state, _ in self._serving.values()]

    async def run(self) -> None:
        """Until it is cancelled."""
        async with asyncio.TaskGroup() as engines:
            for number, launch in enumerate(self._launches):
                engines.create_task(self._keep(number, launch))
            await self._watch()

    async def want(self, version: Version) -> None:
        async with self._changed:
            self._wanted = version
            self._changed.notify_all()

    async def reached(self, version: Version | None, *, everyone: bool = False) -> None:
        """Waits until some engine serves, and none that does is behind that version."""
        number = version.number if version else 0
        needed = len(self._launches) if everyone and not self._floor else 1  # Later, a lost one holds nothing up.
        async with self._changed:
            await self._changed.wait_for(
                lambda: len(self._serving) >= needed and all((state.version or 0) >= number for state in self.states)
            )
            self._floor = max(self._floor, number)

    @asynccontextmanager
    async def telling(self, listener: Listener) -> AsyncIterator[None]:
        """Gives it the engines' states, now and at each change."""
        async with self._changed:
            await listener(self.states)
            self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    @asynccontextmanager
    async def adapter(self, slot: str, supply: WeightSync) -> AsyncIterator["EnginePool"]:
        """These engines, which have no supply of their own, as a running fleet of one of many adapters on them."""

        @asynccontextmanager
        async def borrow(number: int) -> AsyncIterator[list[SidecarClient]]:
            async with self._changed:
                await self._changed.wait_for(lambda: number in self._serving)
            yield [host.slot(slot) for host in self._hosts[number]]

        fleet = EnginePool(
            self._config, self.key, [partial(borrow, each) for each in range(len(self._launches))], supply
        )
        try:
            async with background_task(fleet.run()):
                yield fleet
        finally:
            for host in [host for hosts in fleet._hosts.values() for host in hosts]:
                with suppress(LongreinError):  # A host that is gone holds nothing.
                    await host.drop()

    @asynccontextmanager
    async def making_room(self) -> AsyncIterator[None]:
        """Colocated engines give up their GPUs' memory for the length of the block."""
        if not self._config.colocate:
            yield
            return
        self._has_room.clear()
        try:
            await self._lend(True)
            yield
        finally:
            await self._lend(False)
            self._has_room.set()

    async def _lend(self, lent: bool) -> None:
        """An engine that fails to is started again."""

        async def ask(number: int, engine: EngineClient) -> None:
            try:
                await (engine.offload() if lent else engine.onload())
            except Fault as fault:
                self._stuck[engine] = fault
                async with self._changed:
                    await self._changed.wait_for(lambda: number not in self._serving)

        await asyncio.gather(*(ask(number, engine) for number, (_, engine) in self._serving.items()))

    def take_metrics(self) -> Metrics:
        metrics, self._metrics = self._metrics, {}
        return {"weights/pause_seconds": 0.0, "engine/restarts": 0, "engine/serving": len(self._serving)} | metrics

    async def _keep(self, number: int, launch: EngineLaunch) -> None:
        async def note_loss(cause: LongreinError) -> None:
            if self._serving.pop(number, None):
                self._metrics["engine/restarts"] = self._metrics.get("engine/restarts", 0) + 1
                log.warning(f"Engine {number} is lost, and will catch up when it is back. {cause}")
                await self._announce()

        policy = RestartPolicy(
            max_restarts=None if self._config.url else 3,  # An engine that someone else runs may come back at any time.
            delay_seconds=_POLL_SECONDS,
            fatal=(WrongWeights,),  # The same engine would ignore its weights again.
        )
        await supervise(partial(self._tend, number, launch), policy, on_restart=note_loss)

    async def _watch(self) -> None:
        """Fails if every engine is lost and none comes back, as when their nodes are gone."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._serving)
            while await self._changed.wait_for(lambda: not self._serving):
                try:
                    async with asyncio.timeout(seconds := self._config.start_timeout):
                        await self._changed.wait_for(lambda: self._serving)
                except TimeoutError:
                    raise LongreinError(
                        f"No engine has come back in {seconds} s. Start one, or add nodes, and run the same command."
                    ) from None

    async def _tend(self, number: int, launch: EngineLaunch, mark_healthy: MarkHealthy) -> None:
        await self._has_room.wait()
        async with launch() as hosts:
            engine, self._hosts[number] = await hosts[0].engine(), hosts
            state, boot = await describe(engine), (await hosts[0].status()).boot
            while (await hosts[0].status()).boot == boot:
                if engine in self._stuck:
                    raise self._stuck[engine]
                if self._supply and self._wanted and self._is_behind(state.version):
                    with self._supply.noting_proof(self._wanted):
                        state = await self._update(number, hosts, state, self._supply, self._wanted)
                fit = self._supply is None or (state.version is not None and state.version >= self._floor)
                if fit and self._serving.get(number) != (state, engine):
                    self._serving[number] = (state, engine)
                    mark_healthy()
                    await self._announce()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS), self._changed:
                        await self._changed.wait_for(partial(self._is_behind, state.version))
            raise LongreinError(f"The host at {hosts[0].url} has been restarted.")

    def _is_behind(self, held: int | None) -> bool:
        return self._wanted is not None and (held is None or held < self._wanted.number)

    async def _update(
        self, number: int, hosts: list[SidecarClient], state: EngineState, supply: WeightSync, version: Version
    ) -> EngineState:
        while len(staged := set(await asyncio.gather(*(supply.stage(host, version) for host in hosts)))) > 1:
            version = max(staged, key=lambda each: each.number)
        version = staged.pop()
        if (adapter := supply.store.adapter()) is not None:
            name = f"{version.number}-{secrets.token_hex(4)}"
            for host in reversed(hosts):  # The first tells the engine, whose other nodes then need the files.
                await host.load_adapter(version, name, adapter, supply.adapters_kept)
            return replace(state, version=version.number, adapter=name)
        async with self._turns:
            if number in self._serving:
                self._serving[number] = (replace(state, pausing=True), self._serving[number][1])
                await self._announce()
            keep_kv = self._config.kv == "keep" and number in self._serving
            pause = await hosts[0].load(version, keep_kv=keep_kv)
        self._metrics["weights/pause_seconds"] = max(pause, self._metrics.get("weights/pause_seconds", 0))
        return replace(state, version=version.number)

    async def _announce(self) -> None:
        async with self._changed:
            await asyncio.gather(*(listener(self.states) for listener in self._listeners))
            self._changed.notify_all()
