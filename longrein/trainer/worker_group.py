"""The trainer, from the controller's side. This imports no torch."""

import asyncio
import itertools
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Protocol

import msgspec

from longrein.config.base import table_of
from longrein.runtime.processes import background_task, child_process
from longrein.telemetry.logs import warn_once
from longrein.telemetry.metrics import Metrics
from longrein.trainer.config import BackendConfig
from longrein.trainer.protocol import Evaluate, Publish, Request, Save, Snapshot, Start, Step, TrainJob, WorkerReply
from longrein.types.errors import LongreinError, ProcessLost
from longrein.types.versions import Version


class Channel(Protocol):
    def ask(self, request: Start | Request) -> Awaitable[WorkerReply]:
        """Sends it at once. A rank takes requests in the order in which they are made."""

    def lost(self) -> Awaitable[object]:
        """Wait until the rank has failed or gone, after which it answers nothing."""


class Trainer:
    version: Version
    """The last that it has published, or loaded."""

    def __init__(self, channels: Sequence[Channel]) -> None:
        self._channels = channels

    async def start(self, config: BackendConfig, job: TrainJob, rendezvous: str, *, own_gpus: bool = False) -> None:
        """`own_gpus` says that each rank sees only its own."""
        table = msgspec.json.encode(table_of(config)).decode()
        starts = [Start(job, table, rank, rendezvous, 0 if own_gpus else rank) for rank in range(config.ranks)]
        await self._version(_first([channel.ask(start) for channel, start in zip(self._channels, starts, strict=True)]))

    async def learn(self, request: Step | Evaluate) -> Metrics:
        return (await self._ask(request)).metrics

    async def publish(self, step: int) -> Version:
        return await self._version(self._ask(Publish(step)))

    async def snapshot(self) -> Version:
        """Stores the last version whole. No step may have been taken since."""
        return await self._version(self._ask(Snapshot()))

    def save(self, folder: Path) -> Awaitable[object]:
        """Saves the state as it is at this call. Training can go on before the result is awaited."""
        return self._ask(Save(str(folder)))

    def ranks_lost(self) -> list[Awaitable[object]]:
        """For each rank, a wait that ends once that rank has failed or gone."""
        return [channel.lost() for channel in self._channels]

    def _ask(self, request: Request) -> Awaitable[WorkerReply]:
        return _first([channel.ask(request) for channel in self._channels])

    async def _version(self, asked: Awaitable[WorkerReply]) -> Version:
        version = (await asked).version
        assert version is not None
        self.version = version
        return version


async def _first(asked: list[Awaitable[WorkerReply]]) -> WorkerReply:
    answer = (await asyncio.gather(*asked))[0]
    for warning in answer.warnings:
        warn_once(warning)
    return answer


class _Pipe:
    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer, self._numbers = writer, itertools.count()
        self._answers: dict[int, asyncio.Future[WorkerReply]] = {}
        self._lost = asyncio.Event()

    def ask(self, request: Start | Request) -> Awaitable[WorkerReply]:
        self._writer.write(msgspec.json.encode(request) + b"\n")
        return asyncio.shield(self._answers.setdefault(next(self._numbers), asyncio.Future()))

    def lost(self) -> Awaitable[object]:
        return self._lost.wait()

    async def listen(self, reader: asyncio.StreamReader) -> None:
        """Until the rank fails."""
        try:
            while (answer := msgspec.json.decode(await reader.readuntil(), type=WorkerReply)).error is None:
                self._answers.pop(answer.number).set_result(answer)
        except (asyncio.IncompleteReadError, ConnectionError) as error:
            self._lost.set()
            await asyncio.sleep(60)  # The rank is exiting, and whoever watches it has the better message.
            raise ProcessLost("The trainer hung up. See its log.") from error
        self._lost.set()
        raise LongreinError(answer.error)


@asynccontextmanager
async def rank_process(log: Path, env: dict[str, str]) -> AsyncIterator[Channel]:
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_unix_connection(sock=ours)
    async with AsyncExitStack() as stack:
        stack.callback(writer.close)
        with theirs:
            command = [sys.executable, "-m", "longrein.trainer", str(theirs.fileno())]
            await stack.enter_async_context(child_process("trainer", command, log, env, [theirs.fileno()]))
        await stack.enter_async_context(background_task((pipe := _Pipe(writer)).listen(reader)))
        yield pipe


@asynccontextmanager
async def start_trainer(config: BackendConfig, job: TrainJob, env: dict[str, str]) -> AsyncIterator[Trainer]:
    """On this machine. It waits until the model has loaded."""
    run = job.run
    run.scratch.mkdir(parents=True, exist_ok=True)
    env = {"GLOO_SOCKET_IFNAME": "lo", **env, **config.env}  # Gloo has no keys.
    async with AsyncExitStack() as stack:
        processes = [rank_process(run.logs / f"trainer-{rank}.log", env) for rank in range(config.ranks)]
        trainer = Trainer([await stack.enter_async_context(process) for process in processes])
        await trainer.start(config, job, f"file://{run.scratch}/rendezvous")
        yield trainer
