"""Starting the engines of a run's policies. Those that leave one model as it is, adapted or frozen, share theirs."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from longrein.engines.config import Engine
from longrein.engines.weight_sync.base import ReceiverContext
from longrein.engines.weight_sync.delta import DeltaWeightSync
from longrein.models.files import ModelFiles
from longrein.orchestrator.engines import PlaceEngines, engine_pool
from longrein.orchestrator.launchers.base import Launcher
from longrein.orchestrator.policy_runtime import PolicyRuntime, PolicyRuntimes
from longrein.orchestrator.resolved_policy import ResolvedPolicy
from longrein.orchestrator.resolved_run import ResolvedRun
from longrein.runtime.run_folder import PolicyFolder, RunFolder
from longrein.types.versions import Version
from longrein.weights.adapters import store_adapter
from longrein.weights.store import WeightStore

_SEED_STRIDE = 104729
"""The distance between the seeds of two pools, whose random draws would otherwise be alike if their model is."""


@asynccontextmanager
async def policy_engines(
    resolved: ResolvedRun, run: RunFolder, launcher: Launcher, seed: int
) -> AsyncIterator[PolicyRuntimes]:
    """Keep every policy's engines running for the length of the block. It does not wait for them to load."""
    max_staleness = resolved.config.rollout.max_staleness if resolved.training else 0
    async with AsyncExitStack() as stack:
        runtimes = {}
        for policy in resolved.policies.values():
            runtime = _with_receiver(policy, run.policy(policy.id), max_staleness)
            runtimes[policy.id] = await stack.enter_async_context(runtime)
        for number, group in enumerate(resolved.engine_groups):
            engine = _engine_for(group)
            place_engines = partial(launcher.engines, group[0], engine, seed + _SEED_STRIDE * number)
            pools = _with_pools([runtimes[policy.id] for policy in group], engine, place_engines)
            for served in await stack.enter_async_context(pools):
                runtimes[served.id] = served
        for policy in resolved.policies.values():
            if policy.config.adapter is not None:
                runtimes[policy.id] = await _serve_given_adapter(
                    runtimes[policy.id], policy.config.adapter, policy.require_files()
                )
        yield PolicyRuntimes(list(runtimes.values()))


@asynccontextmanager
async def _with_receiver(
    policy: ResolvedPolicy, folder: PolicyFolder, max_staleness: int
) -> AsyncIterator[PolicyRuntime]:
    """Yield a policy's runtime, with a receiver if its engines are to get any weights from this run."""
    if policy.trainer is None and policy.config.adapter is None:
        yield PolicyRuntime(folder=folder)
        return
    weight_sync = policy.trainer.weight_sync if policy.trainer else DeltaWeightSync()
    context = ReceiverContext(store=WeightStore.of(folder), engine=policy.config.engine, max_staleness=max_staleness)
    receiver = weight_sync.receiver(context)
    try:
        yield PolicyRuntime(folder=folder, receiver=receiver)
    finally:
        await receiver.close()


async def _serve_given_adapter(runtime: PolicyRuntime, adapter: Path, base: ModelFiles) -> PolicyRuntime:
    """Store a frozen policy's adapter as its only version, and start bringing its engines to that."""
    assert runtime.pool is not None

    async def store() -> Version:
        return await asyncio.to_thread(store_adapter, WeightStore.of(runtime.folder), adapter, base)

    version = await store()
    await runtime.pool.update_to(version, store)
    return replace(runtime, given_adapter=version)


@asynccontextmanager
async def _with_pools(
    policies: Sequence[PolicyRuntime], engine: Engine, place_engines: PlaceEngines
) -> AsyncIterator[list[PolicyRuntime]]:
    """Start one set of engines, and yield the policies that share it, each with its pool."""
    if len(policies) == 1:
        async with engine_pool(engine, place_engines, policies[0].receiver) as pool:
            yield [replace(policies[0], pool=pool, started_pool=pool)]
        return
    async with engine_pool(engine, place_engines, None) as base_pool, AsyncExitStack() as stack:
        served = []
        for policy in policies:
            pool = base_pool
            if policy.receiver is not None:
                pool = await stack.enter_async_context(base_pool.adapter_pool(policy.id, policy.receiver))
            served.append(replace(policy, pool=pool))
        served[0] = replace(served[0], started_pool=base_pool)
        yield served


def _engine_for(policies: Sequence[ResolvedPolicy]) -> Engine:
    """Adapt the config of shared engines so that they can load every policy's adapter, and report their experts."""
    engine = policies[0].config.engine
    loras = [policy.lora for policy in policies if policy.lora]
    if loras:
        modules = None  # This stands for all modules.
        if all(lora.modules for lora in loras):
            modules = list(dict.fromkeys(name for lora in loras for name in lora.modules or ()))
        engine = engine.for_adapters(max(lora.rank for lora in loras), modules)
    if any(policy.trainer and policy.trainer.experts.replay for policy in policies):
        engine = engine.for_replay()
    for policy in policies:
        if policy.trainer is not None:
            engine = policy.trainer.weight_sync.for_engine(engine)
    return engine
