import asyncio
import json
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import aiohttp
import pytest

from longrein.runtime.run_folder import RunFolder, RunRecord
from longrein.telemetry.metrics import MetricsFile
from longrein.types.errors import LongreinError
from longrein.viewer.app import view
from tests.support.gateway import assistant, gateway_rig, user
from tests.viewer.scenes import MARKUP, finish, fix_a_bug


@asynccontextmanager
async def viewer(*folders, host="127.0.0.1"):
    ready = asyncio.get_running_loop().create_future()
    serving = asyncio.create_task(view(folders, host, 0, lambda url, _: ready.set_result(url)))
    await asyncio.wait([serving, ready], return_when=asyncio.FIRST_COMPLETED)
    url = urlsplit(ready.result() if ready.done() else serving.result())

    async def get(route, status=200, headers=None, **params):
        async with session.get(route, params=params, headers=headers) as reply:
            assert reply.status == status, await reply.text()
            return await (reply.json() if reply.content_type == "application/json" else reply.text())

    jar = aiohttp.CookieJar(unsafe=True)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{url.port}", cookie_jar=jar) as session:
        get.key = url.query.removeprefix("key=")
        yield get
    serving.cancel()
    await asyncio.wait([serving])


def bare_run(path):
    path.mkdir(parents=True)
    run = RunFolder(path)
    run.write_record(RunRecord(command="sft", model="model", chat_template="", history="sent"))
    return run


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


async def test_an_episode_has_its_messages_branches_and_the_tokens_that_the_gateway_gives(qwen_rig):
    name = await fix_a_bug(qwen_rig)
    sequences = (await qwen_rig.read({"id": name}))["sequences"]
    async with viewer(qwen_rig.run.path) as get:
        episode = await get("/api/episode", run="qwen-run", id=name)
        branches = [await get("/api/tokens", run="qwen-run", id=name, branch=n) for n in range(2)]
    main, title = ([episode["messages"][i] for i in branch["messages"]] for branch in episode["branches"])
    assert [message.get("role", message.get("turn")) for message in main] == [
        None,
        "system",
        "user",
        0,
        "tool",
        1,
        "tool",
        2,
    ]
    assert "look_up" in main[0]["tools"] and MARKUP in main[6]["parts"][0]["text"] and title[-1] == {"turn": 3}
    assert [turn["versions"] for turn in episode["turns"]] == [[0], [0, 1], [1], [1]]
    [fork] = episode["forks"]
    assert fork["turn"] == 3 and "a new conversation" in fork["cause"]
    for tokens, sequence in zip(branches, sequences, strict=True):
        assert tokens["ids"] == sequence["token_ids"] and "".join(tokens["texts"]) == qwen_rig.decode(tokens["ids"])
        shown = {
            reply["start"] + i: (int(not reply["untrained"]), *facts)
            for reply in tokens["replies"]
            for i, facts in enumerate(zip(reply["logprobs"], reply["versions"], strict=True))
        }
        given = zip(sequence["loss_mask"], sequence["logprobs"], sequence["versions"], strict=True)
        assert shown == {at: facts for at, facts in enumerate(given) if facts[2] >= 0}


async def test_a_frozen_policy_is_not_shown_as_trained(rig):
    await rig.chat(episode := await rig.open(), [user("go")])
    rig.run.config.write_text("[policies.policy]\nfrozen = true\n")
    async with viewer(rig.run.path) as get:
        [reply] = (await get("/api/tokens", run="run", id=episode["id"], branch=0))["replies"]
    assert reply["untrained"] == "a frozen policy"


@pytest.mark.slow
async def test_raw_prompts_and_hosted_turns_read_as_conversations(rig, hosted):
    raw = await rig.open()
    side = await rig.open(side_calls=[{"last": "title"}], side_model="openai/policy")
    for prompt in ("one ", "one hello<|im_end|> two "):
        await rig.request("POST", "/v1/completions", {"model": "policy", "prompt": prompt}, raw["api_key"])
    for messages in ([user("title")], [user("title"), assistant("hello"), user("a shorter title")]):
        assert (await rig.chat(side, messages))[0] == 200
    async with viewer(rig.run.path) as get:
        episodes = [await get("/api/episode", run="run", id=opened["id"]) for opened in (raw, side)]
    for episode, texts in zip(episodes, (["one ", 0, " two ", 1], ["title", 0, "a shorter title", 1]), strict=True):
        [branch] = episode["branches"]
        messages = [episode["messages"][i] for i in branch["messages"]]
        assert [entry["turn"] if "turn" in entry else entry["parts"][0]["text"] for entry in messages] == texts


async def test_a_live_run_shows_what_happens_and_a_finished_one_is_left_untouched(qwen3, tmp_path):
    async with gateway_rig(qwen3, tmp_path / "runs/a") as rig, viewer(tmp_path / "runs") as get:
        assert (await get("/api/episodes", run="a"))["episodes"] == []
        await rig.chat(episode := await rig.open(task="t"), [user("go")])
        [row] = (await get("/api/episodes", run="a", sort="turns", version=0))["episodes"]
        assert (row["status"], row["turns"], row["preview"]) == ("open", 1, "hello")
        await finish(rig, episode, fault="The sandbox died.")
        name = await fix_a_bug(rig, reward=0.25)
        bare_run(tmp_path / "runs/b")
        assert [(run["name"], run["live"]) for run in await get("/api/runs")] == [("a", True), ("b", False)]
    rig.run.scratch.mkdir()  # As `kill -9` leaves it.
    before = contents(tmp_path)
    async with viewer(rig.run.path) as get:
        assert [run["live"] for run in await get("/api/runs")] == [False]
        assert (await get("/api/overview", run="a"))["episodes"] == 2
        for search, found in {"SANDBOX died": "fault", "3 passed": 2, "test_empty": "log verifier"}.items():
            assert [row["found_in"] for row in (await get("/api/episodes", run="a", search=search))["episodes"]] == [
                found
            ]
        assert [(row["version"], row["reward"]) for row in await get("/api/task", run="a", task="empty-cart")] == [
            (0, 0.25)
        ]
        assert len((await get("/api/timeline", run="a"))["episodes"]) == 2
        await get("/api/tokens", run="a", id=name, branch=0)
    assert contents(tmp_path) == before


async def test_every_point_of_a_long_series_is_sent_as_it_is(tmp_path):
    run = bare_run(tmp_path / "run")
    lines = [json.dumps({"step": step, "mine": step % 7, "train/loss": float("nan")}) for step in range(1000)]
    run.metrics.write_text("\n".join(lines) + "\n")  # `MetricsFile.append` would wait for the disk 2,000 times.
    async with viewer(run.path) as get:
        series = await get("/api/series", run="run")
    assert series["mine"]["stretches"] == [[[step, step % 7] for step in range(1000)]]
    assert series["train/loss"]["stretches"][0][0] == [0, None]


async def test_bad_input_is_named(tmp_path):
    run = bare_run(tmp_path / "runs/run")
    shutil.copytree(run.path, tmp_path / "other")
    run.metrics.write_text("{oops\n")
    (tmp_path / "empty").mkdir()
    for folder, words in {tmp_path / "nowhere": "There is no folder", tmp_path / "empty": "no run.json"}.items():
        with pytest.raises(LongreinError, match=words):
            await view([folder], "127.0.0.1", 0, print)
    async with viewer(run.path) as get:
        assert "metrics.jsonl" in await get("/api/overview", 500, run="run")
        assert "no run" in await get("/api/overview", 404, run="../../other")
        assert "no episode" in await get("/api/episode", 404, run="run", id="x")
        assert "sort" in await get("/api/episodes", 400, run="run", sort="id; --")
        assert "branch" in await get("/api/tokens", 400, run="run", id="x", branch="first")


async def test_on_loopback_only_local_names_are_answered(tmp_path):
    async with viewer(bare_run(tmp_path / "run").path) as get:
        assert not get.key
        for host, status in {"localhost:9": 200, "[::1]:9": 200, "site.example": 403, "127.0.0.1.example": 403}.items():
            await get("/api/runs", status, {"host": host})


@pytest.mark.parametrize(("host", "given"), [("0.0.0.0", ""), ("127.0.0.1", "my-key")])
async def test_anywhere_else_or_when_one_is_set_a_key_is_needed(tmp_path, monkeypatch, host, given):
    monkeypatch.setenv("LONGREIN_VIEW_KEY", given)
    async with viewer(bare_run(tmp_path / "run").path, host=host) as get:
        assert get.key == given if given else len(get.key) >= 32
        for route in ("/", "/main.js", "/api/runs"):
            await get(route, 401)
            await get(route, 401, key="wrong")
        await get("/api/runs", headers={"authorization": f"Bearer {get.key}"})
        assert "<title>Longrein" in await get("/", key=get.key)
        await get("/api/runs")


def test_it_imports_no_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, longrein.viewer.app; assert 'torch' not in sys.modules"], check=True
    )


async def test_each_source_is_listed_and_a_held_out_series_breaks_where_its_tasks_changed(tmp_path):
    lines = MetricsFile(bare_run(tmp_path / "run").metrics)
    for step, fingerprint in enumerate([7, 7, 8]):
        rewards = dict.fromkeys(["train/reward", "eval/reward", "source/easy/eval/reward"], step / 2)
        lines.append(step, rewards | {"eval/fingerprint": fingerprint})
    async with viewer(tmp_path / "run") as get:
        assert (await get("/api/overview", run="run"))["sources"] == ["easy"]
        stretches = {key: series["stretches"] for key, series in (await get("/api/series", run="run")).items()}
    assert stretches["eval/reward"] == stretches["source/easy/eval/reward"] == [[[0, 0], [1, 0.5]], [[2, 1]]]
    assert stretches["train/reward"] == [[[0, 0], [1, 0.5], [2, 1]]]
