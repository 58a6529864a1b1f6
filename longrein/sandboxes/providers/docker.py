"""Sandboxes as Docker containers, on a daemon of this machine."""

import asyncio
import functools
import os
import secrets
import shutil
import time
from collections.abc import AsyncIterator, Collection
from concurrent.futures import Future, wait
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import cached_property
from pathlib import Path

from docker.errors import APIError, DockerException, NotFound
from docker.types import DeviceRequest, Mount, Ulimit
from pydantic import PositiveFloat

from longrein.config.base import ScoreNeutral
from longrein.sandboxes.base import Box, Sandboxes
from longrein.sandboxes.providers.docker_daemon import THREADS, api, call, daemon_problem, reason
from longrein.sandboxes.providers.docker_images import Images, name_of
from longrein.sandboxes.sandbox import Running
from longrein.sandboxes.spec import SandboxSpec
from longrein.telemetry.logs import log, warn_once
from longrein.types.errors import Fault, LongreinError

LABEL = "longrein.sandbox"
_NOT_GLIBC = " (the image must have glibc, as Debian and Ubuntu do; Alpine's musl cannot run bundles)"
_MEASURE_SECONDS = 30


class DockerSandboxes(Sandboxes):
    image: str = "python:3.12-slim"
    """For the tasks that name none."""
    images_gb: ScoreNeutral[PositiveFloat | None] = None
    """The disk that the images which Longrein pulled or built may take."""
    cpus: PositiveFloat | None = None
    network: str = "bridge"
    """The Docker network that a sandbox joins when it may have one."""
    gpus: list[str] = []
    """The ids of the GPUs for tasks that need one. By default Docker chooses."""

    async def prepare(self, specs: Collection[SandboxSpec]) -> Sandboxes:
        if problem := await daemon_problem():
            raise LongreinError(f'{problem} Start Docker, or set `[sandbox] kind = "bubblewrap"`.')
        await super().prepare(specs)
        if self.agent_network or self.verifier_network:
            await call(lambda: api().inspect_network(self.network), f"find sandbox.network, {self.network!r}")
        await call(_remove_orphans, "remove the sandboxes of a run that was killed")
        await self._images.fetch_ahead(list(dict.fromkeys(spec.image or self.image for spec in specs)))
        return self

    def holding_image(self, spec: SandboxSpec) -> AbstractAsyncContextManager[object]:
        return self._images.holding(spec.image or self.image)

    @asynccontextmanager
    async def start(self, box: Box) -> AsyncIterator[Running]:
        container, image = _Container(self.network, box.spec), name_of(box.spec.image or self.image)
        starting = THREADS.submit(self._start, container, image, box)
        try:
            try:
                await asyncio.wrap_future(starting)
            except (DockerException, OSError) as error:
                self._images.configs.pop(image, None)  # Someone may have removed it.
                why = reason(error)
                raise Fault(f"Docker could not start a sandbox: {why}{_NOT_GLIBC * ('no such file' in why)}") from error
            yield container
        finally:
            try:
                if not starting.cancel():
                    # Queued behind the start, so that a start which was cancelled half-way leaks nothing.
                    await asyncio.shield(call(lambda: container.remove(after=starting), "remove a sandbox"))
            except Fault:  # It removes itself once the daemon is back, and the episode's score stands.
                warn_once("Docker did not answer when a sandbox was to be removed.")

    @cached_property
    def _images(self) -> Images:
        return Images(self.images_gb)

    def _start(self, container: "_Container", image: str, box: Box) -> None:
        spec, config = box.spec, self._images.configs.get(image) or api().inspect_image(image)["Config"] or {}
        memory, cpus = (spec.memory_mb or 0) * 2**20, min(spec.cpus or self.cpus or 0, os.cpu_count() or 1)
        gpus = DeviceRequest(
            device_ids=self.gpus[: spec.gpus], count=0 if self.gpus else spec.gpus, capabilities=[["gpu"]]
        )
        networked = spec.agent_network or spec.verifier_network
        limits = api().create_host_config(
            network_mode=self.network if networked else "none",
            mounts=[Mount(inside, str(outside), "bind", read_only=True) for inside, outside in box.mounts.items()],
            mem_limit=memory,
            memswap_limit=memory,
            nano_cpus=int(cpus * 1e9) or None,
            pids_limit=self.processes,
            ulimits=[Ulimit(name="fsize", soft=container.disk_bytes + 1, hard=container.disk_bytes + 1)],
            device_requests=[gpus] if spec.gpus else None,
            security_opt=["no-new-privileges"],
            cap_drop=["NET_RAW", "MKNOD"],
            init=False,
            # So that the container goes even if we are killed: its supervisor exits when our socket closes.
            auto_remove=True,
        )
        workdir = spec.workdir or config.get("WorkingDir") or "/"
        entrypoint = spec.entrypoint and config.get("Entrypoint")
        api().create_container(
            image,
            name=container.name,
            entrypoint=box.command(workdir=workdir, user=config.get("User"), entrypoint=entrypoint),
            command=[],
            user="0",  # The supervisor, which runs each command as the user that is asked for.
            working_dir="/",
            hostname="localhost",
            labels={LABEL: _owner(os.getpid())},
            host_config=limits,
        )
        api().start(container.name)
        if networked:  # A container that starts with none can never join one.
            api().disconnect_container_from_network(container.name, self.network)
        container.host_disk_used = _host_disk_used()


class _Container(Running):
    def __init__(self, network: str, spec: SandboxSpec) -> None:
        self.name = f"longrein-{secrets.token_hex(8)}"
        self.disk_bytes = (spec.disk_mb or 0) * 2**20
        self.host_disk_used: int | None = None
        self._network = network
        self._created = self._measured = time.time()
        self._written = 0

    async def last_words(self) -> str | None:
        def ask() -> str | None:
            with suppress(NotFound):
                if api().inspect_container(self.name)["State"]["Running"]:
                    return None
            return f"its container exited at once{_NOT_GLIBC}"

        return await call(ask, "inspect a sandbox")

    async def out_of_memory(self) -> bool:
        def ask() -> bool:
            # The container has removed itself, so only the daemon's events remember. They come a moment late.
            span, wanted = {"since": int(self._created), "until": int(time.time()) + 2}, {"container": self.name}
            actions = {event["Action"] for event in api().events(**span, filters=wanted, decode=True)}
            return "oom" in actions and "kill" not in actions

        return await call(ask, "list a sandbox's events")

    async def over_disk(self) -> bool:
        """Most storage drivers have no quota. Measuring walks its files, so that waits until the disk has grown."""
        used = _host_disk_used()
        grown = 0 if used is None or self.host_disk_used is None else used - self.host_disk_used
        if self._written + grown > self.disk_bytes or time.time() - self._measured > _MEASURE_SECONDS:
            self.host_disk_used, self._measured = used, time.time()
            with suppress(Fault):  # The command then finds that the daemon has gone.
                found = await call(
                    lambda: api().containers(size=True, filters={"name": self.name}), "measure a sandbox"
                )
                self._written = sum(each.get("SizeRw", 0) for each in found)
        return self._written > self.disk_bytes

    async def set_network(self, on: bool) -> None:
        change = api().connect_container_to_network if on else api().disconnect_container_from_network
        await call(lambda: change(self.name, self._network), "change a sandbox's network")

    def remove(self, after: Future[None]) -> None:
        wait([after])
        _remove(self.name)


def _remove(container: str) -> None:
    with suppress(NotFound):
        try:
            api().remove_container(container, force=True, v=True)
        except APIError as error:
            if error.status_code != 409:
                raise
            api().wait(container, timeout=60, condition="removed")  # It is removing itself.


def _owner(pid: int) -> str:
    """A process, in a form that no later one shares: its namespace, id and start."""
    namespace, started = Path("/proc/self/ns/pid").stat().st_ino, ""
    with suppress(OSError):
        started = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    return f"{namespace} {pid} {started}"


def _remove_orphans() -> None:
    """Those that were made and never started, or frozen, when their run was killed. The others went by themselves."""
    for container in api().containers(all=True, filters={"label": LABEL}):
        match (owner := container["Labels"][LABEL]).split():
            case [namespace, pid, _] if _owner(0).startswith(f"{namespace} ") and _owner(int(pid)) != owner:
                log.info(f"Removing the sandbox {container['Id'][:12]}, whose run was killed.")
                _remove(container["Id"])


def _host_disk_used() -> int | None:
    with suppress(OSError, DockerException):
        return shutil.disk_usage(_data_folder(os.environ.get("DOCKER_HOST"))).used
    return None


@functools.cache
def _data_folder(address: str | None) -> str:
    return str(api().info()["DockerRootDir"])
