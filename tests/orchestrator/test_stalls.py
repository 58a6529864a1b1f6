import asyncio
import time

import pytest

from longrein.config.loading import load_config
from longrein.orchestrator.config import RunConfig
from longrein.orchestrator.control import RunControl
from longrein.orchestrator.monitoring.watchdog import watch_for_stalls
from longrein.orchestrator.state import Phase, RunState
from longrein.runtime.clock import done_within
from longrein.types.errors import LongreinError


async def test_a_run_that_stands_still_stops_and_one_that_moves_or_is_paused_does_not():
    state = RunState()
    state.phase = Phase.WAITING_FOR_EPISODES
    watching = asyncio.create_task(watch_for_stalls(state, RunControl(), 0.2))
    for _ in range(30):
        state.episodes_ended += 1
        await asyncio.sleep(0.02)
    state.pause()
    await asyncio.sleep(0.5)
    assert not watching.done()
    state.phase = Phase.TRAINING
    while not watching.done():  # Episodes that end say nothing of a trainer that has frozen.
        state.episodes_ended += 1
        await asyncio.sleep(0.02)
    with pytest.raises(LongreinError, match="still training"):
        await watching


async def test_an_agents_clock_stops_while_this_process_stands_still(monkeypatch):
    monkeypatch.setattr("longrein.runtime.clock._TICK_SECONDS", 0.1)
    loop = asyncio.get_running_loop()
    work = asyncio.Future()
    loop.call_later(0.05, lambda: (time.sleep(2.1), loop.call_later(0.2, work.set_result, None)))
    assert await done_within(work, 2, None)


def test_a_long_time_out_of_the_users_is_not_cut_short():
    def seconds(*overrides):
        return load_config({"run_dir": "run", "model": "model"}, overrides, RunConfig).stall_seconds

    assert [seconds(), seconds("rollout.timeout=36000"), seconds("stall_timeout=60")] == [14400, 72000, 60]
