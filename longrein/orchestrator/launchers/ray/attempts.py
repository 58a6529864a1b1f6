"""A player's tries at episodes, which a controller elsewhere takes forward one stage at a time."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from longrein.rollout.runner import Slot
from longrein.types.episodes import Outcome
from longrein.types.errors import Fault

Play = Callable[[Slot], Coroutine[Any, Any, tuple[str, Outcome]]]


class _Try:
    def __init__(self, play: Play) -> None:
        self.prepared, self.admitted, self.played = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.playing = asyncio.create_task(play(self._slot()))
        self.playing.add_done_callback(self._end)

    def _end(self, _: object) -> None:
        self.prepared.set()
        self.played.set()

    @asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        self.prepared.set()
        await self.admitted.wait()
        try:
            yield
        finally:
            self.played.set()


class Tries:
    def __init__(self) -> None:
        self._open: dict[int, _Try] = {}
        self._ending: set[asyncio.Future[Any]] = set()

    async def prepare(self, key: int, play: Play) -> bool:
        """Whether it now waits for a slot. If not, it has failed."""
        self._open[key] = held = _Try(play)
        await held.prepared.wait()
        return not held.playing.done()

    async def run_agent(self, key: int) -> None:
        held = self._held(key)
        held.admitted.set()
        await held.played.wait()

    async def outcome(self, key: int) -> tuple[str, Outcome]:
        await asyncio.wait([self._held(key).playing])
        playing = self._held(key).playing
        del self._open[key]
        return playing.result()

    def cancel(self, key: int) -> None:
        if held := self._open.pop(key, None):
            held.playing.cancel()
            self._ending.add(ending := asyncio.gather(held.playing, return_exceptions=True))
            ending.add_done_callback(self._ending.discard)

    async def close(self) -> None:
        """Waits for those cancelled earlier too, which still need their gateway and their sandbox to end."""
        for key in list(self._open):
            self.cancel(key)
        await asyncio.gather(*self._ending)

    def _held(self, key: int) -> _Try:
        if key not in self._open:
            raise Fault("Its sandbox worker was stopped.")
        return self._open[key]
