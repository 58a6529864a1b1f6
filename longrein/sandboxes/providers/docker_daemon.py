"""Calls to this machine's Docker daemon, off the event loop, with its failures as faults."""

import asyncio
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import docker
from docker.errors import APIError, DockerException

from longrein.types.errors import Fault

T = TypeVar("T")
THREADS = ThreadPoolExecutor(32, "docker")


def daemon_address() -> str:
    """Give the address of the daemon that runs the sandboxes."""
    return os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"


def api() -> docker.APIClient:
    """Give the daemon's client, whose methods block."""
    return _connect(daemon_address())


@functools.cache
def _connect(address: str) -> docker.APIClient:
    return docker.APIClient(address, version="auto", timeout=120, max_pool_size=32)


def data_folder() -> str:
    """Return where the daemon keeps its images and containers. The first call blocks to ask it."""
    return _ask_for_data_folder(daemon_address())


@functools.cache
def _ask_for_data_folder(address: str) -> str:
    return str(_connect(address).info()["DockerRootDir"])


async def call_daemon(function: Callable[[], T], purpose: str) -> T:
    """Run a function that uses `api()` in a thread. `purpose` completes "Docker failed to" in the fault."""
    try:
        return await asyncio.get_running_loop().run_in_executor(THREADS, function)
    except (DockerException, OSError) as error:
        raise Fault(f"Docker failed to {purpose}: {explain(error)}") from error


def explain(error: Exception) -> str:
    """Give the daemon's own words for an error, if it has any."""
    if isinstance(error, APIError) and error.explanation:
        return str(error.explanation)
    return str(error)


def daemon_problem() -> str | None:
    """Say why no daemon can be used, or return None if one can. This blocks while it asks."""
    address = daemon_address()
    if not address.startswith("unix://"):
        return f"DOCKER_HOST is {address}, and a sandbox needs a daemon on this machine to mount its bundles."
    try:
        api().ping()
    except (DockerException, OSError) as error:
        if isinstance(error, DockerException) and "Permission" in str(error):
            return f"This user may not use Docker at {address}."
        return f"No Docker daemon answers at {address}."
    return None
