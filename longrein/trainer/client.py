"""The trainer, from the controller's side. This imports no torch."""

import asyncio
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import msgspec

from longrein.core.episodes import Group
from longrein.core.errors import LongreinError
from longrein.core.processes import child_process
from longrein.core.run_folder import RunFolder
from longrein.core.versions import Version
from longrein.telemetry.metrics import Metrics
from longrein.trainer.config import TrainerConfig
from longrein.trainer.protocol import Answer, Save, Start, Step

_Channel = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Trainer:
    def __init__(self, channels: list[_Channel]) -> None:
        self._channels = channels

    async def ready(self) -> Version:
        """Waits until the model has loaded, and gives the version that it is."""
        return (await self._answer())[0]

    async def step(self, groups: Sequence[Group]) -> tuple[Version, Metrics]:
        """Trains on the groups, and publishes the result."""
        return await self._ask(Step(list(groups)))

    async def save(self, folder: Path) -> None:
        await self._ask(Save(str(folder)))

    async def _ask(self, request: Step | Save) -> tuple[Version, Metrics]:
        for _, writer in self._channels:
            writer.write(msgspec.json.encode(request) + b"\n")
        return await self._answer()

    async def _answer(self) -> tuple[Version, Metrics]:
        async with asyncio.TaskGroup() as ranks:
            answers = [ranks.create_task(_read(reader)) for reader, _ in self._channels]
        first = answers[0].result()
        assert first.version is not None
        return first.version, first.metrics


async def _read(reader: asyncio.StreamReader) -> Answer:
    try:
        answer = msgspec.json.decode(await reader.readuntil(), type=Answer)
    except (asyncio.IncompleteReadError, ConnectionError) as error:
        await asyncio.sleep(60)  # The rank is exiting, and whoever watches it has the better message.
        raise LongreinError("The trainer hung up. See its log in the run folder.") from error
    if answer.error is not None:
        raise LongreinError(answer.error)
    return answer


@asynccontextmanager
async def start_trainer(
    config: TrainerConfig,
    run: RunFolder,
    model: Path,
    *,
    checkpoint: Path | None,
    version: int,
    env: dict[str, str],
) -> AsyncIterator[Trainer]:
    table, rendezvous = config.model_dump_json(serialize_as_any=True), str(run.scratch / "rendezvous")
    # Gloo has no keys, and every rank is on this machine.
    env = {"GLOO_SOCKET_IFNAME": "lo", **env, **config.env}
    async with AsyncExitStack() as stack:
        channels = []
        for rank in range(config.ranks):
            ours, theirs = socket.socketpair()
            reader, writer = await asyncio.open_unix_connection(sock=ours)
            stack.callback(writer.close)
            with theirs:
                command = [sys.executable, "-m", "longrein.trainer", str(theirs.fileno())]
                log = run.logs / f"trainer-{rank}.log"
                await stack.enter_async_context(child_process("trainer", command, log, env, [theirs.fileno()]))
            saved = str(checkpoint) if checkpoint else None
            start = Start(str(run.path), str(model), table, rank, rendezvous, saved, version)
            writer.write(msgspec.json.encode(start) + b"\n")
            channels.append((reader, writer))
        yield Trainer(channels)
