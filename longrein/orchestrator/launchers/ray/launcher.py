"""A run on a Ray cluster: what is placed where."""

import asyncio
import functools
import hashlib
import itertools
import logging
import os
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Self

import ray
from msgspec.structs import replace
from ray._private.authentication.authentication_utils import is_token_auth_enabled
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from longrein.engines.clients.base import engine_session
from longrein.engines.config import Engine
from longrein.engines.pool import EngineLaunch
from longrein.gateway.episodes import EpisodeRegistry
from longrein.orchestrator.engines import note_engines
from longrein.orchestrator.launchers.base import RolloutServices
from longrein.orchestrator.launchers.ray.actors import NodeSetup, ServiceActor, actor, answer, in_bundle, reserved
from longrein.orchestrator.launchers.ray.config import ClusterConfig
from longrein.orchestrator.launchers.ray.engine import engine_on
from longrein.orchestrator.launchers.ray.files import FileBundle
from longrein.orchestrator.launchers.ray.trainer import trainer_on
from longrein.orchestrator.launchers.ray.workers import Stations
from longrein.orchestrator.policy_runtime import PolicyRuntimes
from longrein.orchestrator.resolved_policy import ResolvedPolicy
from longrein.orchestrator.resolved_run import ResolvedRun
from longrein.redaction.masking import known_secrets, shown_texts
from longrein.rollout.runner import EpisodeRunner
from longrein.runtime import storage
from longrein.runtime.processes import background_task
from longrein.runtime.run_folder import RunFolder
from longrein.telemetry.logs import log
from longrein.trainer.client import Trainer
from longrein.trainer.config import TrainerConfig
from longrein.trainer.protocol import TrainJob
from longrein.trajectories.writer import TrajectoryWriter
from longrein.types.errors import LongreinError


@dataclass(frozen=True)
class RayLauncher:
    plan: ResolvedRun
    run: RunFolder
    config: ClusterConfig
    url: str
    """This run's part of the storage."""
    kit: Any
    shard: TrajectoryWriter
    trainer_group: Any
    has_gpus: bool

    @classmethod
    @asynccontextmanager
    async def join(cls, plan: ResolvedRun, run: RunFolder, config: ClusterConfig) -> AsyncIterator[Self]:
        async with AsyncExitStack() as stack:
            yield await cls._join(stack, plan, run, config)

    @asynccontextmanager
    async def engines(
        self, policy: ResolvedPolicy, engine: Engine, seed: int, key: str
    ) -> AsyncIterator[list[EngineLaunch]]:
        async with AsyncExitStack() as stack:
            yield await self._launches(stack, policy, engine, seed, key)

    @asynccontextmanager
    async def rollout(self, policies: PolicyRuntimes) -> AsyncIterator[RolloutServices]:
        async with AsyncExitStack() as stack:
            yield await self._start_rollout(stack, policies)

    @classmethod
    async def _join(cls, stack: AsyncExitStack, plan: ResolvedRun, run: RunFolder, config: ClusterConfig) -> Self:
        if not is_token_auth_enabled():
            raise LongreinError(
                "Without a token, whoever reaches Ray's ports can run code on the cluster. Start Ray and this command "
                "with RAY_AUTH_MODE=token and the same RAY_AUTH_TOKEN."
            )
        name = hashlib.sha256(f"{run.path} {run.admin_key()}".encode()).hexdigest()[:12]
        files = FileBundle.pack(plan.config, config.files)
        kit = NodeSetup(run_name=name, files=files, secrets=known_secrets(), shown_texts=shown_texts())
        url = f"{config.storage.rstrip('/')}/{name}"
        await asyncio.to_thread(storage.upload, run.record_file, f"{url}/run.json")
        os.environ.setdefault("RAY_COLOR_PREFIX", "0")  # Before what an actor prints, its codes would be spelled out.
        try:
            await asyncio.to_thread(ray.init, config.address, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise LongreinError(f"Cannot join the Ray cluster at {config.address!r}: {error}") from error
        stack.callback(ray.shutdown)
        has_gpus = "GPU" in ray.cluster_resources() or "GPU" in config.resources.get("trainer", {})
        if not has_gpus:
            log.warning(
                "The cluster has no GPU now, so the run uses CPUs. To wait for GPUs that join later, set "
                "cluster.resources.trainer.GPU = 1."
            )
        bundles = [config.bundle("trainer", has_gpus)] * plan.config.trainer.ranks
        group = await stack.enter_async_context(reserved(bundles, "PACK", "trainer", config.place_timeout))
        shard = stack.enter_context(TrajectoryWriter(run.trajectories / "cluster.sqlite"))
        return cls(plan, run, config, url, ray.put(kit), shard, group, has_gpus)

    async def _launches(
        self, stack: AsyncExitStack, policy: ResolvedPolicy, engine: Engine, seed: int, key: str
    ) -> list[EngineLaunch]:
        (nodes, gpus), seeds = engine.shape, itertools.count(seed)
        session, model = await stack.enter_async_context(engine_session()), policy.config.model
        if engine.colocate:
            places = await self._beside_trainer(engine.replicas * nodes, gpus)
        else:
            places, bundles = [], [self.config.bundle("engine", gpus * self.has_gpus)] * nodes
            for _ in range(engine.replicas):
                placing = reserved(bundles, "STRICT_SPREAD", "engine", self.config.place_timeout)
                group = await stack.enter_async_context(placing)
                places += [in_bundle(group, index) for index in range(nodes)]

        def launch(number: int) -> Any:
            own = places[number * nodes :][:nodes]
            return engine_on(own, self.kit, session, engine, model, key, next(seeds) % 2**32, number)

        return [functools.partial(launch, number) for number in range(engine.replicas)]

    def trainer(self, config: TrainerConfig, job: TrainJob) -> AbstractAsyncContextManager[Trainer]:
        job = replace(job, model=self.plan.config.model, teacher=config.teacher.model if config.teacher else None)
        return trainer_on(self.trainer_group, self.kit, config, job, self.shard, self.url, self.config.place_timeout)

    async def _start_rollout(self, stack: AsyncExitStack, policies: PolicyRuntimes) -> RolloutServices:
        [policy] = policies
        assert policy.pool is not None
        config, bundle, fleet = self.plan.config, self.config.bundle("worker"), policy.pool
        fitting = [node for node in ray.nodes() if node["Alive"] and bundle.keys() <= node["Resources"].keys()]
        placing = reserved(
            [bundle] * (self.config.workers or len(fitting) or 1), "SPREAD", "rollout", self.config.place_timeout
        )
        note_engines(policy.folder, fleet.states, keeps_kv=config.engine.kv == "keep")
        episodes = EpisodeRegistry(self.shard, config.history)
        stations = Stations(config, self.run, self.kit, await stack.enter_async_context(placing), fleet, episodes)
        await stack.enter_async_context(background_task(stations.run()))
        await stations.ready()
        assert self.plan.harness is not None
        return RolloutServices(episodes=episodes, runner=EpisodeRunner(config.rollout, self.plan.harness, stations))

    async def _beside_trainer(self, count: int, gpus: int) -> list[dict[str, Any]]:
        """Ray's options for so many actors, each on some of the GPUs that the trainer's ranks have reserved."""
        by_node = defaultdict[str, list[str]](list)
        for index in range(self.trainer_group.bundle_count):
            async with actor(ServiceActor, self.kit, in_bundle(self.trainer_group, index)) as probe:
                place = await answer(probe.place.remote(), "trainer")
            by_node[place.node] += place.gpus or [""]
        shares = [
            (node, own[n : n + gpus]) for node, own in by_node.items() for n in range(0, len(own) - gpus + 1, gpus)
        ]
        if len(shares) < count:
            raise LongreinError(
                f"The trainer's GPUs have room for {len(shares)} of the engines' {count} parts of {gpus}."
            )
        keep = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        return [
            {
                "num_cpus": 0,
                "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False),
                "runtime_env": {"env_vars": keep | {"CUDA_VISIBLE_DEVICES": ",".join(filter(None, own))}},
            }
            for node, own in shares[:count]
        ]
