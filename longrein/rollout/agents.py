"""The two ways in which an agent runs: as a program in a sandbox, or as a function in this process."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

from longrein.gateway.client import OpenedEpisode
from longrein.harnesses.base import Assignment, Harness
from longrein.rollout.agent_loop import AgentLoop
from longrein.runtime.clock import PausedSeconds, done_within
from longrein.runtime.threads import in_own_thread
from longrein.sandboxes.base import Sandboxes
from longrein.sandboxes.sandbox import CommandResult, Sandbox, SandboxError, our_doing
from longrein.tasks.envs.referee import Play, models_play, score_after_hang
from longrein.tasks.staging import staged
from longrein.tasks.task import Score, Task
from longrein.telemetry.logs import warn_once
from longrein.types.errors import Fault, LongreinError
from longrein.types.turns import DEFAULT_POLICY

T = TypeVar("T")
_OUR_CANCEL = "The episode is over."


@dataclass(frozen=True)
class Ended:
    result: CommandResult
    logs: dict[str, str] = field(default_factory=dict)
    returned: Any = None


class Agent(Protocol):
    @property
    def sandboxes(self) -> Sandboxes | None: ...

    def prepare(self, task: Task) -> AbstractAsyncContextManager[Sandbox | None]:
        """All that can be done before the episode has a slot."""

    async def run(
        self, task: Task, sandbox: Sandbox | None, episode: OpenedEpisode, timeout: float, paused_seconds: PausedSeconds
    ) -> Ended: ...


@dataclass(frozen=True)
class SandboxedAgent:
    harness: Harness
    sandboxes: Sandboxes
    socket_folder: Path
    context_window: int

    def prepare(self, task: Task) -> AbstractAsyncContextManager[Sandbox]:
        return staged(self.sandboxes, task, list(filter(None, [self.harness.bundle()])), self.socket_folder)

    async def run(
        self, task: Task, sandbox: Sandbox | None, episode: OpenedEpisode, timeout: float, paused_seconds: PausedSeconds
    ) -> Ended:
        assert sandbox is not None
        reply = min(episode.max_tokens or 32_000, self.context_window // 4)
        # Not the model's real name, from which harnesses guess prompts, limits and providers.
        url, key, user = f"{sandbox.gateway_url}/v1", episode.api_key, task.sandbox.user
        assignment = Assignment(task.prompt, url, key, DEFAULT_POLICY, self.context_window, reply, task.benchmark)
        try:
            launch = self.harness.launch(assignment)
        except Exception as error:  # It may be the user's own class.
            raise LongreinError(f"launch() of the harness {self.harness.kind} failed: {error!r}") from error
        with our_doing("The harness's files cannot be put in the sandbox"):
            await sandbox.write(launch.files, user=user)
        command = list(launch.command)
        if bundle := self.harness.bundle():
            command[0] = bundle.program(command[0])
        try:
            result = await sandbox.run(
                command, env=launch.env, stdin=launch.stdin, user=user, timeout=timeout, paused_seconds=paused_seconds
            )
        except SandboxError as error:
            result = CommandResult(137, "", str(error), "memory")
        with suppress(SandboxError):  # The agent can have filled the memory.
            return Ended(result, await sandbox.read_logs(launch.logs) if launch.logs else {})
        return Ended(result)


@dataclass(frozen=True)
class FunctionAgent:
    """Each episode has a thread and an event loop of its own, so a blocking call holds up nothing else."""

    function: Callable[[Task, str], Awaitable[Any]]
    sandboxes = None

    def prepare(self, task: Task) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def run(
        self, task: Task, sandbox: Sandbox | None, episode: OpenedEpisode, timeout: float, paused_seconds: PausedSeconds
    ) -> Ended:
        base_url = f"{episode.base_url.removesuffix('/v1')}/e/{episode.api_key}/v1"
        play = Play()
        ended = await _in_own_loop(self._call(task, base_url, play), timeout, paused_seconds)
        if ended is not None:
            return ended
        out_of_time = CommandResult(137, "", "", "time")
        if task.env is None:
            return Ended(out_of_time, returned=0.0)
        # Apart from the model's, all of that time was the environment's.
        score = await _in_own_loop(score_after_hang(task, play), timeout, None)
        if score is None:
            raise Fault(f"The environment of {task.id} took more than rollout.timeout, {timeout:g} s.")
        return Ended(out_of_time, returned=score)

    async def _call(self, task: Task, base_url: str, play: Play) -> Ended:
        models_play.set(play)
        try:
            returned = await self.function(task, base_url)
        except Fault:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:  # noqa: BLE001
            # It counts as a program that exits with 1, since agent libraries raise on a reply that they dislike.
            if error.args != (_OUR_CANCEL,):
                warn_once(f"The harness raised {type(error).__name__}. The episode's stderr has the traceback.")
            return Ended(CommandResult(1, "", traceback.format_exc()), returned=0.0)
        printed = "" if returned is None or isinstance(returned, Score) else str(returned)
        return Ended(CommandResult(0, printed, ""), returned=returned)


async def _in_own_loop(work: Coroutine[Any, Any, T], timeout: float, paused_seconds: PausedSeconds | None) -> T | None:
    """None if it does not end in time."""
    loop = AgentLoop()
    working = loop.create_task(work)
    running = in_own_thread(lambda: loop.run_and_close(working))
    try:
        in_time = await done_within(running, timeout, paused_seconds)
    finally:
        running.cancel()
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(working.cancel, _OUR_CANCEL)
    return running.result() if in_time else None
