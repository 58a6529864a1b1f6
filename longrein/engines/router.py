"""A gateway's view of the engines. It places each generation, and moves it on if its engine is lost."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
import msgspec
from msgspec.structs import replace

from longrein.engines.apis import CLIENTS
from longrein.engines.clients.base import SILENCE_SECONDS, EngineApi, EngineClient, EngineLost
from longrein.engines.generation import GenerateRequest, Generation, OnTokens
from longrein.engines.routing import choose
from longrein.telemetry.logs import log
from longrein.types.errors import Fault

_MOST_LOSSES = 3
"""How many engines one call may lose. There is a limit because the call may be what kills them."""
_COOLDOWN_SECONDS = 5
"""How long an engine that has failed a call gets no others."""
_RECHECK_SECONDS = 1
"""How often a call that waits for an engine looks whether a cooldown has ended."""


class EngineState(msgspec.Struct, frozen=True, kw_only=True):
    """What a router needs to know of an engine that serves."""

    api: EngineApi
    url: str
    context_length: int
    dtype: str
    version: int | None = None
    """The weight version that it holds, or None if its weights are someone else's to change."""
    adapter: str | None = None
    """The name under which it holds that version, if the version is a LoRA adapter."""
    pausing: bool = False
    """Whether it is about to pause for a weight update, or has."""
    returns_routed_experts: bool = False


@dataclass(kw_only=True)
class SessionAffinity:
    """What the router remembers of one episode, so that its calls find their prefix cached."""

    task: str
    """Episodes of one task are sent to the same engines, since they share a prompt."""
    cache_salt: str = ""
    """Where caches outlive a weight update, an episode shares them only with those that have the same salt."""
    last_engine: str | None = None
    """The URL of the engine that took the episode's last call."""
    version: int = 0
    """The newest weight version that the episode has seen. It is never sent to an engine with an older one."""


class Router:
    """The engines of one policy, behind one `generate`.

    Each gateway has its own router. It chooses an engine for each call, and if that engine is lost it has another go on
    from the tokens so far. When the engines are `supervised`, an `EnginePool` brings lost ones back and calls
    `announce`, so a call can wait for one. Otherwise a call fails once no engine is left.
    """

    def __init__(
        self,
        session: aiohttp.ClientSession,
        key: str,
        states: Sequence[EngineState],
        *,
        supervised: bool = False,
        keeps_kv: bool = False,
    ) -> None:
        self.states = list(states)
        self.context_length = min((state.context_length for state in states), default=0)
        self.keeps_kv = keeps_kv
        self._session = session
        self._key = key
        self._supervised = supervised
        # These three are keyed by an engine's URL.
        self._calls_under_way = Counter[str]()
        self._pauses_announced = Counter[str]()
        self._cooldown_until: dict[str, float] = {}
        self._changed = asyncio.Event()

    @classmethod
    async def attach(cls, session: aiohttp.ClientSession, key: str, **urls: Sequence[str]) -> "Router":
        """Make a router for engines that are running already. Their URLs are listed by API, as in `sglang=[...]`."""
        states = []
        for api, client_class in CLIENTS.items():
            for url in urls.get(api, ()):
                states.append(await describe(client_class(session, url, key)))
        return cls(session, key, states)

    @property
    def returns_routed_experts(self) -> bool:
        """Whether any engine can say which experts it chose."""
        return any(state.returns_routed_experts for state in self.states)

    async def announce(self, states: Sequence[EngineState]) -> None:
        """Replace the list of engines that serve."""
        self.states = list(states)
        self._pauses_announced.update(state.url for state in states if state.pausing)
        self._changed.set()

    async def generate(
        self, request: GenerateRequest, affinity: SessionAffinity, on_tokens: OnTokens = None
    ) -> Generation:
        """Sample one reply, on as many engines as it takes."""
        reply = Generation()
        losses: list[EngineLost] = []

        async def on_part(part: Generation) -> None:
            if on_tokens is not None:
                await on_tokens(reply + part)

        while True:
            state = await self._choose_engine(affinity, losses)
            pauses_before = self._pauses_announced[state.url]
            # Streaming costs CPU, and pays only if someone reads it or another engine could go on from it.
            streams = on_tokens is not None or len(self.states) > 1
            part = Generation()
            try:
                rest = request.continued_after(reply.ids)
                await self._generate_on(state, rest, affinity, on_part if streams else None, into=part)
            except EngineLost as error:
                losses.append(error)
                self._cooldown_until[state.url] = time.monotonic() + _COOLDOWN_SECONDS
                may_have_updated = state.pausing or self._pauses_announced[state.url] > pauses_before
                if not part.versions and state.version is not None and not may_have_updated:
                    part.versions = [state.version] * len(part.ids)  # vLLM gives them only at the end.
                # A penalty or a grammar depends on where the reply began, so such a reply can only start again.
                resumable = not request.sampling.steered and len(part.versions) == len(part.ids)
                already_streamed = on_tokens is not None and bool(part.ids)
                if len(losses) == _MOST_LOSSES or (already_streamed and not resumable):
                    raise
                if not resumable:
                    part = Generation()

            _note_versions(part, state, affinity)
            reply += part
            if reply.finish_reason is None and len(reply.ids) == request.sampling.max_tokens:
                reply.finish_reason = "length"
            if reply.finish_reason is not None:
                return reply
            if reply.ids:
                log.info(f"A reply goes on elsewhere after {len(reply.ids)} tokens, as {state.url} was lost.")

    async def _generate_on(
        self,
        state: EngineState,
        request: GenerateRequest,
        affinity: SessionAffinity,
        on_tokens: OnTokens,
        into: Generation,
    ) -> None:
        request = replace(
            request,
            adapter=state.adapter,
            cache_salt=affinity.cache_salt if self.keeps_kv else None,
            routed_experts_from=request.routed_experts_from if state.returns_routed_experts else None,
        )
        client = CLIENTS[state.api](self._session, state.url, self._key)
        self._calls_under_way[state.url] += 1
        try:
            await client.generate(request, on_tokens, into=into)
        finally:
            self._calls_under_way[state.url] -= 1

    async def _choose_engine(self, affinity: SessionAffinity, losses: list[EngineLost]) -> EngineState:
        """Choose an engine for the episode's call. If there is none and they are supervised, wait for one."""
        deadline = time.monotonic() + SILENCE_SECONDS
        while True:
            candidates = self._candidates(affinity, first_try=not losses)
            if candidates:
                loads = {url: self._calls_under_way[url] for url in candidates}
                affinity.last_engine = choose(loads, affinity.task, affinity.last_engine)
                return candidates[affinity.last_engine]
            if not self._supervised or time.monotonic() > deadline:
                if losses:
                    raise losses[-1]
                raise Fault(f"No engine has served for {SILENCE_SECONDS} s.")
            self._changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_RECHECK_SECONDS):
                    await self._changed.wait()

    def _candidates(self, affinity: SessionAffinity, *, first_try: bool) -> dict[str, EngineState]:
        """Return the engines that may take the episode's call now, by their URLs."""
        now = time.monotonic()
        new_enough = [state for state in self.states if state.version is None or state.version >= affinity.version]
        healthy = [state for state in new_enough if self._cooldown_until.get(state.url, 0) < now]
        if not healthy and first_try and not self._supervised:
            healthy = new_enough  # No one would announce that they are back, so they have to be tried.
        # An engine that is pausing is worth waiting for only if it has the episode's prefix, or there is no other.
        preferred = [state for state in healthy if not state.pausing or state.url == affinity.last_engine]
        return {state.url: state for state in preferred or healthy}


def _note_versions(part: Generation, state: EngineState, affinity: SessionAffinity) -> None:
    """Check the versions of the tokens that one engine gave, and remember the newest for the episode."""
    if state.version is None or not part.ids:
        return
    if state.adapter is not None:  # The engine reports the version of its base weights.
        part.versions = [state.version] * len(part.ids)
    if part.versions[0] < state.version:
        raise Fault(f"The engine at {state.url} has lost version {state.version}. Was it restarted?")
    affinity.version = max(affinity.version, part.versions[-1])


async def describe(engine: EngineClient) -> EngineState:
    """Ask a running engine for what a router needs to know of it."""
    info = await engine.info()
    return EngineState(
        api=engine.api,
        url=engine.url,
        context_length=info.context_length,
        dtype=info.dtype,
        returns_routed_experts=info.returns_routed_experts,
    )
