"""The engines of a run's policies. Those that leave one model as it is, adapted or frozen, share theirs."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from longrein.engines.config import Engine
from longrein.engines.pool import EngineLaunch, EnginePool
from longrein.engines.weight_sync.base import ReceiverContext, TakeSnapshot, WeightReceiver
from longrein.engines.weight_sync.delta import DeltaWeightSync
from longrein.orchestrator.parts import start_fleet
from longrein.orchestrator.resolved_policy import ResolvedPolicy
from longrein.runtime.run_folder import RunFolder
from longrein.telemetry.metrics import Metrics
from longrein.types.versions import Version
from longrein.weights.adapters import store_adapter
from longrein.weights.store import WeightStore

Versions = dict[str | None, Version]
"""By policy."""
Snapshots = dict[str | None, TakeSnapshot]
Launches = Callable[[AsyncExitStack, ResolvedPolicy, Engine, int, str], Awaitable[list[EngineLaunch]]]
"""Of a policy's engines, given their seed and key."""


@dataclass
class Fleets:
    """Each is under its policy's name. A hosted policy has none."""

    serving: dict[str | None, EnginePool] = field(default_factory=dict)
    supplies: dict[str | None, WeightReceiver] = field(default_factory=dict)
    started: dict[str | None, EnginePool] = field(default_factory=dict)
    """The engines themselves, under the first of the policies that share them."""
    adapters: Versions = field(default_factory=dict)
    """Those that are served as they were given."""

    async def ready(self, versions: Versions, snapshots: Snapshots) -> None:
        """Waits until every engine holds these, and the adapters."""
        await self.want(versions, snapshots)
        await self.reached(self.adapters | versions, everyone=True)

    async def want(self, versions: Versions, snapshots: Snapshots) -> None:
        for name, version in versions.items():
            await self.serving[name].update_to(version, snapshots[name])

    async def reached(self, versions: Versions, *, everyone: bool = False) -> None:
        for name, version in versions.items():
            await self.serving[name].wait_for(version, everyone=everyone)

    def take_metrics(self, published: Versions) -> dict[str | None, Metrics]:
        metrics = defaultdict(dict, {name: fleet.take_metrics() for name, fleet in self.started.items()})
        for name, version in published.items():
            metrics[name] |= self.supplies[name].take_metrics(version)
        return metrics

    @asynccontextmanager
    async def making_room(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for fleet in self.started.values():
                await stack.enter_async_context(fleet.offloaded())
            yield


async def start_fleets(
    stack: AsyncExitStack,
    policies: Iterable[ResolvedPolicy],
    run: RunFolder,
    launches: Launches,
    seed: int,
    staleness: int = 0,
) -> Fleets:
    """This does not wait for them."""
    fleets, sharers = Fleets(), defaultdict[object, list[ResolvedPolicy]](list)
    for each in (each for each in policies if not each.hosted):
        sharers[each.fleet].append(each)
        if each.trainer or each.config.adapter:
            store = WeightStore.of(run.of(each.name))
            sync = each.trainer.weight_sync if each.trainer else DeltaWeightSync()
            context = ReceiverContext(store=store, engine=each.config.engine, max_staleness=staleness)
            fleets.supplies[each.name] = supply = sync.receiver(context)
            stack.push_async_callback(supply.close)
    for number, (first, *others) in enumerate(sharers.values()):
        engine = _engine_for([first, *others])
        own = partial(launches, stack, first, engine, seed + 104729 * number)  # Or one model's draws would be alike.
        base = await start_fleet(stack, engine, own, None if others else fleets.supplies.get(first.name))
        fleets.started[first.name] = base
        for name in (each.name for each in (first, *others)):
            adapted = others and name in fleets.supplies
            fleets.serving[name] = (
                await stack.enter_async_context(base.adapter_pool(str(name), fleets.supplies[name]))
                if adapted
                else base
            )
        for each in (first, *others):
            if each.config.adapter:
                await _serve_as_given(fleets, each, fleets.supplies[each.name])
    return fleets


async def _serve_as_given(fleets: Fleets, policy: ResolvedPolicy, supply: WeightReceiver) -> None:
    async def store() -> Version:
        assert policy.config.adapter is not None
        return await asyncio.to_thread(store_adapter, supply.context.store, policy.config.adapter, policy.files)

    fleets.adapters[policy.name] = await store()
    await fleets.serving[policy.name].update_to(fleets.adapters[policy.name], store)


def _engine_for(sharers: list[ResolvedPolicy]) -> Engine:
    engine = sharers[0].config.engine
    if loras := [each.lora for each in sharers if each.lora]:
        modules = list(dict.fromkeys(name for lora in loras for name in lora.modules or ()))
        engine = engine.for_adapters(
            max(lora.rank for lora in loras), modules if all(e.modules for e in loras) else None
        )
    return engine.for_replay() if any(each.trainer and each.trainer.experts.replay for each in sharers) else engine
