"""The launcher for a Ray cluster, which decides what is reserved for each part of a run."""

import asyncio
import hashlib
import logging
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Self

import ray
from msgspec.structs import replace
from ray._private.authentication.authentication_utils import is_token_auth_enabled

from longrein.engines.config import Engine
from longrein.engines.pool import EngineLaunch
from longrein.gateway.episodes import EpisodeRegistry
from longrein.orchestrator.engines import note_engines
from longrein.orchestrator.launchers.base import RolloutServices
from longrein.orchestrator.launchers.ray.actors import ActorFactory, NodeSetup, ServiceActor, part_name
from longrein.orchestrator.launchers.ray.config import ClusterConfig
from longrein.orchestrator.launchers.ray.downloads import ModelDownloads
from longrein.orchestrator.launchers.ray.engine import ray_engines
from longrein.orchestrator.launchers.ray.files import FileBundle
from longrein.orchestrator.launchers.ray.placement import (
    ActorPlacement,
    Reservation,
    colocated_placements,
    count_nodes_with,
    reserve,
)
from longrein.orchestrator.launchers.ray.trainer import ray_trainer
from longrein.orchestrator.launchers.ray.waiting import waiting_for
from longrein.orchestrator.launchers.ray.worker_pool import RayWorkerPool
from longrein.orchestrator.policy_runtime import PolicyRuntimes
from longrein.orchestrator.resolved_policy import ResolvedPolicy
from longrein.orchestrator.resolved_run import ResolvedRun
from longrein.redaction.masking import known_secrets, shown_texts
from longrein.rollout.runner import EpisodeRunner
from longrein.runtime import storage
from longrein.runtime.accelerator import RAY_RESOURCES
from longrein.runtime.processes import background_task
from longrein.runtime.run_folder import RunFolder
from longrein.telemetry.logs import log
from longrein.trainer.client import Trainer
from longrein.trainer.config import TrainerConfig
from longrein.trainer.protocol import TrainJob
from longrein.trajectories.writer import TrajectoryWriter
from longrein.types.errors import LongreinError
from longrein.types.turns import PolicyId

_ReplicaPlacements = list[list[ActorPlacement]]
"""For each replica of an engine, the placement of the actor on each of its nodes."""


@dataclass(kw_only=True)
class RayLauncher:
    """The launcher that starts everything as Ray actors.

    Resources are reserved in three rounds. First, each trained policy gets a GPU for each of its ranks, on as few nodes
    as will do. Then each replica of each set of engines gets its GPUs, unless it is colocated on the trainers'. Last,
    the rollout workers are spread over the nodes. The trainers' reservations last for the whole run, so a trainer that
    is started again has its place, and its colocated engines are still beside it.
    """

    resolved: ResolvedRun
    folder: RunFolder
    config: ClusterConfig
    actors: ActorFactory
    device_resource: str | None
    """Ray's name for the cluster's accelerators, or None if it has none."""
    downloads: ModelDownloads
    trainer_reservations: dict[PolicyId, Reservation]
    trajectories: TrajectoryWriter
    """The controller's store, into which the gateways' episodes are fetched."""
    storage_url: str
    """This run's part of `cluster.storage`."""
    _has_started_rollout: bool = False

    @classmethod
    @asynccontextmanager
    async def open(cls, resolved: ResolvedRun, folder: RunFolder) -> AsyncIterator[Self]:
        """Join the cluster, and yield a launcher once there is room for every trainer."""
        config = resolved.config.cluster
        assert config is not None
        _check_colocation(resolved)
        _require_token()
        setup = NodeSetup(
            run_name=hashlib.sha256(f"{folder.path} {folder.admin_key()}".encode()).hexdigest()[:12],
            files=FileBundle.pack(resolved.config, config.files),
            secrets=known_secrets(),
            shown_texts=shown_texts(),
            torch_processes=resolved.torch_processes,
        )
        storage_url = f"{config.storage.rstrip('/')}/{setup.run_name}"
        await asyncio.to_thread(storage.upload, folder.record_file, f"{storage_url}/run.json")

        async with _connected(config.address), AsyncExitStack() as stack:
            device_resource = _device_resource(config)
            trainer_reservations = {}
            for policy in resolved.policies.values():
                if policy.trainer is None:
                    continue
                bundle = config.bundle("trainer")
                if device_resource:  # A backend may drive several ranks from one process.
                    bundle[device_resource] = policy.trainer.ranks // policy.trainer.processes
                reserving = reserve(
                    bundle,
                    count=policy.trainer.processes,
                    strategy="PACK",
                    name=part_name("trainer", folder.policy(policy.id)),
                    timeout_seconds=config.place_timeout,
                )
                trainer_reservations[policy.id] = await stack.enter_async_context(reserving)
            with TrajectoryWriter(folder.trajectories / "cluster.sqlite") as trajectories:
                yield cls(
                    resolved=resolved,
                    folder=folder,
                    config=config,
                    actors=ActorFactory(setup),
                    device_resource=device_resource,
                    downloads=ModelDownloads(config.download_timeout),
                    trainer_reservations=trainer_reservations,
                    trajectories=trajectories,
                    storage_url=storage_url,
                )

    @asynccontextmanager
    async def engines(
        self, policy: ResolvedPolicy, engine: Engine, seed: int, key: str
    ) -> AsyncIterator[list[EngineLaunch]]:
        """Provide a policy's engines on the cluster."""
        colocated = await self._place_beside_trainers(policy, engine) if engine.colocate else []
        folder = self.folder.policy(policy.id)
        async with (
            self._place_apart(policy, engine) as dedicated,
            ray_engines(
                self.actors,
                self.downloads,
                dedicated + colocated,
                policy=policy,
                folder=folder,
                engine=engine,
                key=key,
                seed=seed,
            ) as launches,
        ):
            yield launches

    def trainer(self, config: TrainerConfig, job: TrainJob) -> AbstractAsyncContextManager[Trainer]:
        """Start a policy's trainer on the cluster."""
        model = self.resolved.policies[job.policy].config.model
        teacher = config.teacher.model if config.teacher else None
        return ray_trainer(
            self.actors,
            self.downloads,
            self.trainer_reservations[job.policy],
            config,
            replace(job, model=model, teacher=teacher),
            trajectories=self.trajectories,
            storage_url=self.storage_url,
        )

    @asynccontextmanager
    async def rollout(self, policies: PolicyRuntimes) -> AsyncIterator[RolloutServices]:
        """Start the rollout workers on the cluster."""
        config = self.resolved.config
        harness = self.resolved.harness
        assert harness is not None, "Only an online run has no harness, and that cannot use a cluster."
        if not self._has_started_rollout:  # Later, an engine whose node is gone must hold nothing up.
            await self._note_all_engines(policies)
            self._has_started_rollout = True

        bundle = self.config.bundle("worker")
        count = self.config.workers or max(count_nodes_with(bundle), 1)
        episodes = EpisodeRegistry(self.trajectories, config.history)
        async with reserve(
            bundle, count=count, strategy="SPREAD", name="rollout", timeout_seconds=self.config.place_timeout
        ) as reservation:
            workers = RayWorkerPool(
                self.actors, reservation, config=config, run=self.folder, policies=policies, episodes=episodes
            )
            async with background_task(workers.run()):
                async with waiting_for("the rollout workers and their gateways to start"):
                    await workers.wait_for_all()
                yield RolloutServices(episodes=episodes, runner=EpisodeRunner(config.rollout, harness, workers))

    async def _note_all_engines(self, policies: PolicyRuntimes) -> None:
        """Wait until every engine serves, and record how exact each policy's engines are."""
        for policy in policies:
            if policy.pool is not None:
                await policy.pool.wait_for(None, everyone=True)
                note_engines(policy.folder, policy.pool.states, keeps_kv=policy.pool.config.kv == "keep")

    @asynccontextmanager
    async def _place_apart(self, policy: ResolvedPolicy, engine: Engine) -> AsyncIterator[_ReplicaPlacements]:
        """Reserve GPUs for each replica that is not colocated, with each of its parts on another node."""
        bundle = self.config.bundle("engine")
        if self.device_resource:
            bundle[self.device_resource] = engine.shape.gpus_per_node
        async with AsyncExitStack() as stack:
            replicas = []
            for _ in range(engine.replicas - len(engine.colocated_replicas)):
                reserving = reserve(
                    bundle,
                    count=engine.shape.nodes,
                    strategy="STRICT_SPREAD",
                    name=part_name("engine", self.folder.policy(policy.id)),
                    timeout_seconds=self.config.place_timeout,
                )
                reservation = await stack.enter_async_context(reserving)
                replicas.append(reservation.placements())
            yield replicas

    async def _place_beside_trainers(self, policy: ResolvedPolicy, engine: Engine) -> _ReplicaPlacements:
        """Put the colocated replicas on the GPUs that are reserved for the trainers of the policies that they serve."""
        [sharing] = [group for group in self.resolved.engine_groups if group[0].id == policy.id]
        ranks = []
        for policy_id in _trained_ids(sharing):
            reservation = self.trainer_reservations[policy_id]
            for placement in reservation.placements():
                async with self.actors.create(ServiceActor, placement, reservation.name) as probe:
                    ranks.append(await probe.locate())

        nodes, gpus_per_node = engine.shape
        placements = colocated_placements(ranks, gpus_per_node)
        needed = len(engine.colocated_replicas) * nodes
        if len(placements) < needed:
            with self.resolved.config.naming_policy(policy.id):
                raise LongreinError(
                    f"The trainer's GPUs have room for {len(placements)} of the engines' {needed} parts of "
                    f"{gpus_per_node}. Raise trainer.ranks or engine.dedicated_replicas, or lower engine.replicas."
                )
        return [placements[first : first + nodes] for first in range(0, needed, nodes)]


def _trained_ids(policies: Sequence[ResolvedPolicy]) -> list[PolicyId]:
    return [policy.id for policy in policies if policy.trainer is not None]


def _check_colocation(resolved: ResolvedRun) -> None:
    for sharing in resolved.engine_groups:
        engine = sharing[0].config.engine
        if engine.colocate and not engine.urls and not _trained_ids(sharing):
            name = sharing[0].id
            raise LongreinError(
                f"On a [cluster], colocated engines take the GPUs of their own policies' trainers, and {name} is "
                f"frozen. Set policies.{name}.engine.colocate = false."
            )


def _require_token() -> None:
    if not is_token_auth_enabled():
        raise LongreinError(
            "Without a token, whoever reaches Ray's ports can run code on the cluster. Start Ray and this command "
            "with RAY_AUTH_MODE=token and the same RAY_AUTH_TOKEN."
        )


@asynccontextmanager
async def _connected(address: str) -> AsyncIterator[None]:
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")  # Before what an actor prints, its codes would be spelled out.
    try:
        await asyncio.to_thread(ray.init, address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise LongreinError(f"Cannot join the Ray cluster at {address!r}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


def _device_resource(config: ClusterConfig) -> str | None:
    """Return the kind of accelerator that the trainer asks for, or else the kind that the cluster has."""
    for resource in (*config.resources.get("trainer", {}), *sorted(ray.cluster_resources())):
        if resource in RAY_RESOURCES:
            return resource
    log.warning(
        "The cluster has no GPU now, so the run uses CPUs. To wait for GPUs that join later, set "
        "cluster.resources.trainer.GPU = 1."
    )
    return None
