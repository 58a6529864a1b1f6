"""Sandboxes as Docker containers, on a daemon of this machine."""

import asyncio
import functools
import os
import secrets
import time
from collections.abc import AsyncIterator, Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import docker
from docker.errors import APIError, DockerException, ImageNotFound, NotFound
from docker.types import Mount

from longrein.core.errors import Fault, LongreinError
from longrein.sandboxes.base import Box, Running, Sandboxes
from longrein.telemetry.logs import log

T = TypeVar("T")
LABEL = "longrein.sandbox"
_THREADS = ThreadPoolExecutor(8, "docker")
"""Also the bound on starts at one time, which a daemon needs."""
_NOT_GLIBC = " (the image must have glibc, as Debian and Ubuntu do; Alpine's musl cannot run bundles)"


class DockerSandboxes(Sandboxes):
    image: str = "python:3.12-slim"
    """For the tasks that name none."""

    async def prepare(self, images: Collection[str | None]) -> Sandboxes:
        if problem := await daemon_problem():
            raise LongreinError(f'{problem} Start Docker, or set `[sandbox] kind = "bubblewrap"`.')
        for image in {image or self.image for image in images}:
            await _call(functools.partial(_fetch, image), f"get the image {image}")
        return await super().prepare(images)

    @asynccontextmanager
    async def start(self, box: Box) -> AsyncIterator[Running]:
        container = _Container(f"longrein-{secrets.token_hex(8)}", time.time())
        starting = _THREADS.submit(self._start, container.name, box)
        try:
            try:
                await asyncio.wrap_future(starting)
            except (DockerException, OSError) as error:
                reason = _reason(error)
                raise Fault(
                    f"Docker could not start a sandbox: {reason}{_NOT_GLIBC * ('no such file' in reason)}"
                ) from error
            yield container
        finally:
            if not starting.cancel():
                # Queued behind the start, so that a start which was cancelled half-way leaks nothing.
                await asyncio.shield(_call(lambda: container.remove(after=starting), "remove a sandbox"))

    def _start(self, name: str, box: Box) -> None:
        memory = self.memory_mb * 2**20
        limits = _api().create_host_config(
            network_mode="none",
            mounts=[Mount(inside, str(outside), "bind", read_only=True) for inside, outside in box.mounts.items()],
            mem_limit=memory,
            memswap_limit=memory,
            pids_limit=self.processes,
            security_opt=["no-new-privileges"],
            cap_drop=["NET_RAW", "MKNOD"],
            init=False,
            # So that the container goes even if we are killed: its supervisor exits when our socket closes.
            auto_remove=True,
        )
        _api().create_container(
            box.image or self.image,
            name=name,
            entrypoint=box.command(),
            command=[],
            working_dir=self.workdir,
            hostname="localhost",
            labels={LABEL: str(os.getpid())},
            host_config=limits,
        )
        _api().start(name)


async def daemon_problem() -> str | None:
    """Why no daemon can be used, if none can."""
    address = os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
    if not address.startswith("unix://"):
        return f"DOCKER_HOST is {address}, and a sandbox needs a daemon on this machine to mount the gateway."
    try:
        await _call(lambda: _api().ping(), "answer")
    except Fault as fault:
        denied = isinstance(fault.__cause__, DockerException) and "Permission" in str(fault.__cause__)
        return f"This user may not use Docker at {address}." if denied else f"No Docker daemon answers at {address}."
    return None


@dataclass(frozen=True)
class _Container:
    name: str
    created: float

    async def last_words(self) -> str | None:
        def ask() -> str | None:
            with suppress(NotFound):
                if _api().inspect_container(self.name)["State"]["Running"]:
                    return None
            return f"its container exited at once{_NOT_GLIBC}"

        return await _call(ask, "inspect a sandbox")

    async def out_of_memory(self) -> bool:
        def ask() -> bool:
            # The container has removed itself, so only the daemon's events remember. They come a moment late.
            wanted = {"container": self.name, "event": "oom"}
            return any(_api().events(since=int(self.created), until=int(time.time()) + 2, filters=wanted))

        return await _call(ask, "list a sandbox's events")

    def remove(self, after: Future[None]) -> None:
        wait([after])
        with suppress(NotFound):
            try:
                _api().remove_container(self.name, force=True, v=True)
            except APIError as error:
                if error.status_code != 409:
                    raise
                _api().wait(self.name, timeout=60, condition="removed")  # It is removing itself.


def _api() -> docker.APIClient:
    return _connect(os.environ.get("DOCKER_HOST"))


@functools.cache
def _connect(address: str | None) -> docker.APIClient:
    return docker.APIClient(address, version="auto", timeout=120, max_pool_size=16)


def _fetch(image: str) -> None:
    try:
        _api().inspect_image(image)
    except ImageNotFound:
        log.info("Pulling an image", image=image)
        _api().pull(image)
        _api().inspect_image(image)


async def _call(function: Callable[[], T], purpose: str) -> T:
    try:
        return await asyncio.get_running_loop().run_in_executor(_THREADS, function)
    except (DockerException, OSError) as error:
        raise Fault(f"Docker failed to {purpose}: {_reason(error)}") from error


def _reason(error: Any) -> str:
    return str(getattr(error, "explanation", None) or error)
