"""Bringing a model to the nodes that will load it, before any rank or engine starts to wait for another."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import ray
from filelock import FileLock

from longrein.models.files import ModelFiles
from longrein.models.quantization.formats import QuantizationFormat
from longrein.orchestrator.launchers.ray.actors import ActorClient, NodeSetup, ServiceActor
from longrein.orchestrator.launchers.ray.placement import cpu_share
from longrein.runtime.processes import background_task
from longrein.telemetry.logs import log
from longrein.types.errors import LongreinError
from longrein.weights.quantize import as_served, master_weights


@dataclass(frozen=True, kw_only=True)
class ModelRequest:
    """A model that a node is to have."""

    name: str
    """The model as the config names it."""
    dequantize: bool
    """True if the node needs the model in bf16, as a trainer does, and an engine that gets bf16 weights or adapters."""
    quantization: QuantizationFormat | None = None
    """The format in which the run serves the model, if that is not bf16."""


@dataclass(frozen=True, kw_only=True)
class NodeModel:
    """A model that a node has."""

    folder: Path
    sample_digest: str


class ModelActor(ServiceActor):
    """The base of the actors whose process loads a model and computes with it: a trainer's rank, or an engine."""

    environment: ClassVar[Mapping[str, str]] = {"RAY_NUM_THREADS_ENV_VARS": ""}
    """Ray would set OMP_NUM_THREADS to the CPUs that the actor has reserved, which by default is one."""

    def __init__(self, setup: NodeSetup) -> None:
        super().__init__(setup)
        self._progress = asyncio.Queue[str]()
        self._torch_processes = setup.torch_processes

    async def take_cpu_share(self, devices: int) -> None:
        """Set the threads of this actor and its process, which uses so many GPUs. What the user has set is kept."""
        context = ray.get_runtime_context()
        [node] = [node for node in ray.nodes() if node["NodeID"] == context.get_node_id()]
        reserved = context.get_assigned_resources().get("CPU", 0)
        threads = cpu_share(
            node["Resources"], reserved=reserved, devices=devices, torch_processes=self._torch_processes
        )
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))

    async def fetch_model(self, request: ModelRequest) -> NodeModel:
        """Download and convert a model. The actors of a node take turns, so all but the first find it in the cache."""
        loop = asyncio.get_running_loop()

        def report(line: str) -> None:
            loop.call_soon_threadsafe(self._progress.put_nowait, line)

        def fetch() -> NodeModel:
            with FileLock(self.folder / "download.lock"):
                files = ModelFiles.find(request.name, weights=True, report=report)
                served = as_served(files, request.quantization) if request.dequantize or request.quantization else files
                if request.dequantize:
                    master_weights(served)
                return NodeModel(folder=served.folder, sample_digest=files.sample_digest())

        return await asyncio.to_thread(fetch)

    async def next_progress(self) -> str:
        """Wait for the next line about a download."""
        return await self._progress.get()


class ModelDownloads:
    """The controller's side of the nodes' downloads. It logs their progress, and holds them to a time-out."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._first_copies: dict[str, tuple[str, str]] = {}
        """For each model, the address of the first node that had it, and the digest of that copy."""

    async def fetch(self, actors: Sequence[ActorClient], request: ModelRequest) -> list[Path]:
        """Have one of the actors on each node fetch the model, and return its folder on each actor's node."""
        locations = await asyncio.gather(*(actor.locate() for actor in actors))
        fetching: dict[str, asyncio.Task[Path]] = {}
        async with asyncio.TaskGroup() as tasks:
            for actor, location in zip(actors, locations, strict=True):
                if location.node_id not in fetching:
                    fetching[location.node_id] = tasks.create_task(self._fetch_on(actor, location.address, request))
        return [fetching[location.node_id].result() for location in locations]

    async def _fetch_on(self, actor: ActorClient, address: str, request: ModelRequest) -> Path:
        async def log_progress() -> None:
            while True:
                log.info(f"On {address}: {await actor.call('next_progress')}")

        try:
            async with asyncio.timeout(self._timeout_seconds), background_task(log_progress()):
                model: NodeModel = await actor.call("fetch_model", request)
        except TimeoutError:
            raise LongreinError(
                f"The node {address} has not fetched {request.name} in {self._timeout_seconds:g} s. Raise "
                "cluster.download_timeout, or run the same command again, which keeps the files that are whole."
            ) from None
        # Each rank reads its slices from its own node's files, so copies that differ would be mixed into one model.
        first_address, first_digest = self._first_copies.setdefault(request.name, (address, model.sample_digest))
        if model.sample_digest != first_digest:
            raise LongreinError(
                f"The nodes {first_address} and {address} have different weights for {request.name}. Put the same "
                "files on every node."
            )
        return model.folder
