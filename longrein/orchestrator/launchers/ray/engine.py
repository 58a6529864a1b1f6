"""An engine on a Ray cluster: one actor, with a sidecar, on each node of each replica."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from longrein.config.base import table_of
from longrein.engines.clients.base import engine_session
from longrein.engines.config import Engine
from longrein.engines.pool import EngineLaunch
from longrein.engines.sidecar import hosting
from longrein.engines.sidecar_client import SidecarClient
from longrein.models.files import ModelFiles
from longrein.orchestrator.launchers.ray.actors import ActorFactory, part_name
from longrein.orchestrator.launchers.ray.downloads import ModelActor, ModelDownloads, ModelRequest
from longrein.orchestrator.launchers.ray.placement import ActorPlacement
from longrein.orchestrator.launchers.ray.waiting import waiting_for
from longrein.orchestrator.resolved_policy import ResolvedPolicy
from longrein.runtime.files import remove
from longrein.runtime.http import listen, url_of
from longrein.runtime.run_folder import PolicyFolder


@dataclass(frozen=True, kw_only=True)
class EngineActorSpec:
    """What one node runs of one replica."""

    policy: PolicyFolder
    engine_table: dict[str, Any]
    model: Path
    """The model's folder on that node."""
    key: str
    seed: int
    replica: int
    is_first_node: bool


class EngineActor(ModelActor):
    """The actor that owns an engine's process on one node, and the sidecar that updates its weights."""

    @asynccontextmanager
    async def serve(self, spec: EngineActorSpec) -> AsyncIterator[str]:
        """Run the engine, and yield the URL of its sidecar."""
        config = Engine.model_validate(self.with_node_paths(spec.engine_table))
        config.check()
        folder = self.node_folder(spec.policy)
        scratch = folder.scratch / f"engine-{spec.replica}"  # An engine reloads from one path on all its nodes.
        try:
            with listen(self.address, 0) as listener:
                async with hosting(
                    config,
                    ModelFiles(spec.model),
                    listener,
                    key=spec.key,
                    scratch=scratch,
                    log=folder.logs / f"engine-{spec.replica}.log",
                    seed=spec.seed,
                    leads=spec.is_first_node,
                ):
                    yield url_of(listener)
        finally:
            remove(scratch)


@asynccontextmanager
async def ray_engines(
    actors: ActorFactory,
    downloads: ModelDownloads,
    replicas: Sequence[Sequence[ActorPlacement]],
    *,
    policy: ResolvedPolicy,
    folder: PolicyFolder,
    engine: Engine,
    key: str,
    seed: int,
) -> AsyncIterator[list[EngineLaunch]]:
    """Yield, for each replica, a function that starts it on its nodes. Each start gets the next seed."""
    seeds = itertools.count(seed)
    quantization = policy.quantization
    gets_weights = policy.trainer is not None or policy.lora is not None
    model = ModelRequest(
        name=policy.config.model, dequantize=gets_weights and not quantization, quantization=quantization
    )
    async with engine_session() as session:

        @asynccontextmanager
        async def launch(replica: int) -> AsyncIterator[list[SidecarClient]]:
            name = part_name(f"engine {replica}", folder)
            replica_seed = next(seeds) % 2**32
            async with AsyncExitStack() as stack:
                nodes = []
                for placement in replicas[replica]:
                    nodes.append(await stack.enter_async_context(actors.create(EngineActor, placement, name)))
                async with waiting_for(f"Ray to start the actors of the {name}"):
                    await asyncio.gather(*(node.locate() for node in nodes))
                for node in nodes:
                    await node.call("take_cpu_share", engine.shape.gpus_per_node)
                model_folders = await downloads.fetch(nodes, model)
                first_node = await nodes[0].locate()  # Nothing holds its free port, so that is chosen last.
                sidecars = []
                for index, node in enumerate(nodes):
                    node_engine = engine
                    if len(nodes) > 1:
                        node_engine = engine.on_node(index, f"{first_node.address}:{first_node.free_port}")
                    spec = EngineActorSpec(
                        policy=folder,
                        engine_table=table_of(node_engine),
                        model=model_folders[index],
                        key=key,
                        seed=replica_seed,
                        replica=replica,
                        is_first_node=index == 0,
                    )
                    url = await stack.enter_async_context(node.serving(spec))
                    sidecars.append(SidecarClient(session, url, key))
                yield sidecars

        yield [partial(launch, replica) for replica in range(len(replicas))]
