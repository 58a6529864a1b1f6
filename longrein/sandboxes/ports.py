"""Letting one sandbox reach the servers that run in another, on the same ports of its own 127.0.0.1."""

import asyncio
import functools
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from longrein.runtime.http import listen_at
from longrein.sandboxes.sandbox import CONTROL_MOUNT, Sandbox
from longrein.types.errors import LongreinError

_Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]
_MOST_PORTS = 64
_JOIN_SECONDS = 10


@asynccontextmanager
async def forwarded_ports(servers: Sandbox, client: Sandbox) -> AsyncIterator[None]:
    """For the length of the block, each TCP port that listens in `servers` now also answers in `client`."""
    carriers: set[asyncio.Task[None]] = set()

    def on_call(port: int, connection: _Connection) -> None:
        carriers.add(carrier := asyncio.create_task(_carry(connection, servers, port)))
        carrier.add_done_callback(carriers.discard)

    async with AsyncExitStack() as stack:
        for port in (await servers.request("listening_ports"))["ports"][:_MOST_PORTS]:
            path = await stack.enter_async_context(_unix_socket(client, functools.partial(on_call, port)))
            await client.request("offer_port", port=port, unix_path=path)
        try:
            yield
        finally:
            for carrier in carriers:
                carrier.cancel()
            await asyncio.gather(*carriers, return_exceptions=True)


@asynccontextmanager
async def _unix_socket(sandbox: Sandbox, on_call: Callable[[_Connection], None]) -> AsyncIterator[str]:
    """Gives the socket's path inside the sandbox."""
    path = sandbox.control_folder / secrets.token_hex(8)
    with listen_at(path) as listener:
        server = await asyncio.start_unix_server(lambda *ends: on_call(ends), sock=listener)
        try:
            yield f"{CONTROL_MOUNT}/{path.name}"
        finally:
            server.close()
            path.unlink(missing_ok=True)


async def _carry(call: _Connection, servers: Sandbox, port: int) -> None:
    async with AsyncExitStack() as stack:
        stack.callback(call[1].close)
        # A server that has gone closes the call. If its sandbox has gone, the next request to that says so.
        with suppress(LongreinError, OSError):
            answers: asyncio.Queue[_Connection] = asyncio.Queue()
            async with _unix_socket(servers, answers.put_nowait) as path:
                # A request that is cut short would leave its answer for the next one.
                await asyncio.shield(servers.request("join_port", port=port, unix_path=path))
                async with asyncio.timeout(_JOIN_SECONDS):
                    answer = await answers.get()
            stack.callback(answer[1].close)
            await asyncio.gather(_pump(call[0], answer[1]), _pump(answer[0], call[1]))


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError, RuntimeError):  # uvloop raises RuntimeError for a stream that has closed.
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
        writer.write_eof()
