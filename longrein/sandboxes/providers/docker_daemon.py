"""Calls to this machine's Docker daemon, off the event loop, with its failures as faults."""

import asyncio
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import docker
from docker.errors import DockerException

from longrein.types.errors import Fault

T = TypeVar("T")
THREADS = ThreadPoolExecutor(32, "docker")


def api() -> docker.APIClient:
    return _connect(os.environ.get("DOCKER_HOST"))


@functools.cache
def _connect(address: str | None) -> docker.APIClient:
    return docker.APIClient(address, version="auto", timeout=120, max_pool_size=32)


async def call(function: Callable[[], T], purpose: str) -> T:
    try:
        return await asyncio.get_running_loop().run_in_executor(THREADS, function)
    except (DockerException, OSError) as error:
        raise Fault(f"Docker failed to {purpose}: {reason(error)}") from error


def reason(error: Any) -> str:
    return str(getattr(error, "explanation", None) or error)


async def daemon_problem() -> str | None:
    """Why no daemon can be used, if none can."""
    address = os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
    if not address.startswith("unix://"):
        return f"DOCKER_HOST is {address}, and a sandbox needs a daemon on this machine to mount the gateway."
    try:
        await call(lambda: api().ping(), "answer")
    except Fault as fault:
        denied = isinstance(fault.__cause__, DockerException) and "Permission" in str(fault.__cause__)
        return f"This user may not use Docker at {address}." if denied else f"No Docker daemon answers at {address}."
    return None
