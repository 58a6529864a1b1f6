"""An evaluation's own sampling and limits, from its config to the engine."""

import pytest

from longrein.config.loading import load_config
from longrein.orchestrator.config import RunConfig
from longrein.orchestrator.evaluator import Evaluator
from longrein.orchestrator.state import RunState
from longrein.orchestrator.task_sets import held_out_sets
from longrein.types.errors import LongreinError
from tests.support.scripted_run import runner_on

AGENT = """
import asyncio

import aiohttp


async def agent(task, base_url):
    body = {"model": "policy", "messages": [{"role": "user", "content": task.id}], "top_p": 0.1, "top_k": 3}
    async with aiohttp.ClientSession() as session:
        while (await session.post(f"{base_url}/chat/completions", json=body)).ok:
            pass
    if task.id.startswith("own"):
        await asyncio.Future()
    return 1
"""


def config_in(folder, **evaluation):
    (folder / "tasks.jsonl").write_text('{"id": "t", "prompt": "Go."}')
    tasks = {"tasks": {"source": str(folder / "tasks.jsonl")}}
    sets = {"own": tasks | evaluation, "plain": tasks}
    table = {"run_dir": str(folder), "model": "model", "eval": {"max_tokens": 7, "sets": sets}}
    return load_config(table, [], RunConfig)


async def test_each_set_has_its_own_sampling_and_limits_and_takes_the_rest_from_above(rig, tmp_path):
    settings = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "presence_penalty": 1.5, "max_tokens": 90}
    sets = held_out_sets(config_in(tmp_path, **settings, max_turns=3, timeout=1))
    (tmp_path / "agent.py").write_text(AGENT)
    harness = {"kind": f"{tmp_path}/agent.py:agent"}
    async with runner_on(rig, sets[0].tasks, harness, max_tokens=50, max_turns=1) as runner:
        metrics = await Evaluator(runner, sets, RunState(), fingerprint=0).evaluate()
    keys = ("temperature", "top_p", "top_k", "presence_penalty", "max_new_tokens")
    asked = [tuple(map(exchange.params.get, keys)) for exchange in rig.engine.log]
    assert asked == [(0.6, 0.95, 20, 1.5, 90)] * 3 + [(0, 1, -1, None, 7)]
    assert (metrics["source/own/eval/reward"], metrics["source/plain/eval/reward"]) == (0, 1)


async def test_truncated_sampling_is_refused_where_it_would_be_trained_or_have_no_effect(rig, tmp_path):
    with pytest.raises(LongreinError, match="top_p and top_k need a temperature"):
        config_in(tmp_path, top_p=0.9)
    status, problem = await rig.request("POST", "/episodes", {"temperature": 1, "top_p": 0.9})
    assert status == 400 and "evaluation" in problem["error"]["message"]
