"""A policy's engines: which of them are alive, and which are new enough to serve."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

import aiohttp
from msgspec.structs import replace

from longrein.engines.clients.base import EngineClient, engine_session
from longrein.engines.colocation import GpuTurns
from longrein.engines.config import Engine
from longrein.engines.failed_proof import WrongWeights
from longrein.engines.router import EngineState, describe
from longrein.engines.sidecar_client import SidecarClient
from longrein.engines.weight_sync.base import (
    EngineReplica,
    TakeSnapshot,
    TrainerLink,
    TrainerLost,
    WeightReceiver,
    WeightUpdate,
)
from longrein.runtime.processes import background_task
from longrein.runtime.supervise import MarkHealthy, RestartPolicy, supervise
from longrein.telemetry.logs import log
from longrein.telemetry.metrics import Metrics
from longrein.types.errors import LongreinError
from longrein.types.versions import Version

EngineLaunch = Callable[[], AbstractAsyncContextManager[list[SidecarClient]]]
"""A function that starts or finds one engine, and yields the sidecar on each of its nodes. It fails if they do."""
EngineListener = Callable[[list[EngineState]], Awaitable[None]]
"""A function that gets the engines that serve, such as `Router.announce`."""


@dataclass(kw_only=True)
class _RunningEngine:
    """One engine, from its start until it is lost."""

    number: int
    client: EngineClient
    sidecars: list[SidecarClient]
    state: EngineState


class EnginePool:
    """The engines of one policy, each of which is kept alive and brought to the newest version.

    An engine is in one of three states. It is *starting* until it answers. It is then *catching up* for as long as its
    weights are below the floor, the newest version that the run has waited for. After that it is *serving*, and the
    routers are told of it. An engine that is lost, or fails an update, is starting again. A colocated engine has a
    fourth state: it is *asleep* during a trainer's turn on its GPUs, and then catches up again if the floor has risen.

    The pool decides when an engine needs a version. How the weights get there is the `WeightReceiver`'s business.
    Without one, the engines serve the weights that they start with.
    """

    def __init__(
        self,
        config: Engine,
        key: str,
        launches: Sequence[EngineLaunch],
        receiver: WeightReceiver | None,
        *,
        poll_seconds: float = 2,
    ) -> None:
        self.config = config
        self.key = key
        self.turns = GpuTurns(config.colocated_replicas)
        self._owns_engines = True
        """False in an adapter's pool, which follows the turns of the pool whose engines it borrows."""
        self._launches = launches
        self._receiver = receiver
        self._poll_seconds = poll_seconds
        """How often each sidecar is asked whether it is still there, and the pause before a restart."""
        self._listeners: list[EngineListener] = []
        self._started: dict[int, _RunningEngine] = {}
        """The last start of each engine, by its number."""
        self._joined: dict[int, _RunningEngine] = {}
        """The engines that have caught up since they started, and have not been lost."""
        self._newest: WeightUpdate | None = None
        self._floor = 0
        """No engine begins to serve with a version below this."""
        self._changed = asyncio.Condition()
        self._restarts = 0

    @property
    def states(self) -> list[EngineState]:
        """The engines that serve now."""
        return [engine.state for engine in self._serving.values()]

    async def run(self) -> None:
        """Start the engines and keep them running, until this is cancelled or they cannot be kept."""
        with self.turns.subscribed(self._announce):
            async with asyncio.TaskGroup() as tasks:
                for number, launch in enumerate(self._launches):
                    tasks.create_task(self._supervise(number, launch))
                await self._fail_if_all_stay_lost()

    async def update_to(
        self, version: Version, take_snapshot: TakeSnapshot, trainer: TrainerLink | None = None
    ) -> None:
        """Start to bring every engine to a version. This does not wait for them.

        `take_snapshot` asks the version's source for a whole copy, in case what it published is lost or damaged.
        `trainer` leads to the ranks that published it. Without that, the version comes from the store.
        """
        async with self._changed:
            self._newest = WeightUpdate(version=version, take_snapshot=take_snapshot, trainer=trainer)
            self._changed.notify_all()

    async def wait_for(self, version: Version | None, *, everyone: bool = False) -> None:
        """Wait until some engine serves and none that does is behind the version, which becomes the floor.

        With `everyone`, all the engines must serve. That holds only at a run's start, so a later loss holds nothing up.
        """
        number = version.number if version else 0
        needed = len(self._launches) if everyone and self._floor == 0 else 1

        def reached() -> bool:
            return len(self._serving) >= needed and all((state.version or 0) >= number for state in self.states)

        async with self._changed:
            await self._changed.wait_for(reached)
            self._floor = max(self._floor, number)

    @asynccontextmanager
    async def subscribed(self, listener: EngineListener) -> AsyncIterator[None]:
        """Give the listener the engines that serve, now and at each change, for the length of the block."""
        async with self._changed:
            await listener(self.states)
            self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    @asynccontextmanager
    async def adapter_pool(self, slot: str, receiver: WeightReceiver) -> AsyncIterator["EnginePool"]:
        """Serve one LoRA adapter, of possibly many, on this pool's engines. Their base weights must be frozen.

        Yields a running pool that shares the engine processes but tracks the adapter's versions separately. The adapter
        is unloaded on exit. `slot` names it to the sidecars.
        """

        @asynccontextmanager
        async def borrow(number: int, session: aiohttp.ClientSession) -> AsyncIterator[list[SidecarClient]]:
            async with self._changed:
                await self._changed.wait_for(lambda: number in self._joined)
                sidecars = self._joined[number].sidecars
            yield [sidecar.for_slot(slot, session) for sidecar in sidecars]

        # An engine's own session closes when the engine is lost, maybe before the adapter's pool has noticed.
        async with engine_session() as session:
            launches = [partial(borrow, number, session) for number in range(len(self._launches))]
            pool = EnginePool(self.config, self.key, launches, receiver, poll_seconds=self._poll_seconds)
            pool.turns = self.turns
            pool._owns_engines = False
            try:
                async with background_task(pool.run()):
                    yield pool
            finally:
                for engine in pool._started.values():
                    for sidecar in engine.sidecars:
                        with suppress(LongreinError):  # A sidecar that is gone holds nothing.
                            await sidecar.drop()

    def take_metrics(self) -> Metrics:
        """Return how many engines serve, and how many have been lost since the last call."""
        metrics: Metrics = {"engine/restarts": self._restarts, "engine/serving": len(self._serving)}
        self._restarts = 0
        return metrics

    @property
    def _serving(self) -> dict[int, _RunningEngine]:
        return {
            number: engine
            for number, engine in self._joined.items()
            if self._has_caught_up(engine) and not self.turns.is_asleep(number)
        }

    async def _supervise(self, number: int, launch: EngineLaunch) -> None:
        async def note_loss(cause: LongreinError) -> None:
            if number in self._joined:
                del self._joined[number]
                self._restarts += 1
                log.warning(f"Engine {number} is lost, and will catch up when it is back. {cause}")
                await self._announce()

        policy = RestartPolicy(
            max_restarts=None if self.config.url else 3,  # An engine that someone else runs may come back at any time.
            delay_seconds=self._poll_seconds,
            fatal=(WrongWeights,),  # The same engine would ignore its weights again.
        )
        await supervise(partial(self._run_engine, number, launch), policy, on_restart=note_loss)

    async def _run_engine(self, number: int, launch: EngineLaunch, mark_healthy: MarkHealthy) -> None:
        """Start one engine and keep it up to date. This ends only by failing."""
        async with AsyncExitStack() as stack:
            if self._owns_engines:
                await stack.enter_async_context(self.turns.running(number))
            sidecars = await stack.enter_async_context(launch())
            client = await sidecars[0].engine()
            async with self.turns.stay_awake(number):  # vLLM is asked by sampling from it.
                state = await describe(client)
            engine = _RunningEngine(number=number, client=client, sidecars=sidecars, state=state)
            self._started[number] = engine
            if self._owns_engines:
                await stack.enter_async_context(background_task(self.turns.follow(number, client)))
            await self._keep_up_to_date(engine, mark_healthy)

    async def _keep_up_to_date(self, engine: _RunningEngine, mark_healthy: MarkHealthy) -> None:
        sidecar = engine.sidecars[0]
        first_status = await sidecar.status()
        while (await sidecar.status()).boot == first_status.boot:
            if self._is_behind(engine):
                await self._update(engine)
            if engine.number not in self._joined and self._has_caught_up(engine):
                self._joined[engine.number] = engine
                mark_healthy()
                await self._announce()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._poll_seconds), self._changed:
                    await self._changed.wait_for(lambda: self._is_behind(engine))
        raise LongreinError(f"The host at {sidecar.url} has been restarted.")

    def _is_behind(self, engine: _RunningEngine) -> bool:
        if self._newest is None:
            return False
        return engine.state.version is None or engine.state.version < self._newest.version.number

    def _has_caught_up(self, engine: _RunningEngine) -> bool:
        if self._receiver is None:
            return True
        return engine.state.version is not None and engine.state.version >= self._floor

    async def _update(self, engine: _RunningEngine) -> None:
        assert self._receiver is not None, "Only a pool with a receiver can be given versions."
        assert self._newest is not None
        replica = EngineReplica(
            number=engine.number,
            client=engine.client,
            sidecars=engine.sidecars,
            serving=engine.number in self._serving,
            announce_pause=partial(self._change_state, engine, pausing=True),
        )
        update = self._newest
        async with background_task(self._fail_if_host_is_silent(engine)):
            try:
                version, adapter = await self._receiver.update(replica, update, self.turns.stay_awake(engine.number))
            except TrainerLost:
                async with self._changed:
                    await self._changed.wait_for(lambda: self._newest is not update)
                return
            await self._change_state(engine, version=version.number, adapter=adapter, pausing=False)

    async def _fail_if_host_is_silent(self, engine: _RunningEngine) -> None:
        """Go on asking the sidecars during an update. A large transfer has no time-out, but these calls do."""
        while True:
            await asyncio.sleep(self._poll_seconds)
            await asyncio.gather(*(sidecar.status() for sidecar in engine.sidecars))

    async def _change_state(self, engine: _RunningEngine, **changes: object) -> None:
        engine.state = replace(engine.state, **changes)
        if engine.number in self._serving:
            await self._announce()

    async def _announce(self) -> None:
        async with self._changed:
            await asyncio.gather(*(listener(self.states) for listener in self._listeners))
            self._changed.notify_all()

    async def _fail_if_all_stay_lost(self) -> None:
        """Fail if every engine is lost and none comes back, as when their nodes are gone."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._joined)  # The first start has its own time-out.
        while True:
            async with self._changed:
                await self._changed.wait_for(lambda: not self._joined)
            await self.turns.wait_for_engines_turn()  # Until then, a colocated engine may not start.
            seconds = self.config.start_timeout
            try:
                async with asyncio.timeout(seconds), self._changed:
                    await self._changed.wait_for(lambda: self._joined)
            except TimeoutError:
                if not self.turns.is_trainers_turn:
                    raise LongreinError(
                        f"No engine has come back in {seconds} s. Start one, or add nodes, and run the same command. "
                        "If a new node needs longer to download and load the model, raise engine.start_timeout."
                    ) from None
