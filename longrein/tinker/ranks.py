"""The trainer's ranks, from the server's side."""

import asyncio
import multiprocessing
import sys
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

from longrein.runtime.processes import child_process
from longrein.runtime.run_folder import RunFolder
from longrein.trainer.config import BackendConfig
from longrein.types.errors import LongreinError, ProcessLost

Method = Literal["start", "create", "unload", "run", "step", "save", "export", "score"]
"""Of `rank.Adapters`."""


class Ranks:
    def __init__(self, channels: Sequence["Connection[Any, Any]"]) -> None:
        self._channels, self._thread = channels, ThreadPoolExecutor(1)
        self.lost = asyncio.Event()
        """Is set once a call has found a rank gone."""

    async def call(self, method: Method, *arguments: Any) -> Any:
        """Calls run one at a time, in the order in which they are made."""
        try:
            answers = await asyncio.wrap_future(self._thread.submit(self._call, method, arguments))
        except (EOFError, OSError) as error:
            self.lost.set()
            await asyncio.sleep(60)  # A rank is exiting, and whoever watches it has the better message.
            raise ProcessLost("The trainer hung up. See its log.") from error
        for answer in answers:
            if isinstance(answer, LongreinError):
                raise answer
        return answers[0]

    def _call(self, *request: Any) -> list[Any]:
        for channel in self._channels:
            channel.send(request)
        return [channel.recv() for channel in self._channels]


@asynccontextmanager
async def start_ranks(config: BackendConfig, model: Path, run: RunFolder, env: dict[str, str]) -> AsyncIterator[Ranks]:
    """Waits until the model has loaded."""
    env, channels = {"GLOO_SOCKET_IFNAME": "lo", **env, **config.env}, []
    async with AsyncExitStack() as stack:
        for rank in range(config.ranks):
            ours, theirs = multiprocessing.Pipe()
            channels.append(ours)
            with theirs:
                command = [sys.executable, "-m", "longrein.tinker.rank", str(theirs.fileno()), str(rank)]
                log = run.logs / f"trainer-{rank}.log"
                await stack.enter_async_context(child_process("trainer", command, log, env, [theirs.fileno()]))
        await (ranks := Ranks(channels)).call("start", model, config, f"file://{run.scratch}/rendezvous")
        yield ranks
