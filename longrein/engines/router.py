"""A gateway's view of the engines. It places each generation, and moves it on if its engine stops serving."""

import asyncio
import time
from collections import defaultdict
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


class _EngineCall:
    """One engine's part of a reply. It is broken off if that engine stops serving and another could take over."""

    def __init__(self, state: EngineState, request: GenerateRequest, on_tokens: OnTokens) -> None:
        self.state = state
        self.part = Generation()
        self.may_have_updated = state.pausing
        self._request = request
        self._on_tokens = on_tokens
        self._is_withdrawn = False
        self._is_delivering = False
        self._break_off = asyncio.timeout(None)

    async def run(self, client: EngineClient, *, streams: bool) -> None:
        """Collect the engine's tokens in `part`, until the reply ends or the call is broken off."""
        with suppress(TimeoutError):  # The client turns its own time-outs into `EngineLost`.
            async with self._break_off:
                await client.generate(self._request, self._deliver if streams else None, into=self.part)

    def withdraw(self) -> None:
        """Note that the engine has stopped serving. A reply that cannot move waits for it to wake."""
        self._is_withdrawn = True
        if self.can_move and not self._is_delivering and not self._break_off.expired():
            self._break_off.reschedule(0)

    @property
    def can_move(self) -> bool:
        """Whether another engine can go on from the tokens so far, or else start again before anyone has seen them."""
        return self._can_go_on or self._on_tokens is None or not self.part.ids

    def tokens_to_keep(self) -> Generation:
        """Return what counts towards the reply, of a call that has ended in any way."""
        if self.part.finish_reason is not None:
            return self.part
        if not self._can_go_on:
            return Generation()
        if len(self.part.versions) < len(self.part.ids):
            assert self.state.version is not None
            self.part.versions = [self.state.version] * len(self.part.ids)
        return self.part

    @property
    def _can_go_on(self) -> bool:
        if self._request.sampling.steered:  # A penalty or a grammar depends on where the reply began.
            return False
        if len(self.part.versions) == len(self.part.ids):
            return True
        # vLLM gives the versions only at the end.
        return not self.part.versions and self.state.version is not None and not self.may_have_updated

    async def _deliver(self, part: Generation) -> None:
        """Pass the tokens on. The call is never broken off meanwhile, since the reader could lose some of them."""
        if self._on_tokens is None:
            return
        self._break_off.reschedule(None)
        self._is_delivering = True
        await self._on_tokens(part)
        self._is_delivering = False
        if self._is_withdrawn:
            self.withdraw()


class Router:
    """The engines of one policy, behind one `generate`.

    Each gateway has its own router. It chooses an engine for each call, and if that engine is lost or falls asleep it
    has another go on from the tokens so far. When the engines are `supervised`, an `EnginePool` brings lost ones back
    and calls `announce`, so a call can wait for one. Otherwise a call fails once no engine is left.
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
        self.context_length = 0
        self.returns_routed_experts = False
        """Whether any engine can say which experts it chose."""
        self._set_states(states)
        self.keeps_kv = keeps_kv
        self._session = session
        self._key = key
        self._supervised = supervised
        # These two are keyed by an engine's URL.
        self._calls_under_way = defaultdict[str, set[_EngineCall]](set)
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

    async def announce(self, states: Sequence[EngineState]) -> None:
        """Replace the list of engines that serve. Replies on any other engine move to these, if they can."""
        self._set_states(states)
        by_url = {state.url: state for state in states}
        for url, calls in self._calls_under_way.items():
            for call in calls:
                if url not in by_url:
                    call.withdraw()
                elif by_url[url].pausing or by_url[url].version != call.state.version:
                    call.may_have_updated = True
        self._changed.set()

    async def generate(
        self, request: GenerateRequest, affinity: SessionAffinity, on_tokens: OnTokens = None
    ) -> Generation:
        """Sample one reply, on as many engines as it takes."""
        reply = Generation()
        losses: list[EngineLost] = []

        async def on_part(part: Generation) -> None:
            assert on_tokens is not None
            await on_tokens(reply + part)

        while True:
            state = await self._choose_engine(affinity, losses)
            rest = self._request_for(state, request.continued_after(reply.ids), affinity)
            call = _EngineCall(state, rest, on_part if on_tokens else None)
            # Streaming costs CPU, and pays only if someone reads it or another engine could go on from it.
            streams = on_tokens is not None or len(self.states) > 1
            self._calls_under_way[state.url].add(call)
            try:
                await call.run(CLIENTS[state.api](self._session, state.url, self._key), streams=streams)
            except EngineLost as error:
                losses.append(error)
                self._cooldown_until[state.url] = time.monotonic() + _COOLDOWN_SECONDS
                if len(losses) == _MOST_LOSSES or not call.can_move:
                    raise
            finally:
                self._calls_under_way[state.url].remove(call)

            part = call.tokens_to_keep()
            _note_versions(part, state, affinity)
            reply += part
            if reply.finish_reason is None and len(reply.ids) == request.sampling.max_tokens:
                reply.finish_reason = "length"
            if reply.finish_reason is not None:
                return reply
            if reply.ids and losses:
                log.info(f"A reply goes on elsewhere after {len(reply.ids)} tokens, as {state.url} was lost.")

    def _set_states(self, states: Sequence[EngineState]) -> None:
        self.states = list(states)
        if states:  # Otherwise calls wait for the same engines to come back.
            self.context_length = min(state.context_length for state in states)
            self.returns_routed_experts = any(state.returns_routed_experts for state in states)

    def _request_for(self, state: EngineState, request: GenerateRequest, affinity: SessionAffinity) -> GenerateRequest:
        return replace(
            request,
            adapter=state.adapter,
            cache_salt=affinity.cache_salt if self.keeps_kv else None,
            routed_experts_from=request.routed_experts_from if state.returns_routed_experts else None,
        )

    async def _choose_engine(self, affinity: SessionAffinity, losses: list[EngineLost]) -> EngineState:
        """Choose an engine for the episode's call. If there is none and they are supervised, wait for one."""
        deadline = time.monotonic() + SILENCE_SECONDS
        while True:
            candidates = self._candidates(affinity, first_try=not losses)
            if candidates:
                loads = {url: len(self._calls_under_way[url]) for url in candidates}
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
