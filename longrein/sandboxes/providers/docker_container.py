"""One sandbox's container: the stream to it, and what only the daemon knows of it."""

import asyncio
import os
import secrets
import shutil
import socket
import struct
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from docker.errors import APIError, DockerException, NotFound
from typing_extensions import override

from longrein.sandboxes.base import SandboxHandle
from longrein.sandboxes.providers.docker_daemon import api, call_daemon, data_folder
from longrein.types.errors import Fault

_NOT_GLIBC = " (the image must have glibc, as Debian and Ubuntu do; Alpine's musl cannot run bundles)"
_MEASURE_SECONDS = 30
_OUTPUT_HEADER = struct.Struct("!B3xI")
"""Docker puts the number of the stream and a length before each piece of a container's output."""
_STDOUT = 1
_STDERR_BYTES = 4096
_BUFFER_BYTES = 256 * 1024


class ContainerHandle(SandboxHandle):
    """The handle of a container. The methods that are not `async` block, and belong in the daemon's threads."""

    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter

    def __init__(self, *, network: str, disk_bytes: int) -> None:
        self.name = f"longrein-{secrets.token_hex(8)}"
        self._network = network
        self._disk_bytes = disk_bytes
        self._socket: socket.socket | None = None
        self._stderr = b""
        self._created_at = time.time()
        self._measured_at = self._created_at
        self._written_bytes = 0
        self._host_disk_used: int | None = None

    def attach_and_start(self) -> None:
        """Start the container. We attach first, so that none of its output is lost."""
        attached = api().attach_socket(self.name, {"stream": 1, "stdin": 1, "stdout": 1, "stderr": 1})
        self._socket = socket.socket(fileno=os.dup(attached.fileno()))
        attached._response.close()  # The client has no public way to let go of its copy.
        api().start(self.name)
        self._host_disk_used = _host_disk_used()

    @asynccontextmanager
    async def streaming(self) -> AsyncIterator[None]:
        """Hand the attached socket to the event loop, and hang up at the end of the block."""
        attached = self._socket
        self._socket = None
        self._reader, self._writer = await asyncio.open_unix_connection(sock=attached, limit=_BUFFER_BYTES)
        try:
            yield
        finally:
            self._writer.transport.abort()

    def remove(self) -> None:
        """Remove the container, however far its start got."""
        if self._socket is not None:
            self._socket.close()
        remove_container(self.name)

    @override
    async def send(self, data: bytes) -> None:
        self._writer.write(data)
        await self._writer.drain()

    @override
    async def receive(self) -> bytes:
        while True:
            try:
                stream, size = _OUTPUT_HEADER.unpack(await self._reader.readexactly(_OUTPUT_HEADER.size))
                data = await self._reader.readexactly(size)
            except asyncio.IncompleteReadError:
                return b""
            if stream != _STDOUT:
                self._stderr = (self._stderr + data)[-_STDERR_BYTES:]
            elif data:
                return data

    @override
    async def exit_output(self) -> str:
        last_line = self._stderr.decode(errors="replace").strip().rpartition("\n")[2]
        if not last_line:
            return f"its container exited at once{_NOT_GLIBC}"
        return f"its container exited at once: {with_glibc_hint(last_line)}"

    @override
    async def out_of_memory(self) -> bool:
        def read_events() -> set[str]:
            # The container has removed itself, so only the daemon's events remember. They come a moment late.
            events = api().events(
                since=int(self._created_at), until=int(time.time()) + 2, filters={"container": self.name}, decode=True
            )
            return {event["Action"] for event in events}

        actions = await call_daemon(read_events, "list a sandbox's events")
        return "oom" in actions and "kill" not in actions

    @override
    async def over_disk(self) -> bool:
        # Most storage drivers have no quota. Measuring walks the files, so that waits until the host's disk has grown.
        host_disk_used = _host_disk_used()
        growth = 0
        if host_disk_used is not None and self._host_disk_used is not None:
            growth = host_disk_used - self._host_disk_used
        if self._written_bytes + growth > self._disk_bytes or time.time() - self._measured_at > _MEASURE_SECONDS:
            self._host_disk_used = host_disk_used
            self._measured_at = time.time()
            with suppress(Fault):  # The command then finds that the daemon has gone.
                self._written_bytes = await call_daemon(self._measure, "measure a sandbox")
        return self._written_bytes > self._disk_bytes

    @override
    async def set_network(self, *, connected: bool) -> None:
        change = api().connect_container_to_network if connected else api().disconnect_container_from_network
        await call_daemon(lambda: change(self.name, self._network), "change a sandbox's network")

    def _measure(self) -> int:
        containers = api().containers(size=True, filters={"name": self.name})
        return sum(container.get("SizeRw", 0) for container in containers)


def with_glibc_hint(error: str) -> str:
    """Add the likely cause to an error that says that the supervisor's Python could not be run."""
    if "no such file" in error or "GLIBC" in error:
        return error + _NOT_GLIBC
    return error


def remove_container(container: str) -> None:
    """Remove a container by its name or id, and wait until it has gone."""
    with suppress(NotFound):
        try:
            api().remove_container(container, force=True, v=True)
        except APIError as error:
            if error.status_code != 409:
                raise
            api().wait(container, timeout=60, condition="removed")  # It is removing itself.


def _host_disk_used() -> int | None:
    try:
        return shutil.disk_usage(data_folder()).used
    except (OSError, DockerException):
        return None
