"""Sandboxes as Docker containers, on a daemon of this machine."""

import asyncio
import os
from collections.abc import AsyncIterator, Collection
from concurrent.futures import Future, wait
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any

from docker.errors import DockerException
from docker.types import DeviceRequest, LogConfig, Mount, Ulimit
from pydantic import PositiveFloat
from typing_extensions import override

from longrein.config.base import ScoreNeutral
from longrein.sandboxes.base import SandboxConfig, SandboxHandle, SandboxLaunch, SandboxProvider
from longrein.sandboxes.providers.docker_container import ContainerHandle, remove_container, with_glibc_hint
from longrein.sandboxes.providers.docker_daemon import THREADS, api, call_daemon, daemon_problem, explain
from longrein.sandboxes.providers.docker_images import ImageCache, name_of
from longrein.sandboxes.spec import SandboxSpec
from longrein.telemetry.logs import log, warn_once
from longrein.types.errors import Fault, LongreinError

LABEL = "longrein.sandbox"
"""The label of our containers. Its value names the process that owns one."""


class DockerConfig(SandboxConfig):
    """Sandboxes as Docker containers, on a daemon of this machine.

    Each one runs its task's image, with limits that the kernel enforces. It can be given a network and GPUs.
    """

    image: str = "python:3.12-slim"
    """The image for tasks that name none."""
    images_gb: ScoreNeutral[PositiveFloat | None] = None
    """How much disk, in GB, the images that Longrein has pulled or built may take. Beyond that, the longest unused are
    removed. By default there is no limit."""
    cpus: PositiveFloat | None = None
    """How many cores' time each sandbox may use, unless its task sets a limit. By default there is none."""
    network: str = "bridge"
    """The Docker network that a sandbox joins when it may have one."""
    gpus: list[str] = []
    """The ids of the GPUs for tasks that need one. By default Docker chooses."""

    @override
    def build(self) -> SandboxProvider:
        return DockerProvider(self)


class DockerProvider(SandboxProvider):
    """The provider that runs each sandbox as a container, and attaches to its standard input and output."""

    config: DockerConfig

    def __init__(self, config: DockerConfig) -> None:
        super().__init__(config)
        self._images = ImageCache(config.images_gb)

    @override
    async def check(self, specs: Collection[SandboxSpec]) -> None:
        problem = await asyncio.to_thread(daemon_problem)
        if problem is not None:
            raise LongreinError(f'{problem} Start Docker, or set `[sandbox] kind = "bubblewrap"`.')

    @override
    async def prepare(self, specs: Collection[SandboxSpec]) -> None:
        network = self.config.network
        if self.config.agent_network or self.config.verifier_network:
            await call_daemon(lambda: api().inspect_network(network), f"find sandbox.network, {network!r}")
        await call_daemon(_remove_orphans, "remove the sandboxes of a run that was killed")
        images = dict.fromkeys(spec.image or self.config.image for spec in specs)
        await self._images.fetch_ahead(list(images))

    @override
    def holding_image(self, spec: SandboxSpec) -> AbstractAsyncContextManager[object]:
        return self._images.holding(spec.image or self.config.image)

    @asynccontextmanager
    @override
    async def start(self, launch: SandboxLaunch) -> AsyncIterator[SandboxHandle]:
        container = ContainerHandle(network=self.config.network, disk_bytes=launch.disk_bytes)
        image = name_of(launch.spec.image or self.config.image)
        starting = THREADS.submit(self._create_and_start, container, image, launch)
        try:
            try:
                await asyncio.wrap_future(starting)
            except (DockerException, OSError) as error:
                self._images.forget(image)  # Someone may have removed it.
                raise Fault(f"Docker could not start a sandbox: {with_glibc_hint(explain(error))}") from error
            async with container.streaming():
                yield container
        finally:
            try:
                if not starting.cancel():
                    await asyncio.shield(call_daemon(lambda: _remove_after(starting, container), "remove a sandbox"))
            except Fault:  # It removes itself once the daemon is back, and the episode's score stands.
                warn_once("Docker did not answer when a sandbox was to be removed.")

    def _create_and_start(self, container: ContainerHandle, image: str, launch: SandboxLaunch) -> None:
        spec = launch.spec
        image_config = self._images.config_of(image)
        entrypoint = image_config.get("Entrypoint") if spec.entrypoint else None
        supervisor = launch.supervisor_command(
            workdir=spec.workdir or image_config.get("WorkingDir") or "/",
            default_user=image_config.get("User"),
            entrypoint=entrypoint or (),
        )
        may_have_network = bool(spec.agent_network or spec.verifier_network)
        api().create_container(
            image,
            name=container.name,
            entrypoint=supervisor,
            command=[],
            user="0",  # The supervisor, which runs each command as the user that is asked for.
            working_dir="/",
            hostname="localhost",
            stdin_open=True,  # The client also sets StdinOnce, so that the input closes when we hang up.
            labels={LABEL: owner_label(os.getpid())},
            host_config=self._host_config(launch, may_have_network=may_have_network),
        )
        container.attach_and_start()
        if may_have_network:  # A container that starts with none can never join one.
            api().disconnect_container_from_network(container.name, self.config.network)

    def _host_config(self, launch: SandboxLaunch, *, may_have_network: bool) -> dict[str, Any]:
        spec = launch.spec
        cpus = min(spec.cpus or self.config.cpus or 0, os.cpu_count() or 1)
        mounts = {**launch.bundles, **launch.host_mounts}
        largest_file = launch.disk_bytes + 1
        return api().create_host_config(
            network_mode=self.config.network if may_have_network else "none",
            mounts=[Mount(inside, str(outside), "bind", read_only=True) for inside, outside in mounts.items()],
            mem_limit=launch.memory_bytes,
            memswap_limit=launch.memory_bytes,
            shm_size=launch.memory_bytes,  # It counts as memory. Docker's 64 MiB would end a program with SIGBUS.
            nano_cpus=int(cpus * 1e9) or None,
            pids_limit=launch.processes,
            ulimits=[Ulimit(name="fsize", soft=largest_file, hard=largest_file)],
            device_requests=[self._gpu_request(spec.gpus)] if spec.gpus else None,
            security_opt=["no-new-privileges"],
            cap_drop=["NET_RAW", "MKNOD"],
            init=False,
            # Its output is the stream, with prompts, keys and files, which must not pile up in the daemon's logs.
            log_config=LogConfig(type=LogConfig.types.NONE),
            # So that the container goes even if we are killed: its supervisor exits when the stream closes.
            auto_remove=True,
        )

    def _gpu_request(self, count: int) -> DeviceRequest:
        if self.config.gpus:
            return DeviceRequest(device_ids=self.config.gpus[:count], capabilities=[["gpu"]])
        return DeviceRequest(count=count, capabilities=[["gpu"]])


def _remove_after(starting: Future[None], container: ContainerHandle) -> None:
    """Remove a container once its start is over, so that a start which was cancelled half-way leaks nothing."""
    wait([starting])
    container.remove()


def owner_label(pid: int) -> str:
    """Name a process in a form that no later one shares: by its namespace, its id and the time of its start."""
    try:
        started = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    except OSError:
        started = ""
    return f"{_pid_namespace()} {pid} {started}"


def _pid_namespace() -> str:
    return str(Path("/proc/self/ns/pid").stat().st_ino)


def _remove_orphans() -> None:
    """Remove the containers that were frozen, or not yet started, when their run was killed. Others just go."""
    for container in api().containers(all=True, filters={"label": LABEL}):
        owner = container["Labels"][LABEL]
        match owner.split():
            case [namespace, pid, _] if namespace == _pid_namespace() and owner_label(int(pid)) != owner:
                log.info(f"Removing the sandbox {container['Id'][:12]}, whose run was killed.")
                remove_container(container["Id"])
