import asyncio
import gc

import pytest

from longrein.orchestrator.launchers.ray.attempts import Tries
from longrein.types.episodes import Outcome
from longrein.types.errors import Fault


async def test_a_try_runs_its_agent_only_once_it_is_admitted():
    tries, ran = Tries(), []

    async def play(slot):
        async with slot:
            ran.append("agent")
        return "episode", Outcome(1.0)

    assert await tries.prepare(0, play) and not ran
    await tries.run_agent(0)
    assert ran and await tries.outcome(0) == ("episode", Outcome(1.0))


async def test_closing_waits_for_a_try_that_was_cancelled_earlier():
    tries, may_end = Tries(), asyncio.Event()

    async def play(slot):
        try:
            async with slot:
                pass
        finally:
            await may_end.wait()

    await tries.prepare(0, play)
    tries.cancel(0)
    closing = asyncio.create_task(tries.close())
    assert not (await asyncio.wait([closing], timeout=0.05))[0]
    may_end.set()
    await closing
    with pytest.raises(Fault, match="stopped"):
        await tries.outcome(0)


async def test_the_failure_of_a_try_that_no_one_asks_for_is_not_logged(caplog):
    async def play(slot):
        raise Fault("The gateway does not answer.")

    tries = Tries()
    assert not await tries.prepare(0, play)
    await tries.close()
    gc.collect()
    assert not caplog.records
