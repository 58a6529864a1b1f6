"""Calling the ranks of a trainer, wherever they run. This module imports no torch.

A `WorkerGroup` sends each request to every rank, through one `RankTransport` for each. The subprocess transport is
here, and Ray's is in `orchestrator/launchers/ray/trainer.py`. The ranks' side is `rank_server.py`.
"""

import asyncio
import itertools
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from types import NoneType
from typing import Any, Protocol, TypeVar

import msgspec

from longrein.config.base import table_of
from longrein.runtime.accelerator import with_allocator_settings
from longrein.runtime.processes import background_task, child_process
from longrein.runtime.run_folder import PolicyFolder
from longrein.telemetry.logs import warn_once
from longrein.trainer import rpc
from longrein.trainer.config import BackendConfig
from longrein.trainer.rpc import CallErrorKind, JobT, StartRequest, WorkerReply
from longrein.types.errors import Fault, LongreinError, ProcessLost, RequestError

ResultT = TypeVar("ResultT")

EXIT_SECONDS = 60
"""How long a rank that has closed its socket may take to exit."""


class RankTransport(Protocol):
    """A connection to one rank.

    The rank begins requests in the order in which they are sent, and may answer them in another. A transport lives in
    an `async with` block. If its rank dies or fails for good, that block fails with the cause, which cancels whatever
    awaits a reply inside it. Calls to a lost rank are left unanswered, so that no vaguer error arrives first.
    """

    def send(self, request: bytes) -> Awaitable[WorkerReply]:
        """Send an encoded request now, whether or not the reply is awaited yet."""

    def lost(self) -> Awaitable[object]:
        """Wait until the rank has failed or gone, after which it answers nothing."""


class WorkerGroup:
    """The ranks of one trainer, called as one.

    Ranks work in step, so every call goes to all of them. It ends when all have answered, with the first rank's result.
    """

    def __init__(self, transports: Sequence[RankTransport]) -> None:
        self._transports = transports

    async def start(self, requests: Sequence[StartRequest[Any]]) -> None:
        """Give each rank its own start request, and wait until all have loaded the model."""
        await self.call_each(requests, NoneType)

    def call(self, request: msgspec.Struct, result_type: type[ResultT]) -> Awaitable[ResultT]:
        """Send the same request to every rank now. The result may be awaited after later calls."""
        encoded = rpc.encode(request)
        replies = [transport.send(encoded) for transport in self._transports]
        return _first_result(replies, result_type)

    def call_each(self, requests: Sequence[msgspec.Struct], result_type: type[ResultT]) -> Awaitable[ResultT]:
        """Send each rank its own request now. The result may be awaited after later calls."""
        replies = []
        for transport, request in zip(self._transports, requests, strict=True):
            replies.append(transport.send(rpc.encode(request)))
        return _first_result(replies, result_type)

    def ranks_lost(self) -> list[Awaitable[object]]:
        """Return a wait for each rank, which ends once that rank has failed or gone."""
        return [transport.lost() for transport in self._transports]


async def _first_result(pending: list[Awaitable[WorkerReply]], result_type: type[ResultT]) -> ResultT:
    replies = await asyncio.gather(*pending)
    for warning in replies[0].warnings:
        warn_once(warning)
    for reply in replies:
        if reply.error is None:
            continue
        if reply.error.kind is CallErrorKind.REFUSED:
            raise RequestError(reply.error.message)
        raise Fault(reply.error.message)
    result: ResultT = rpc.decode(replies[0].result, result_type)
    return result


def start_requests(
    config: BackendConfig, job: JobT, rendezvous: str, *, own_gpus: bool = False
) -> list[StartRequest[JobT]]:
    """Make each rank's start request. `own_gpus` says that a rank's process sees no GPU but its own."""
    table = msgspec.json.encode(table_of(config)).decode()
    return [
        StartRequest(job=job, config=table, rank=rank, rendezvous=rendezvous, gpu=0 if own_gpus else rank)
        for rank in range(config.processes)
    ]


class SubprocessTransport:
    """A connection to a rank that is a child of this process."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._call_ids = itertools.count()
        self._pending: dict[int, asyncio.Future[WorkerReply]] = {}
        self._lost = asyncio.Event()

    def send(self, request: bytes) -> Awaitable[WorkerReply]:
        """Write a request to the rank's socket now, and return a wait for its reply."""
        call_id = next(self._call_ids)
        self._pending[call_id] = asyncio.Future()
        self._writer.write(rpc.frame(call_id, request))
        return asyncio.shield(self._pending[call_id])  # The reply comes even if the caller is cancelled.

    def lost(self) -> Awaitable[object]:
        """Wait until the rank has failed or gone."""
        return self._lost.wait()

    async def read_replies(self, reader: asyncio.StreamReader) -> None:
        """Hand each reply to its caller, until the rank reports a fatal error or hangs up, and then raise."""
        while True:
            try:
                call_id, length = rpc.FRAME_HEADER.unpack(await reader.readexactly(rpc.FRAME_HEADER.size))
                reply: WorkerReply = rpc.decode(await reader.readexactly(length), WorkerReply)
            except (asyncio.IncompleteReadError, ConnectionError) as error:
                self._lost.set()
                # The rank is most likely exiting, which `child_process` reports with the end of its log. But it can
                # hang on its way out, as in a collective that its peers have left.
                await asyncio.sleep(EXIT_SECONDS)
                raise ProcessLost("The trainer hung up, and has not exited. See its log.") from error
            if reply.error is not None and reply.error.kind is CallErrorKind.FATAL:
                self._lost.set()
                raise LongreinError(reply.error.message)
            self._pending.pop(call_id).set_result(reply)


@asynccontextmanager
async def rank_process(module: str, log: Path, env: dict[str, str]) -> AsyncIterator[RankTransport]:
    """Run `python -m MODULE` as one rank for the length of the block. The module calls `serve_rank`."""
    env = with_allocator_settings(env)
    parent_end, child_end = socket.socketpair()
    reader, writer = await asyncio.open_unix_connection(sock=parent_end)
    async with AsyncExitStack() as stack:
        stack.callback(writer.close)
        with child_end:
            command = [sys.executable, "-m", module, str(child_end.fileno())]
            await stack.enter_async_context(child_process("trainer", command, log, env, [child_end.fileno()]))
        transport = SubprocessTransport(writer)
        await stack.enter_async_context(background_task(transport.read_replies(reader)))
        yield transport


@asynccontextmanager
async def local_workers(
    module: str, config: BackendConfig, job: object, folder: PolicyFolder, env: dict[str, str]
) -> AsyncIterator[WorkerGroup]:
    """Run all ranks on this machine for the length of the block, which is entered once they have loaded the model."""
    folder.scratch.mkdir(parents=True, exist_ok=True)
    env = {"GLOO_SOCKET_IFNAME": "lo", **env, **config.env}  # Gloo has no keys, so it stays on loopback.
    async with AsyncExitStack() as stack:
        transports = []
        for rank in range(config.processes):
            process = rank_process(module, folder.logs / f"trainer-{rank}.log", env)
            transports.append(await stack.enter_async_context(process))
        workers = WorkerGroup(transports)
        await workers.start(start_requests(config, job, f"file://{folder.scratch}/rendezvous"))
        yield workers
