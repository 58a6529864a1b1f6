"""Requests to pause, save, evaluate or stop a run, from its callbacks or from another process."""

import asyncio
from collections.abc import Awaitable
from typing import Literal, TypeVar

T = TypeVar("T")
ControlCommand = Literal["pause", "resume", "checkpoint", "stop"]


class WaitInterrupted(Exception):
    """A request has ended the wait for a batch, before the step moved any weight."""


class RunControl:
    """What a run has been asked to do.

    Anyone may make a request at any time. The training loop reads them at the end of each step, and clears those that
    it has carried out. A request to stop is never cleared.
    """

    def __init__(self) -> None:
        self.pause_requested = False
        self.save_requested = False
        self.evaluation_requested = False
        self.stop_requested = False
        self.stop_at_once = asyncio.Event()
        """Once this is set, a run that is ending does not wait for the checkpoint that it is writing."""
        self._changed = asyncio.Event()

    def request(self, command: ControlCommand) -> None:
        """Note a command, and wake the loop if it is paused or waits for agents."""
        match command:
            case "pause":
                self.pause_requested = True
            case "resume":
                self.pause_requested = False
            case "checkpoint":
                self.save_requested = True
            case "stop":
                self.stop_requested = True
        self._changed.set()

    async def wait_for_request(self) -> None:
        """Wait until the next command comes."""
        self._changed.clear()
        await self._changed.wait()

    async def unless_interrupted(self, work: Awaitable[T]) -> T:
        """Await work that may never end, such as a wait for agents elsewhere.

        Raises `WaitInterrupted`, and cancels the work, if the run is asked to pause, save or stop first.
        """
        task = asyncio.ensure_future(work)
        task.add_done_callback(lambda _: self._changed.set())
        try:
            while not task.done():
                if self.pause_requested or self.save_requested or self.stop_requested:
                    raise WaitInterrupted
                await self.wait_for_request()
            return task.result()
        finally:
            task.cancel()
