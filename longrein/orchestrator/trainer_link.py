"""A policy's trainer, as the engines' half of its weight transport reaches it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TypeVar

from longrein.engines.weight_sync.base import TrainerLost
from longrein.trainer.client import Trainer
from longrein.types.versions import Version

T = TypeVar("T")


class RunningTrainerLink:
    """The `TrainerLink` to one start of a trainer.

    Engines outlive a trainer, and ranks that are lost leave their calls unanswered. So every wait here ends with
    `TrainerLost` once `end` has been called.
    """

    def __init__(self, trainer: Trainer, between_steps: Callable[[], AbstractAsyncContextManager[object]]) -> None:
        """Inside `between_steps`, no step is taken, and the trainer's weights are those of its version."""
        self._trainer = trainer
        self._between_steps = between_steps
        self._ended = asyncio.Event()

    @property
    def addresses(self) -> Sequence[bytes]:
        """What each rank's sender gave as its address."""
        return self._trainer.sender_addresses

    def end(self) -> None:
        """Note that the trainer has ended, or that its weights may no longer be any version's."""
        self._ended.set()

    async def wait_until_stored(self) -> None:
        """Wait until the files of the versions published so far are in the store."""
        await self._unless_ended(self._trainer.wait_until_stored())

    @asynccontextmanager
    async def between_steps(self) -> AsyncIterator[Version]:
        """Keep the trainer from taking a step for the length of the block, and yield the version that it holds."""
        self._raise_if_ended()
        async with self._between_steps():
            self._raise_if_ended()
            yield self._trainer.version

    async def call_senders(self, message: bytes) -> bytes:
        """Pass a message to every rank's sender, and return rank 0's answer."""
        return await self._unless_ended(self._trainer.call_senders(message))

    async def take_snapshot(self) -> Version:
        """Have the trainer store its newest version whole, and return that version."""
        async with self.between_steps():
            return await self._unless_ended(self._trainer.snapshot())

    async def _unless_ended(self, work: Awaitable[T]) -> T:
        result = asyncio.ensure_future(work)
        ending = asyncio.create_task(self._ended.wait())
        try:
            await asyncio.wait([result, ending], return_when=asyncio.FIRST_COMPLETED)
            self._raise_if_ended()
            return result.result()
        finally:
            result.cancel()
            ending.cancel()

    def _raise_if_ended(self) -> None:
        if self._ended.is_set():
            raise TrainerLost("The trainer has ended.")
