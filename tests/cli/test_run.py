"""`longrein run` and `longrein.Episode`."""

import asyncio
import json
import os
import sys

import pytest

import longrein as package
from tests.support.commands import longrein
from tests.support.gateway import gateway_rig, user

AGENT = """import anthropic, json, os, sys
anthropic.Anthropic().messages.create(model="x", max_tokens=9, messages=[{"role": "user", "content": sys.argv[2]}])
print(json.dumps(dict(os.environ)))
open("made", "w")
sys.exit(3)
"""


@pytest.fixture
async def rig(chatml, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with gateway_rig(chatml, tmp_path / "runs/serve") as running:
        yield running


@pytest.mark.parametrize(("flags", "ending"), [([], ("closed", None)), (["--verify", "test -f made"], ("finished", 1))])
async def test_a_command_becomes_one_episode_of_the_gateway_that_serves_here(rig, flags, ending):
    command = ["--", sys.executable, "-c", AGENT, "--task", "$HOME; --help"]
    done = await asyncio.to_thread(longrein, "run", *flags, *command, code=3)
    record = await rig.read({"id": json.loads(done.stdout)["LONGREIN_EPISODE"]})
    assert (record["status"], record["reward"]) == ending and record["id"] in done.stderr
    assert "$HOME; --help" in rig.decode(record["sequences"][0]["token_ids"])


async def test_the_command_does_not_get_the_admin_key(rig, tmp_path_factory):
    env = os.environ | {"LONGREIN_ADMIN_KEY": rig.run.admin_key()}
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    done = await asyncio.to_thread(longrein, "run", "--gateway", f"{rig.url}/v1", "--", "env", env=env, cwd=elsewhere)
    assert "OPENAI_API_KEY=lr-episode-" in done.stdout and rig.run.admin_key() not in done.stdout
    assert "made no model call" in done.stderr
    refused = await asyncio.to_thread(longrein, "run", "--gateway", rig.url, "--", "env", cwd=elsewhere, code=1)
    assert "LONGREIN_ADMIN_KEY" in refused.stderr
    assert "Cannot run absent" in (await asyncio.to_thread(longrein, "run", "--", "absent", code=1)).stderr


async def test_the_context_manager_takes_its_reward_on_leaving_or_later(rig):
    async with package.Episode(task="t") as now:
        _, reply = await rig.chat({"api_key": now.api_key}, [user("Go.")])
        await asyncio.to_thread(now.reward_completion, reply["id"], 0.25)
        now.reward = 1
        now.metrics = {"steps": 2}
    record = await rig.read({"id": now.id})
    assert [record[key] for key in ("task", "reward", "metrics", "turn_rewards")] == ["t", 1, {"steps": 2}, {"0": 0.25}]
    with pytest.raises(KeyError):
        async with package.Episode() as later:
            raise KeyError
    assert (await rig.chat({"api_key": later.api_key}, [user("Go.")]))[0] == 401
    await asyncio.to_thread(later.finish, 0.5)
    assert (await rig.read({"id": later.id}))["reward"] == 0.5
    with pytest.raises(package.LongreinError, match="gruop"):
        await package.Episode(gruop="g").__aenter__()
