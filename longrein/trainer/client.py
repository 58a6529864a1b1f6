"""The trainer, from the controller's side. This imports no torch."""

import asyncio
import itertools
import socket
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import msgspec

from longrein.core.errors import LongreinError
from longrein.core.processes import alongside, child_process
from longrein.core.run_folder import RunFolder
from longrein.core.versions import Version
from longrein.telemetry.logs import warn_once
from longrein.telemetry.metrics import Metrics
from longrein.trainer.config import BackendConfig
from longrein.trainer.protocol import Answer, Evaluate, Job, Publish, Request, Save, Start, Step


class Trainer:
    """Ranks take requests in the order in which they are made."""

    def __init__(self, writers: list[asyncio.StreamWriter]) -> None:
        self._writers = writers
        self._numbers = itertools.count(1)
        self._answers = defaultdict[int, asyncio.Queue[Answer]](asyncio.Queue)

    async def ready(self) -> Version:
        """Waits until the model has loaded, and gives the version that it is."""
        return _version(await self._answer(0))

    async def learn(self, request: Step | Evaluate) -> Metrics:
        return (await self._ask(request)).metrics

    async def publish(self, step: int) -> Version:
        return _version(await self._ask(Publish(step)))

    def save(self, folder: Path) -> Awaitable[object]:
        """Saves the state as it is at this call. Training can go on before the result is awaited."""
        return self._ask(Save(str(folder)))

    def _ask(self, request: Request) -> Awaitable[Answer]:
        line = msgspec.json.encode(request) + b"\n"
        for writer in self._writers:
            writer.write(line)
        return self._answer(next(self._numbers))

    async def _answer(self, number: int) -> Answer:
        answers = [await self._answers[number].get() for _ in self._writers]
        del self._answers[number]
        for warning in answers[0].warnings:
            warn_once(warning)
        return answers[0]

    async def listen(self, reader: asyncio.StreamReader) -> None:
        """To one rank, until it fails."""
        try:
            while (answer := msgspec.json.decode(await reader.readuntil(), type=Answer)).error is None:
                self._answers[answer.number].put_nowait(answer)
        except (asyncio.IncompleteReadError, ConnectionError) as error:
            await asyncio.sleep(60)  # The rank is exiting, and whoever watches it has the better message.
            raise LongreinError("The trainer hung up. See its log in the run folder.") from error
        raise LongreinError(answer.error)


def _version(answer: Answer) -> Version:
    assert answer.version is not None
    return answer.version


@asynccontextmanager
async def start_trainer(config: BackendConfig, job: Job, env: dict[str, str]) -> AsyncIterator[Trainer]:
    run, writers = RunFolder(Path(job.run_dir)), list[asyncio.StreamWriter]()
    table, rendezvous = config.model_dump_json(serialize_as_any=True), str(run.scratch / "rendezvous")
    # Gloo has no keys, and every rank is on this machine.
    env = {"GLOO_SOCKET_IFNAME": "lo", **env, **config.env}
    trainer = Trainer(writers)
    async with AsyncExitStack() as stack:
        for rank in range(config.ranks):
            ours, theirs = socket.socketpair()
            reader, writer = await asyncio.open_unix_connection(sock=ours)
            stack.callback(writer.close)
            with theirs:
                command = [sys.executable, "-m", "longrein.trainer", str(theirs.fileno())]
                log = run.logs / f"trainer-{rank}.log"
                await stack.enter_async_context(child_process("trainer", command, log, env, [theirs.fileno()]))
            writer.write(msgspec.json.encode(Start(job, table, rank, rendezvous)) + b"\n")
            writers.append(writer)
            await stack.enter_async_context(alongside(trainer.listen(reader)))
        yield trainer
