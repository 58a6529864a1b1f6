"""HTTP servers that run inside the caller's event loop."""

import asyncio
import errno
import hmac
import ipaddress
import os
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from longrein.runtime.connections import BoundedConnection, connection_limit
from longrein.types.errors import LongreinError

T = TypeVar("T")
_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")
"""The last two are how a container reaches its host's loopback. No web site can have any of these names."""


def listen(host: str, port: int) -> socket.socket:
    """Take a TCP port at once, so that a clash is reported before any long work. Port 0 picks a free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise LongreinError(f"Port {port} is in use. Stop what holds it, or choose another.") from error
        raise LongreinError(f"Cannot listen on {host}:{port}: {error.strerror}.") from error
    # Connections inherit this. Without it, a reply's body can wait 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def listen_at(path: Path) -> Iterator[socket.socket]:
    """Listen on a Unix socket, to which any user who can see its folder may connect."""
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        with socket.socket(socket.AF_UNIX) as listener:
            # An address holds 107 bytes, and a TMPDIR can be longer.
            listener.bind(f"/proc/self/fd/{folder}/{path.name}" if sys.platform == "linux" else str(path))
            listener.listen(4096)
            path.chmod(0o666)
            yield listener
    finally:
        os.close(folder)


def url_of(listener: socket.socket) -> str:
    """Return the URL at which this machine reaches a TCP listener."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    """Return whether only this machine can reach a TCP listener."""
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def has_local_host(request: Request) -> bool:
    """Return whether a request's Host header names this machine. Any site can point a name of its own at 127.0.0.1."""
    host = request.headers.get("host", "")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        return name.lower() in _LOCAL_NAMES or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def could_be_web_page(request: Request) -> bool:
    """Return whether a web page may have sent this request.

    Any page that is open in a browser can post to loopback. The browser then always adds an Origin header.
    """
    return "origin" in request.headers or not has_local_host(request)


def bearer(request: Request) -> str:
    """Return a request's bearer token, or an empty string if it has none."""
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def same_key(given: str, expected: str) -> bool:
    """Compare two keys in constant time."""
    return hmac.compare_digest(given.encode(), expected.encode())


async def unless_disconnected(request: Request, work: Awaitable[T]) -> T | None:
    """Await the work, or cancel it and return None if the client goes away. The body must have been read."""

    async def watch(deadline: asyncio.Timeout) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch(deadline))
            try:
                return await work
            finally:
                watcher.cancel()
    except TimeoutError:
        if not deadline.expired():
            raise
        return None


class _EmbeddedServer(uvicorn.Server):
    """A server that stops as soon as it is told to. uvicorn's own polls for that, and then waits for a fixed time."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stopping = asyncio.Event()

    async def main_loop(self) -> None:
        ticking = asyncio.create_task(super().main_loop())  # It keeps the Date header current.
        try:
            await self.stopping.wait()
        finally:
            ticking.cancel()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        for listener in sockets or []:
            listener.close()
        while True:
            # Handlers treat a lost connection as a client that went away, and clean up after it.
            for connection in list(self.server_state.connections):
                connection.transport.abort()
            await asyncio.sleep(0.005)
            if not self.server_state.connections and not self.server_state.tasks:
                return

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals belong to the command that started us.


@asynccontextmanager
async def serving(app: ASGIApp, listener: socket.socket) -> AsyncIterator[None]:
    """Serve an app on a listening socket for the length of the block. Open connections are cut when it ends."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):  # A client may leave while its body is being read, and that is no error.
            await app(scope, receive, send)

    config = uvicorn.Config(
        answer,
        http=cast(type[asyncio.Protocol], partial(BoundedConnection, waiting={}, limit=connection_limit())),
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",  # Its warnings are of malformed requests, with which a client could fill the log.
        access_log=False,
        proxy_headers=False,
        backlog=4096,
        # Longer than clients keep an idle connection, so that they never reuse one that we are closing.
        timeout_keep_alive=620,
    )
    server = _EmbeddedServer(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.stopping.set()
        await task
