"""The two ways in which an agent runs: as a program in a sandbox, or as a function in this process."""

import asyncio
import functools
import threading
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from longrein.core.clock import Excused, done_within
from longrein.core.errors import Fault
from longrein.core.turns import DEFAULT_POLICY
from longrein.gateway.client import OpenedEpisode
from longrein.harnesses.harness import Assignment, Harness
from longrein.sandboxes.base import Sandboxes
from longrein.sandboxes.sandbox import CommandResult, Sandbox, SandboxError
from longrein.tasks.task import Task
from longrein.telemetry.logs import warn_once


@dataclass(frozen=True)
class Ended:
    result: CommandResult
    sandbox: Sandbox | None = None
    logs: dict[str, str] = field(default_factory=dict)
    returned: Any = None


class Agent(Protocol):
    def run(
        self, task: Task, episode: OpenedEpisode, timeout: float, excused: Excused
    ) -> AbstractAsyncContextManager[Ended]:
        """Runs the agent to its end. What it leaves stays, for the verifier, until the block is over."""


@dataclass(frozen=True)
class SandboxedAgent:
    harness: Harness
    sandboxes: Sandboxes
    socket_folder: Path
    context_window: int
    max_tokens: int | None

    @asynccontextmanager
    async def run(self, task: Task, episode: OpenedEpisode, timeout: float, excused: Excused) -> AsyncIterator[Ended]:
        bundles = list(filter(None, [self.harness.bundle()]))
        async with self.sandboxes.open(image=task.image, bundles=bundles, gateway=self.socket_folder) as sandbox:
            reply = min(self.max_tokens or 32_000, self.context_window // 4)
            # Not the model's real name, from which harnesses guess prompts, limits and providers.
            url, key = f"{sandbox.gateway_url}/v1", episode.api_key
            launch = self.harness.launch(Assignment(task.prompt, url, key, DEFAULT_POLICY, self.context_window, reply))
            try:
                await sandbox.write({**task.files, **launch.files})
            except SandboxError as error:
                raise Fault(f"The task's files cannot be put in the sandbox: {error}") from error
            logs = {}
            try:
                result = await sandbox.run(
                    launch.command, env=launch.env, stdin=launch.stdin, timeout=timeout, excused=excused
                )
            except SandboxError as error:
                result = CommandResult(137, "", str(error), "memory")
            with suppress(SandboxError):  # The agent can have filled the memory.
                logs = await sandbox.read_logs(launch.logs) if launch.logs else {}
            yield Ended(result, sandbox, logs)


@dataclass(frozen=True)
class FunctionAgent:
    function: Callable[[Task, str], Awaitable[Any]]

    @asynccontextmanager
    async def run(self, task: Task, episode: OpenedEpisode, timeout: float, excused: Excused) -> AsyncIterator[Ended]:
        async def call() -> Ended:
            try:
                returned = await self.function(task, f"{episode.base_url.removesuffix('/v1')}/e/{episode.api_key}/v1")
            except Fault:
                raise
            except (Exception, SystemExit) as error:  # noqa: BLE001
                # It counts as a program that exits with 1, since agent libraries raise on a reply that they dislike.
                warn_once(f"The harness raised {type(error).__name__}. The episode's stderr has the traceback.")
                return Ended(CommandResult(1, "", traceback.format_exc()), returned=0.0)
            return Ended(CommandResult(0, "" if returned is None else str(returned), ""), returned=returned)

        running = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call(), _agents_loop()))
        try:
            in_time = await done_within(running, timeout, excused)
        finally:
            running.cancel()
        yield running.result() if in_time else Ended(CommandResult(137, "", "", "time"), returned=0.0)


@functools.cache
def _agents_loop() -> asyncio.AbstractEventLoop:
    """Not the gateway's, on which a function that made a blocking call would wait for ever."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="agents", daemon=True).start()
    return loop
