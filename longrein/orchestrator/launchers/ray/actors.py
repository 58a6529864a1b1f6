"""Actors that live for the length of a block, which fails if they do."""

import asyncio
import functools
import os
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from longrein.orchestrator.launchers.ray.files import FileBundle
from longrein.redaction.masking import Secret, hide, hide_environment, show
from longrein.runtime.http import listen
from longrein.runtime.processes import allow_many_files, background_task
from longrein.telemetry.logs import configure_logs
from longrein.types.errors import LongreinError, ProcessLost, first_cause

_STOP_SECONDS = 60


@dataclass(frozen=True)
class Place:
    node: str
    address: str
    gpus: list[str]
    free_port: int


@dataclass(frozen=True, kw_only=True)
class NodeSetup:
    """What every actor of a run gets as it starts, on whichever node."""

    run_name: str
    """A name that is the same at each resume of this run, and is no other run's."""
    files: FileBundle
    secrets: tuple[Secret, ...]
    """The keys that the controller knows, which no node may store or log either."""
    shown_texts: tuple[str, ...]
    """The texts that look like keys, and that the user has said are none."""


class ServiceActor:
    """An actor that opens something on its node, and holds it until it is stopped or that fails."""

    def __init__(self, kit: NodeSetup) -> None:
        configure_logs()
        show(kit.shown_texts)
        hide(kit.secrets)
        hide_environment()
        allow_many_files()
        self.address: str = ray.util.get_node_ip_address()
        self.folder = Path(tempfile.gettempdir(), f"longrein-{kit.run_name}")
        """On this node's own disk. It outlasts the actor, so that one which takes its place finds what it left."""
        self.folder.mkdir(0o700, exist_ok=True)
        self.localised = functools.partial(kit.files.relocated, root=kit.files.unpack(self.folder))
        self._holding: asyncio.Task[None] | None = None

    async def open(self, stack: AsyncExitStack, *arguments: Any) -> Any:
        raise NotImplementedError

    async def place(self) -> Place:
        with listen(self.address, 0) as probe:
            node = ray.get_runtime_context().get_node_id()
            return Place(node, self.address, list(map(str, ray.get_gpu_ids())), probe.getsockname()[1])

    async def start(self, *arguments: Any) -> Any:
        opened = asyncio.get_running_loop().create_future()

        async def hold() -> None:
            async with AsyncExitStack() as stack:
                opened.set_result(await self.open(stack, *arguments))
                await asyncio.Future()

        self._holding = asyncio.create_task(hold())
        await asyncio.wait([opened, self._holding], return_when=asyncio.FIRST_COMPLETED)
        if not opened.done():
            await self.failure()
        return opened.result()

    async def failure(self) -> None:
        assert self._holding is not None
        try:
            await asyncio.shield(self._holding)
        except BaseExceptionGroup as errors:
            raise first_cause(errors) from None

    async def stop(self) -> None:
        if self._holding is not None and self._holding.cancel():
            await asyncio.wait([self._holding])


async def answer(call: Awaitable[Any], name: str) -> Any:
    """Of a call to an actor, with its errors as ours."""
    try:
        return await call
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, LongreinError):
            raise error.cause from None
        raise LongreinError(f"The {name} failed: {error}") from error
    except ray.exceptions.RayError as error:
        raise ProcessLost(f"The {name} is lost ({type(error).__name__}). Ray's logs say why.") from error


@asynccontextmanager
async def reserved(bundles: list[dict[str, float]], strategy: str, name: str, seconds: float) -> AsyncIterator[Any]:
    group = placement_group(bundles, strategy)
    try:
        await placed(group, name, seconds)
        yield group
    finally:
        remove_placement_group(group)


async def placed(group: Any, name: str, seconds: float) -> None:
    """Waits until it has its resources, at first or after losing a node."""
    deadline, bundles = time.monotonic() + seconds, group.bundle_specs
    while (await asyncio.to_thread(placement_group_table, group))["state"] != "CREATED":
        if time.monotonic() > deadline:
            free = {key: value for key, value in ray.available_resources().items() if not key.count("_group_")}
            raise LongreinError(
                f"The {name} needs {len(bundles)} times {bundles[0]}, and after {seconds:g} s the cluster has only "
                f"{free} free. Add nodes, or ask for less."
            )
        await asyncio.sleep(0.1)


def in_bundle(group: Any, index: int, share: float = 1) -> dict[str, Any]:
    """Ray's options for an actor that has a bundle, or a share of its CPUs."""
    bundle, strategy = group.bundle_specs[index], PlacementGroupSchedulingStrategy(group, index)
    return {"num_cpus": bundle["CPU"] * share, "num_gpus": bundle.get("GPU", 0), "scheduling_strategy": strategy}


@asynccontextmanager
async def actor(part: type[ServiceActor], kit: Any, options: dict[str, Any]) -> AsyncIterator[Any]:
    """`kit` is Ray's reference to the run's `FileBundle`."""
    environment = {"TOKENIZERS_PARALLELISM": os.environ.get("TOKENIZERS_PARALLELISM", "false")}
    # Ray would report each call to its head, for its dashboard, and there are several for each episode.
    settings = {
        "max_concurrency": 2**20,
        "enable_task_events": False,
        "runtime_env": {"env_vars": environment},
        **options,
    }
    handle: Any = ray.remote(part).options(**settings).remote(kit)
    try:
        yield handle
    finally:
        with suppress(LongreinError, TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS):
                await answer(handle.stop.remote(), "actor")
        ray.kill(handle)


@asynccontextmanager
async def started(handle: Any, name: str, *arguments: Any) -> AsyncIterator[Any]:
    opened = await answer(handle.start.remote(*arguments), name)
    async with background_task(answer(handle.failure.remote(), name)):
        yield opened
