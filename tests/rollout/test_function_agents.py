import asyncio
import threading

import openai

from longrein.harnesses.base import FunctionHarness
from longrein.rollout.agents import FunctionAgent
from longrein.rollout.config import RolloutConfig
from longrein.rollout.runner import EpisodeRunner
from longrein.rollout.worker import LocalEpisodeWorker
from longrein.tasks.task import Task
from longrein.tasks.verifiers import FunctionVerifier
from longrein.trajectories.reader import Trajectories
from longrein.types.errors import Fault
from tests.support.gateway import user


def run_episode(rig, then, verifier=None, **settings):
    async def agent(task, base_url):
        # A blocking call, as libraries without async make it.
        openai.OpenAI(base_url=base_url, api_key="any").chat.completions.create(model="x", messages=[user(task.prompt)])
        return await then()

    client = rig.admin
    config = RolloutConfig(retries=0, **settings)
    runner = EpisodeRunner(config, FunctionHarness(), LocalEpisodeWorker(config, FunctionAgent(agent), client))
    return runner.run(Task("t", "Go.", verifier), temperature=1.0, group="g")


async def raising(error):
    raise error


async def test_what_it_returns_is_the_reward_or_else_goes_to_the_verifier(rig):
    assert (await run_episode(rig, lambda: asyncio.sleep(0, 0.25))).reward == 0.25
    judge = FunctionVerifier("judge", lambda attempt: attempt.harness.stdout == "42", 30)
    assert (await run_episode(rig, lambda: asyncio.sleep(0, 42), judge)).reward == 1
    assert await run_episode(rig, lambda: asyncio.sleep(0, "no number")) is None


async def test_a_crash_or_a_time_out_is_scored_and_a_fault_is_not(rig):
    crashed = await run_episode(rig, lambda: raising(KeyError("tool")))
    assert crashed.reward == 0 and "KeyError" in (await rig.read({"id": crashed.ref.episode}))["logs"]["stderr"]
    assert (await run_episode(rig, asyncio.Future, timeout=2)).metrics["hit_limit"] == 1
    assert await run_episode(rig, lambda: raising(Fault("The judge is down."))) is None
    assert (await run_episode(rig, lambda: raising(asyncio.CancelledError()))).reward == 0


async def test_its_clock_stops_while_it_waits_for_the_model(rig):
    rig.engine.before_token = lambda exchange: asyncio.sleep(0 if exchange.output else 1.5)
    scored = await run_episode(rig, lambda: asyncio.sleep(0, 1.0), timeout=1)
    assert (scored.reward, scored.metrics["hit_limit"]) == (1, 0)


async def test_a_fault_is_stored_with_the_stage_that_it_names_or_else_the_one_that_was_running(rig):
    def away(attempt):
        raise Fault("The judge is down.")

    await run_episode(rig, lambda: raising(Fault("The tool is down.")))
    await run_episode(rig, lambda: raising(Fault("The side model is down.", stage="model")))
    await run_episode(rig, lambda: asyncio.sleep(0), FunctionVerifier("judge", away, 30))
    with Trajectories.in_folder(rig.run.trajectories) as stored:
        assert [episode.outcome.fault_stage for episode in stored.episodes()] == ["harness", "model", "verifier"]


async def test_one_that_blocks_holds_up_no_other(rig):
    together = threading.Barrier(3)

    async def meet():
        return together.wait(30) >= 0

    assert [scored.reward for scored in await asyncio.gather(*(run_episode(rig, meet) for _ in range(3)))] == [1] * 3
