"""Where generations go, and what becomes of them when an engine is lost."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from fastapi import FastAPI
from msgspec.structs import replace

from longrein.engines.clients.base import engine_session
from longrein.engines.generation import GenerateRequest
from longrein.engines.router import Router, SessionAffinity
from longrein.engines.routing import choose
from longrein.runtime.http import listen, serving, url_of
from longrein.types.errors import Fault
from longrein.types.inputs import ModelInput
from longrein.types.turns import Sampling, as_ids
from tests.support.gateway import until
from tests.support.hooked_engine import HookedEngine

PROMPT = as_ids([1, 2, 3])


def request_for(max_tokens, **sampling):
    return GenerateRequest(prompt=ModelInput(PROMPT), sampling=Sampling(max_tokens=max_tokens, **sampling))


def affinity_to(url=None, version=0, task="task"):
    return SessionAffinity(task=task, last_engine=url, version=version)


def count_on(exchange):
    return list(range(exchange.prompt[-1] + 1, 21))


@asynccontextmanager
async def two_engines(**settings):
    """The router, and the engines by their URLs. Both count on from the prompt's last token."""
    async with AsyncExitStack() as stack:
        engines = {}
        for _ in range(2):
            listener = stack.enter_context(listen("127.0.0.1", 0))
            engines[url_of(listener)] = engine = HookedEngine(count_on, str)
            await stack.enter_async_context(serving(engine.create_app(), listener))
        session = await stack.enter_async_context(engine_session())
        states = (await Router.attach(session, "", sglang=list(engines))).states
        yield Router(session, "", states, **settings), engines


def dies_after(count):
    async def before_token(exchange):
        await asyncio.sleep(0.03)
        if len(exchange.output) == count:
            await asyncio.sleep(0.3)
            raise ConnectionAbortedError

    return before_token


def test_a_tasks_rollouts_meet_on_one_engine_unless_it_is_overloaded():
    idle = dict.fromkeys("abcd", 10)
    chosen = {task: choose(idle, task, None) for task in map(str, range(200))}
    assert all(30 < list(chosen.values()).count(engine) < 70 for engine in idle)
    without_d = dict.fromkeys("abc", 10)
    assert all(choose(without_d, task, None) == usual for task, usual in chosen.items() if usual != "d")
    busy = idle | {chosen["0"]: 16}
    swamped = idle | {chosen["0"]: 40}
    assert choose(busy, "0", chosen["0"]) == chosen["0"] != choose(busy, "0", None)
    assert choose(swamped, "0", chosen["0"]) != chosen["0"]


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_lost_engines_reply_goes_on_elsewhere_from_its_tokens_so_far(streamed):
    async with two_engines() as (router, engines):
        (usual, first), (_, second) = engines.items()
        first.before_token = dies_after(5)
        second.version = 1
        seen = []

        async def on_tokens(so_far):
            seen.append(list(so_far.ids))

        affinity = affinity_to(usual)
        reply = await router.generate(request_for(12), affinity, on_tokens if streamed else None)
    assert (reply.ids, reply.versions, reply.finish_reason) == (list(range(4, 16)), [0] * 5 + [1] * 7, "length")
    assert second.log[0].prompt == list(range(1, 9)) and affinity.last_engine != usual
    assert reply.logprobs == [token.logprob for token in first.log[0].output + second.log[0].output]
    assert bool(seen) == streamed and all(ids == reply.ids[: len(ids)] for ids in seen)


def stalls_after(count, until_set):
    async def before_token(exchange):
        await asyncio.sleep(0.03)
        if len(exchange.output) == count:
            await until_set.wait()

    return before_token


@pytest.mark.parametrize("reader_is_busy", [False, True])
async def test_a_reply_moves_off_an_engine_that_falls_asleep_and_its_reader_misses_nothing(reader_is_busy):
    async with two_engines(supervised=True) as (router, engines):
        (usual, first), (_, second) = engines.items()
        first.before_token = stalls_after(5, asyncio.Event())
        begun, read = [], []

        async def on_tokens(so_far):
            begun.append(len(so_far.ids))
            await asyncio.sleep(0.3 if reader_is_busy and len(so_far.ids) == 5 else 0)
            read.append(len(so_far.ids))

        call = asyncio.create_task(router.generate(request_for(12), affinity_to(usual), on_tokens))
        await until(lambda: 5 in begun)
        await router.announce(router.states[1:])
        reply = await call
    assert reply.ids == list(range(4, 16)) and second.log[0].prompt == list(range(1, 9))
    assert read == begun


async def test_a_streamed_reply_with_a_penalty_waits_for_its_engine_to_wake():
    async with two_engines(supervised=True) as (router, engines):
        (usual, first), (_, second) = engines.items()
        awake = asyncio.Event()
        first.before_token = stalls_after(5, awake)
        read = []

        async def on_tokens(so_far):
            read.append(len(so_far.ids))

        call = asyncio.create_task(router.generate(request_for(12, presence_penalty=1), affinity_to(usual), on_tokens))
        await until(lambda: 5 in read)
        await router.announce(router.states[1:])
        assert not (await asyncio.wait([call], timeout=0.2))[0]
        awake.set()
        assert (await call).ids == list(range(4, 16)) and not second.log


async def test_a_server_whose_workers_have_died_is_passed_over():
    dying = FastAPI()
    dying.post("/generate", status_code=500)(lambda: {"error": "EngineCore encountered an issue."})
    async with two_engines() as (router, _):
        with listen("127.0.0.1", 0) as listener:
            async with serving(dying, listener):
                await router.announce([replace(router.states[0], url=url_of(listener)), router.states[1]])
                reply = await router.generate(request_for(3), affinity_to(url_of(listener)))
    assert reply.ids == [4, 5, 6]


async def test_a_reply_with_a_penalty_starts_again_as_it_cannot_go_on():
    async with two_engines() as (router, engines):
        (usual, first), (_, second) = engines.items()
        first.before_token = dies_after(5)
        reply = await router.generate(request_for(12, presence_penalty=1), affinity_to(usual))
    assert second.log[0].prompt == [1, 2, 3] and reply.ids == list(range(4, 16))


async def test_with_every_engine_lost_and_no_one_to_restart_them_the_call_is_a_fault():
    async with two_engines() as (router, engines):
        for engine in engines.values():
            engine.before_token = dies_after(1)
        with pytest.raises(Fault, match="The engine at"):
            await router.generate(request_for(12), affinity_to())


async def test_an_episode_waits_for_an_engine_as_new_as_what_it_has_seen():
    async with two_engines(supervised=True) as (router, engines):
        behind, ahead = (replace(state, version=number) for number, state in enumerate(router.states))
        engines[ahead.url].version = 1
        await router.announce([behind])
        call = asyncio.create_task(router.generate(request_for(2), affinity_to(behind.url, 1)))
        assert not (await asyncio.wait([call], timeout=0.2))[0]
        await router.announce([behind, ahead])
        assert (await call).versions == [1, 1] and not engines[behind.url].log


async def test_new_episodes_avoid_an_engine_that_is_pausing():
    async with two_engines(supervised=True) as (router, engines):
        pausing, free = router.states
        await router.announce([replace(pausing, pausing=True), free])
        for task in range(10):
            await router.generate(request_for(1), affinity_to(task=str(task)))
        await until(lambda: len(engines[free.url].log) == 10)
        assert not engines[pausing.url].log


async def test_an_engine_that_has_gone_back_to_older_weights_is_a_fault():
    async with two_engines(supervised=True) as (router, _):
        await router.announce([replace(router.states[0], version=3)])
        with pytest.raises(Fault, match="has lost version 3"):
            await router.generate(request_for(1), affinity_to())
