"""Actors that live for the length of an `async with` block, which fails if they do."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import ray

from longrein.orchestrator.launchers.ray.files import FileBundle
from longrein.orchestrator.launchers.ray.placement import ActorLocation, ActorPlacement
from longrein.redaction.masking import Secret, hide, hide_environment, show
from longrein.runtime.accelerator import RAY_RESOURCES
from longrein.runtime.http import listen
from longrein.runtime.processes import allow_many_files, background_task
from longrein.runtime.run_folder import PolicyFolder, RunFolder
from longrein.runtime.scratch import scratch_disk
from longrein.telemetry.logs import configure_logs
from longrein.types.errors import LongreinError, ProcessLost, first_cause

_STOP_SECONDS = 60
_MAX_CONCURRENT_CALLS = 2**20
_ACTOR_ENVIRONMENT = {"TOKENIZERS_PARALLELISM": "false", "RAY_worker_niceness": "0"}
"""Ray would run an actor at niceness 15, which its ranks, engines and sandboxes inherit. On a busy node, that leaves
them a thirtieth of the CPU time that any other process gets. The controller's own variables override these."""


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
    torch_processes: int
    """How many of the run's trainer ranks and engines compute at the same time."""


class ServiceActor:
    """The base of every actor. It runs one service on its node, until it is stopped or the service fails.

    A subclass writes its service as the context manager `serve`. Ray runs each call to an actor in a task of its own,
    while a context manager must be left by the task that entered it. So `start` makes one task that stays inside
    `serve`, and `stop` cancels that task.
    """

    environment: ClassVar[Mapping[str, str]] = {}
    """The variables that Ray is to start such an actor with."""

    def __init__(self, setup: NodeSetup) -> None:
        configure_logs()
        show(setup.shown_texts)
        hide(setup.secrets)
        hide_environment()
        allow_many_files()
        self.address: str = ray.util.get_node_ip_address()
        self.folder = scratch_disk() / f"longrein-{setup.run_name}"
        """The run's folder on this node's own disk. An actor that replaces this one finds there what it has left."""
        self.folder.mkdir(0o700, exist_ok=True)
        self._files = setup.files
        self._files_root = setup.files.unpack(self.folder)
        self._service: asyncio.Task[None] | None = None

    def serve(self, spec: Any) -> AbstractAsyncContextManager[Any]:
        """Run the service for the length of the block, and yield what the controller needs to know of it."""
        raise NotImplementedError

    def with_node_paths(self, table: Any) -> Any:
        """Return a config's table with the paths of the controller's files leading to this node's copies."""
        return self._files.relocated(table, self._files_root)

    def node_folder(self, policy: PolicyFolder) -> PolicyFolder:
        """Return a policy's part of this node's folder, so that two policies' actors on one node share no file."""
        return replace(policy, run=RunFolder(self.folder))

    async def locate(self) -> ActorLocation:
        """Say where Ray has put this actor."""
        device_ids = ray.get_runtime_context().get_accelerator_ids()
        with listen(self.address, 0) as probe:
            return ActorLocation(
                node_id=ray.get_runtime_context().get_node_id(),
                address=self.address,
                gpu_ids=[device_id for resource in RAY_RESOURCES for device_id in device_ids[resource]],
                free_port=probe.getsockname()[1],
            )

    async def start(self, spec: Any) -> Any:
        """Start the service, and return what it yields."""
        started = asyncio.get_running_loop().create_future()

        async def stay_in_service() -> None:
            async with self.serve(spec) as result:
                started.set_result(result)
                await asyncio.Future()

        self._service = asyncio.create_task(stay_in_service())
        await asyncio.wait([started, self._service], return_when=asyncio.FIRST_COMPLETED)
        if not started.done():
            await self.wait_for_failure()
        return started.result()

    async def wait_for_failure(self) -> None:
        """Wait until the service fails, and raise the cause."""
        assert self._service is not None
        try:
            await asyncio.shield(self._service)
        except BaseExceptionGroup as errors:
            raise first_cause(errors) from None

    async def stop(self) -> None:
        """Stop the service, and wait until it has cleaned up."""
        if self._service is not None and self._service.cancel():
            await asyncio.wait([self._service])


@dataclass(frozen=True, kw_only=True, eq=False)
class ActorClient:
    """The controller's end of a `ServiceActor`. It turns Ray's errors into ours."""

    handle: Any
    name: str
    """What errors call the actor."""

    def call(self, method: str, *arguments: Any) -> Awaitable[Any]:
        """Call one of the actor's methods now. Awaiting the result raises `ProcessLost` if the actor has died."""
        return self._result_of(getattr(self.handle, method).remote(*arguments))

    def notify(self, method: str, *arguments: Any) -> None:
        """Call one of the actor's methods, and do not ask what comes of it."""
        getattr(self.handle, method).remote(*arguments)

    async def locate(self) -> ActorLocation:
        """Ask where Ray has put the actor."""
        location: ActorLocation = await self.call("locate")
        return location

    @asynccontextmanager
    async def serving(self, spec: object) -> AsyncIterator[Any]:
        """Start the actor's service, and yield what that yields. The block fails if the service does."""
        result = await self.call("start", spec)
        async with background_task(self.wait_for_failure()):
            yield result

    async def wait_for_failure(self) -> None:
        """Wait until the service fails or the actor dies, and raise the cause."""
        await self.call("wait_for_failure")

    async def _result_of(self, reference: Awaitable[Any]) -> Any:
        try:
            return await reference
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, LongreinError):
                raise error.cause from None
            raise LongreinError(f"The {self.name} failed: {error}") from error
        except ray.exceptions.RayError as error:
            raise ProcessLost(f"The {self.name} is lost ({type(error).__name__}). Ray's logs say why.") from error


class ActorFactory:
    """Makes the actors of one run."""

    def __init__(self, setup: NodeSetup) -> None:
        self._setup = ray.put(setup)  # Each node then fetches the files once.

    @asynccontextmanager
    async def create(
        self, actor_class: type[ServiceActor], placement: ActorPlacement, name: str
    ) -> AsyncIterator[ActorClient]:
        """Keep an actor for the length of the block. Its service is not started yet."""
        env = {name: os.environ.get(name, value) for name, value in _ACTOR_ENVIRONMENT.items()}
        env |= {**actor_class.environment, **placement.env}
        devices = dict(placement.devices)
        gpus = devices.pop("GPU", 0)  # Ray takes these apart from every other resource.
        remote_class: Any = ray.remote(actor_class)
        handle = remote_class.options(
            num_cpus=placement.cpus,
            num_gpus=gpus,
            resources=devices,
            scheduling_strategy=placement.strategy,
            runtime_env={"env_vars": env},
            max_concurrency=_MAX_CONCURRENT_CALLS,
            enable_task_events=False,  # Ray would report each call to its head, and there are several for each episode.
        ).remote(self._setup)
        actor = ActorClient(handle=handle, name=name)
        try:
            yield actor
        finally:
            with suppress(LongreinError, TimeoutError):
                async with asyncio.timeout(_STOP_SECONDS):
                    await actor.call("stop")
            ray.kill(handle)


def part_name(part: str, policy: PolicyFolder) -> str:
    """Name a policy's trainer or engine in errors. The policy is mentioned only if the run has `[policies]`."""
    return f"{part} of the policy {policy.id}" if policy.named else part
