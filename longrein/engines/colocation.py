"""How engines that share their GPUs with a trainer take turns with it."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager

from longrein.engines.clients.base import EngineClient


class GpuTurns:
    """Whose turn it is on the GPUs that some of a pool's engines share with the trainers.

    `sleep` and `wake` only say whose turn it is, and wait. Each engine's own task, in `follow`, makes the requests. So
    either call may be cancelled or repeated, and an engine that fails a request is started again like any other.

    The engines have the first turn. They size their caches by the memory that is free as they start, so none starts
    during a trainer's turn, and a trainer waits for one that is starting.
    """

    def __init__(self, colocated: Iterable[int]) -> None:
        """`colocated` has the numbers of the engines that share. The others never sleep."""
        self._colocated = frozenset(colocated)
        self.is_trainers_turn = False
        self._holding_memory = set(self._colocated)
        """The engines that may hold memory on the shared GPUs. That includes those that have yet to start."""
        self._asleep: set[int] = set()
        """The engines that can take no call, from before they fall asleep until after they have woken."""
        self._awake_locks = defaultdict[int, asyncio.Lock](asyncio.Lock)
        self._changed = asyncio.Condition()
        self._listeners: list[Callable[[], Awaitable[None]]] = []

    async def sleep(self) -> None:
        """Give the trainers the turn, and wait until no engine holds memory on their GPUs."""
        async with self._changed:
            self.is_trainers_turn = True
            self._changed.notify_all()
            await self._changed.wait_for(lambda: not self._holding_memory)

    async def wake(self) -> None:
        """Give the engines the turn, and wait until each one that sleeps has woken or is lost."""
        async with self._changed:
            self.is_trainers_turn = False
            self._changed.notify_all()
            await self._changed.wait_for(lambda: not self._asleep)

    async def wait_for_engines_turn(self) -> None:
        """Wait until the trainers' turn has ended, if they have it."""
        async with self._changed:
            await self._changed.wait_for(lambda: not self.is_trainers_turn)

    def is_asleep(self, number: int) -> bool:
        """Say whether an engine sleeps, or is on its way into sleep or out of it."""
        return number in self._asleep

    def stay_awake(self, number: int) -> asyncio.Lock:
        """Return a lock that can be had only while the engine is awake, and that keeps it so."""
        return self._awake_locks[number]

    @contextmanager
    def subscribed(self, listener: Callable[[], Awaitable[None]]) -> Iterator[None]:
        """Call the listener before each engine falls asleep and after it wakes, for the length of the block."""
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    @asynccontextmanager
    async def running(self, number: int) -> AsyncIterator[None]:
        """Wait until the engine may start. Its process must have ended by the end of the block."""
        if number in self._colocated:
            async with self._changed:
                await self._changed.wait_for(lambda: number in self._holding_memory or not self.is_trainers_turn)
                self._holding_memory.add(number)
        try:
            yield
        finally:
            async with self._changed:
                self._holding_memory.discard(number)
                self._asleep.discard(number)
                self._changed.notify_all()

    async def follow(self, number: int, client: EngineClient) -> None:
        """Have an engine that has started sleep through each of the trainers' turns, until this is cancelled."""
        if number not in self._colocated:
            return
        while True:
            async with self._changed:
                await self._changed.wait_for(lambda: self.is_trainers_turn)
            async with self.stay_awake(number):
                await self._sleep_through_turn(number, client)

    async def _sleep_through_turn(self, number: int, client: EngineClient) -> None:
        self._asleep.add(number)
        await self._tell_listeners()
        await client.offload()
        async with self._changed:
            self._holding_memory.discard(number)
            self._changed.notify_all()
            await self._changed.wait_for(lambda: not self.is_trainers_turn)
            self._holding_memory.add(number)
        await client.onload()
        self._asleep.discard(number)
        await self._tell_listeners()
        async with self._changed:
            self._changed.notify_all()

    async def _tell_listeners(self) -> None:
        await asyncio.gather(*(listener() for listener in self._listeners))
