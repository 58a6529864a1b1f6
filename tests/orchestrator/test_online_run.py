import asyncio
import json
import os
import sys
from statistics import fmean

import openai
import pytest

import longrein as package
from tests.support.commands import REPOSITORY, in_background, longrein, read_lines
from tests.support.gateway import until, user

EXAMPLE = REPOSITORY / "examples/online"


@pytest.mark.slow
async def test_a_run_with_no_tasks_trains_on_the_rewards_that_arrive(tiny_model, tmp_path):
    overrides = [f"run_dir={tmp_path}/run", f"model={tiny_model}", "steps=2", "rollout.groups_per_step=1"]
    env = {"LONGREIN_ADMIN_KEY": "admin", "CUDA_VISIBLE_DEVICES": ""}
    with in_background("train", EXAMPLE / "online.toml", *overrides, log=tmp_path / "log", env=env) as training:
        url = training.wait_for(r"open at (\S+)")[1]
        with pytest.raises(openai.AuthenticationError):
            await openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="any").models.list()
        for reward in range(16):
            with package.Episode(url, admin_key="admin") as episode:
                client = openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key)
                await client.chat.completions.create(model="policy", messages=[user("Go.")])
                episode.finish(reward, metrics={"loss": 77, "updates": 0})
        assert await asyncio.to_thread(training.process.wait) == 0, training.log.read_text()
    lines = read_lines(tmp_path / "run/metrics.jsonl")
    assert [(line["train/reward"], line["train/grad_norm"] > 0) for line in lines] == [(3.5, True), (11.5, True)]
    assert [(line["train/verifier/loss"], line["train/updates"]) for line in lines] == [(77, 1), (77, 1)]
    assert all(abs(line["train/loss"]) < 10 for line in lines)
    longrein("audit", tmp_path / "run")


@pytest.mark.slow
def test_rewards_that_wait_for_a_step_outlive_a_stop_and_a_kill(tiny_model, tmp_path):
    run = tmp_path / "run"
    env = {"LONGREIN_ADMIN_KEY": "admin", "CUDA_VISIBLE_DEVICES": ""}
    command = ["train", EXAMPLE / "online.toml", f"run_dir={run}", f"model={tiny_model}", "steps=2"]

    def give(training, rewards):
        url = training.wait_for(r"open at (\S+)")[1]
        for reward in rewards:
            with package.Episode(url, admin_key="admin") as episode:
                client = openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key)
                client.chat.completions.create(model="policy", messages=[user("Go.")])
                episode.finish(reward)

    def start():
        return in_background(*command, "rollout.groups_per_step=1", log=tmp_path / "log", env=env)

    with start() as training:
        give(training, range(7))
        longrein("stop", run, env=os.environ | env)
        assert training.process.wait(120) == 0
    with start() as training:
        give(training, [7])
        asyncio.run(until((run / "checkpoints/000001").exists, 120))
        give(training, range(8, 15))
        training.process.kill()
    with start() as training:
        give(training, [15])
        assert training.process.wait(120) == 0, training.log.read_text()
    assert [line["train/reward"] for line in read_lines(run / "metrics.jsonl")] == [3.5, 11.5]


@pytest.mark.real(area="harnesses")
def test_the_online_examples_reward_rises(smol, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with in_background("train", EXAMPLE / "online.toml", log=tmp_path / "train.log") as training:
        training.wait_for("open at")
        with in_background(EXAMPLE / "users.py", program=sys.executable, log=tmp_path / "users.log") as users:
            assert users.process.wait() == 0, users.log.read_text()
        assert training.process.wait(120) == 0
    print(training.log.read_text())
    lines = read_lines(tmp_path / "runs/online/metrics.jsonl")
    rewards = [line["train/reward"] for line in lines]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.2 and max(line["train/staleness_max"] for line in lines) <= 2
    print(json.loads(longrein("audit", "runs/online", "--json").stdout))
