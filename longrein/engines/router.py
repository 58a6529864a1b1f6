"""A gateway's view of the engines. It places each generation, and moves it on if its engine is lost."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp
import msgspec
import numpy as np
from msgspec.structs import replace

from longrein.engines.apis import CLIENTS
from longrein.engines.clients.base import SILENCE_SECONDS, Api, EngineClient, EngineLost, Generation, OnTokens
from longrein.engines.routing import choose
from longrein.telemetry.logs import log
from longrein.types.errors import Fault
from longrein.types.turns import Ids, Sampling, as_ids

_TRIES = 3
"""Engines that one call may lose, since it may be what kills them."""
_SHUNNED_SECONDS = 5


class EngineState(msgspec.Struct, frozen=True):
    api: Api
    url: str
    context_length: int
    dtype: str
    version: int | None = None
    """None for an engine whose weights are someone else's to change."""
    adapter: str | None = None
    pausing: bool = False
    tells_experts: bool = False


@dataclass
class SessionAffinity:
    """What the router remembers of one episode."""

    task: str
    cache: str
    """Where caches outlive an update, an episode shares them only with those that have the same name here."""
    home: str | None = None
    version: int = 0


class Router:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        key: str,
        states: Sequence[EngineState],
        *,
        tended: bool = False,
        keeps_kv: bool = False,
    ) -> None:
        """`tended` says that someone brings lost engines back and calls `announce`, so that calls can wait."""
        self._session, self._key, self._tended, self.keeps_kv = session, key, tended, keeps_kv
        self.context_length = min((state.context_length for state in states), default=0)
        self.states = list(states)
        self._loads, self._pauses = Counter[str](), Counter[str]()
        self._shunned: dict[str, float] = {}
        self._changed = asyncio.Event()

    @classmethod
    async def attach(cls, session: aiohttp.ClientSession, key: str, **urls: Sequence[str]) -> "Router":
        """To running engines, listed by their API."""
        engines = [client(session, url, key) for api, client in CLIENTS.items() for url in urls.get(api, ())]
        return cls(session, key, [await describe(engine) for engine in engines])

    @property
    def tells_experts(self) -> bool:
        return any(state.tells_experts for state in self.states)

    async def announce(self, states: Sequence[EngineState]) -> None:
        self.states = list(states)
        self._pauses.update(state.url for state in states if state.pausing)
        self._changed.set()

    async def generate(
        self,
        seat: SessionAffinity,
        prompt: Ids,
        sampling: Sampling,
        stop_ids: list[int],
        alternatives: int,
        on_tokens: OnTokens,
        routes_from: int | None = None,
    ) -> Generation:
        done, lost = Generation(), list[EngineLost]()

        async def on_more(part: Generation) -> None:
            if on_tokens is not None:
                await on_tokens(done + part)

        while True:
            state, part = await self._place(seat, lost), Generation()
            engine, pauses = CLIENTS[state.api](self._session, state.url, self._key), self._pauses[state.url]
            given, left = prompt, sampling
            if done.ids:
                given = np.concatenate([prompt, as_ids(done.ids)])
                left = replace(sampling, max_tokens=sampling.max_tokens and sampling.max_tokens - len(done.ids))
            self._loads[state.url] += 1
            try:
                await engine.generate(
                    given,
                    left,
                    stop_ids,
                    alternatives=alternatives,
                    # Streaming costs CPU, and pays only if someone reads it or another engine could go on from it.
                    on_tokens=on_more if on_tokens or len(self.states) > 1 else None,
                    into=part,
                    adapter=state.adapter,
                    cache=seat.cache if self.keeps_kv else None,
                    routes_from=routes_from if state.tells_experts else None,
                )
            except EngineLost as error:
                lost.append(error)
                self._shunned[state.url] = time.monotonic() + _SHUNNED_SECONDS
                if not (part.versions or state.version is None or state.pausing or self._pauses[state.url] > pauses):
                    part.versions = [state.version] * len(part.ids)  # vLLM tells them only at the end.
                # A penalty or a grammar depends on where the reply began, so such a reply can only start again.
                resumable = not sampling.steered and len(part.versions) == len(part.ids)
                if len(lost) == _TRIES or (on_tokens and part.ids and not resumable):
                    raise
                part = part if resumable else Generation()
            finally:
                self._loads[state.url] -= 1
            done += self._labelled(part, state, seat)
            if done.finish_reason is None and len(done.ids) == sampling.max_tokens:
                done.finish_reason = "length"
            if done.finish_reason is not None:
                return done
            if done.ids:
                log.info(f"A reply goes on elsewhere after {len(done.ids)} tokens, as {state.url} was lost.")

    def _labelled(self, part: Generation, state: EngineState, seat: SessionAffinity) -> Generation:
        if state.version is not None and part.ids:
            if state.adapter is not None:
                part.versions = [state.version] * len(part.ids)
            if part.versions[0] < state.version:
                raise Fault(f"The engine at {state.url} has lost version {state.version}. Was it restarted?")
            seat.version = max(seat.version, part.versions[-1])
        return part

    async def _place(self, seat: SessionAffinity, lost: list[EngineLost]) -> EngineState:
        """Never on weights older than the episode has seen, and on an engine that is pausing only if it is home."""
        deadline = time.monotonic() + SILENCE_SECONDS
        while True:
            now = time.monotonic()
            fit = [state for state in self.states if state.version is None or state.version >= seat.version]
            sound = [state for state in fit if self._shunned.get(state.url, 0) < now]
            if not (sound or lost or self._tended):
                sound = fit
            if free := [state for state in sound if not state.pausing or state.url == seat.home] or sound:
                seat.home = choose({state.url: self._loads[state.url] for state in free}, seat.task, seat.home)
                return next(state for state in free if state.url == seat.home)
            if not self._tended or now > deadline:
                raise lost[-1] if lost else Fault(f"No engine has served for {SILENCE_SECONDS} s.")
            self._changed.clear()
            await asyncio.wait([waiting := asyncio.create_task(self._changed.wait())], timeout=1)
            waiting.cancel()


async def describe(engine: EngineClient) -> EngineState:
    info = await engine.info()
    return EngineState(engine.api, engine.url, info.context_length, info.dtype, tells_experts=info.tells_experts)
