"""Promise 4 on a gateway process under load, and what bounds its disk."""

import asyncio
import itertools
import random
from contextlib import AsyncExitStack, suppress

import aiohttp
import pytest
from tokenizers import Tokenizer

from longrein.orchestrator import retention
from longrein.runtime.http import listen, serving, url_of
from longrein.testing.scripted_engine import ScriptedEngine
from longrein.trajectories.reader import Trajectories
from tests.support.commands import in_background
from tests.support.gateway import assert_trained_is_sampled, assistant, until, user

ADMIN = {"authorization": "Bearer admin"}


class Harness:
    """Sends the same request again after a failure, as real ones do."""

    def __init__(self, session, episode, stream):
        self.session = session
        self.episode = episode
        self.stream = stream
        self.messages = [user(episode["id"])]
        self.received = []

    async def call(self, url):
        headers = {"authorization": f"Bearer {self.episode['api_key']}"}
        body = {"messages": self.messages, "stream": self.stream}
        async with self.session.post(f"{url}/v1/chat/completions", json=body, headers=headers) as reply:
            data = await reply.text()
        assert reply.status == 200 and (not self.stream or data.endswith("[DONE]\n\n"))
        text = "".join(piece.partition('"')[0] for piece in data.split('"content":"')[1:])
        self.received.append(text)
        self.messages += [assistant(text), user("more")]

    async def until_cut_off(self, url):
        with suppress(aiohttp.ClientError):
            while True:
                await self.call(url)


@pytest.mark.parametrize("kills", [1, pytest.param(3, marks=pytest.mark.slow)])
async def test_after_kill_9_under_load_every_received_reply_is_stored_and_its_episode_goes_on(chatml, tmp_path, kills):
    tokenizer = Tokenizer.from_file(str(chatml / "tokenizer.json"))
    numbers = itertools.count()
    rng = random.Random(0)

    def script(_):
        return [i for piece in [*f"hello{next(numbers)}", "<|im_end|>"] for i in tokenizer.encode(piece).ids]

    engine = ScriptedEngine(script, tokenizer.decode)
    harnesses = []
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listen("127.0.0.1", 0))
        await stack.enter_async_context(serving(engine.create_app(), listener))
        session = await stack.enter_async_context(aiohttp.ClientSession())
        serve = ["serve", "--model", chatml, "--sglang", url_of(listener), "--port", 0, "--run-dir", tmp_path / "run"]
        for start in range(kills + 1):
            gateway = stack.enter_context(
                in_background(*serve, log=tmp_path / "log", env={"LONGREIN_ADMIN_KEY": "admin"})
            )
            url = (await asyncio.to_thread(gateway.wait_for, r"(http://\S+)/v1"))[1]
            while len(harnesses) < 40:
                async with session.post(f"{url}/episodes", headers=ADMIN) as reply:
                    harnesses.append(Harness(session, await reply.json(), stream=len(harnesses) % 2 == 0))
            await asyncio.gather(*(harness.call(url) for harness in harnesses))
            if start == kills:
                break
            load = asyncio.gather(*(harness.until_cut_off(url) for harness in harnesses))
            enough = len(engine.log) + rng.randint(100, 200)
            await until(lambda: len(engine.log) >= enough)  # noqa: B023
            gateway.process.kill()
            await load
        with Trajectories.in_folder(tmp_path / "run/trajectories") as stored:
            for harness in harnesses:
                tree = stored.tree(harness.episode["id"])
                assert set(harness.received) <= {turn.reply.text for turn in tree.turns}
                # Across the restarts, all that the harness received is one sequence, with the ids that were sampled.
                exchanges = [
                    e
                    for e in engine.log
                    if tokenizer.decode([s.token for s in e.output]) in harness.received and e.finished
                ]
                assert_trained_is_sampled([vars(tree.sequences()[-1])], exchanges)


@pytest.mark.parametrize("needed_since", [float("inf"), 0])
async def test_retention_drops_the_oldest_ended_episodes_and_log_lines(rig, monkeypatch, needed_since):
    monkeypatch.setattr(retention, "CHECK_SECONDS", 0.01)
    rng = random.Random(0)
    episodes = [await rig.open() for _ in range(60)]
    for episode in episodes:
        await rig.chat(episode, [user(rng.randbytes(5000).hex())])
    for episode in episodes[1:]:
        await rig.request("POST", f"/episodes/{episode['id']}/finish", {"reward": 1})
    rig.run.logs.mkdir()
    (log := rig.run.logs / "engine.log").write_text("".join(f"line {i}\n" for i in range(50_000)))
    keeping = asyncio.create_task(retention.retain(rig.gateway.episodes, rig.run.logs, 0.0005, lambda: needed_since))
    await until(lambda: log.stat().st_size <= 25_000)
    if needed_since:
        await until(lambda: rig.gateway.episodes.writer.path.stat().st_size <= 475_000)
    keeping.cancel()
    kept = [(await rig.request("GET", f"/episodes/{episode['id']}/status"))[0] == 200 for episode in episodes]
    assert kept[0] and kept[1:] == sorted(kept[1:]) and kept[-1] and all(kept) == (needed_since == 0)
    assert log.read_text().endswith("line 49999\n")
