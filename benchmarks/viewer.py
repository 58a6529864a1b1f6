"""How the viewer's pages open among 100,000 episodes and among 1,000, and how it takes an episode of 100,000 tokens."""

import asyncio
import json
import random
import shutil
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path
from urllib.parse import urlencode

import aiohttp
from zstandard import compress

from benchmarks.support.report import Report
from longrein.trajectories import schema
from longrein.trajectories.rows import checksum_of
from tests.support.browser import chromium, page_in, viewer_of
from tests.support.gateway import assistant, gateway_rig, user
from tests.support.models import byte_tokenizer, write_tokenizer

SIZES = {"small": 1000, "large": 100_000}
TURNS = {"short": 2, "long": 200}
LISTS = {
    "the newest": {},
    "by reward": {"sort": "reward"},
    "by tokens, rewards of 0.5 or more": {"sort": "tokens", "min_reward": 0.5},
    "of one task": {"task": "task-3"},
    "of one version": {"version": 5},
    "that failed": {"status": "failed"},
    "a page from the middle": {"after": json.dumps([0.5, 0, ""]), "sort": "reward"},
    "a search for a common word": {"search": "passed"},
}
SHOWN = """async (action) => {
    const started = performance.now(), main = document.querySelector("main");
    if (action.hash) {
        location.hash = action.hash;
        await new Promise((done) => new MutationObserver(done).observe(main, { childList: true }));
    } else {
        const menu = document.getElementsByName(action.menu)[0];
        menu.selectedIndex = action.index;
        menu.dispatchEvent(new Event("change"));
    }
    for (const _ of [1, 2, 3]) await new Promise(requestAnimationFrame);
    if (main.querySelector(".empty")) throw new Error(main.textContent);
    return (performance.now() - started) / 1000;
}"""
"""Seconds until three frames after the change: tokens that come into sight in the first are coloured in the second."""


async def record_episode(model, folder, turns):
    """One episode through a real gateway, with about 500 tokens a turn."""
    draw = random.Random(0)

    def lines(count):
        return "\n".join(f"test_{draw.getrandbits(64):x} passed" for _ in range(count))

    async with gateway_rig(model, folder) as rig:
        episode = await rig.open()
        messages = []
        for _ in range(turns):
            rig.replies.append(reply := lines(4))
            messages.append(user(lines(15)))
            await rig.chat(episode, messages)
            messages.append(assistant(reply))
        await rig.request("POST", f"/episodes/{episode['id']}/finish", {"reward": 1})
        [sequence] = (await rig.read(episode))["sequences"]
    return episode["id"], len(sequence["token_ids"])


def multiply(source, folder, count):
    """Copies of the source's one episode, with their own ids, times, tasks, rewards and versions."""
    shutil.copytree(source, folder)
    draw = random.Random(0)
    ids = []
    with closing(schema.connect(folder / "trajectories/gateway-0.sqlite")) as db, db:
        [episode], turns = (list(map(dict, db.execute(f"SELECT * FROM {name}"))) for name in ("episodes", "turns"))
        db.execute("BEGIN")

        def insert(table, row):
            row["checksum"] = checksum_of(row)
            db.execute(f"INSERT INTO {table} VALUES (:{', :'.join(row)})", row)

        for number in range(count - 1):
            ids.append(name := draw.randbytes(8).hex())
            failed = draw.random() < 0.06
            opened = episode["opened"] + number
            outcome = {"fault": "The sandbox died."} if failed else {"reward": draw.random()}
            own = {"id": name, "opened": opened, "ended": opened + 60 * draw.random()}
            own["status"], own["outcome"] = "failed" if failed else "finished", json.dumps(outcome)
            own["settings"] = json.dumps({"task": f"task-{number // 8 % 10}", "group": f"group-{number // 8}"})
            insert("episodes", episode | own)
            for turn in turns:
                versions = compress((number // 100).to_bytes(4, "little") * (len(turn["logprobs"]) // 8))
                insert("turns", turn | {"episode": name, "versions": versions})
        db.execute(schema.RELIST)
    return ids


async def medians(measure, names, rounds):
    """The names take turns, after a round that is not counted."""
    times = [[await measure(name) for name in names] for _ in range(rounds + 1)][1:]
    return [statistics.median(column) for column in zip(*times, strict=True)]


async def among_many(report, session, page, ids):
    draw = random.Random(1)

    async def compare(name, measure, rounds):
        small, large = await medians(measure, SIZES, rounds)
        report.note(f"{name}: {small * 1000:.1f} ms, and {large * 1000:.1f} ms")
        report.at_most(name, large / small, 2)

    async def get(route, **params):
        started = time.perf_counter()
        async with session.get(f"api/{route}", params=params) as reply:
            answer = await reply.json()
        assert len(answer["episodes"]) == 50 if route == "episodes" else answer["turns"]
        return time.perf_counter() - started

    async def show(view, **params):
        return await page.evaluate(SHOWN, {"hash": f"#/{view}?{urlencode(params)}"})

    for name, query in LISTS.items():
        await compare(f"a list, {name}", lambda run, query=query: get("episodes", run=run, **query), 31)
    await compare("an episode", lambda run: get("episode", run=run, id=draw.choice(ids[run])), 31)
    await compare("a list, in the browser", lambda run: show("episodes", run=run), 11)
    await compare("an episode, in the browser", lambda run: show("episode", run=run, id=draw.choice(ids[run])), 11)


async def one_long(report, page, ids):
    async def show(run, tab):
        return await page.evaluate(SHOWN, {"hash": f"#/episode?run={run}&id={ids[run]}&tab={tab}"})

    async def choose(run, menu, index):
        await show(run, "tokens")
        return await page.evaluate(SHOWN, {"menu": menu, "index": index})

    actions = {
        "opening its conversation": lambda run: show(run, "conversation"),
        "opening its tokens": lambda run: show(run, "tokens"),
        "changing their colours": lambda run: choose(run, "colour", 1),
        "going to its last turn": lambda run: choose(run, "turn", TURNS[run]),
    }
    for name, measure in actions.items():
        short, long = await medians(measure, TURNS, 5)
        report.note(f"{name}: {short * 1000:.0f} ms, and {long * 1000:.0f} ms")
        report.at_most(f"100 times the tokens: {name}", long / short, 10)


async def main(report, folder):
    model = write_tokenizer(folder / "model", byte_tokenizer())
    runs = folder / "runs"
    played = {}
    for name, turns in TURNS.items():
        played[name], tokens = await record_episode(model, runs / name, turns)
        report.note(f"The {name} episode has {tokens:,} tokens.")
    assert tokens >= 100_000
    ids = {name: multiply(runs / "short", runs / name, count) for name, count in SIZES.items()}
    with viewer_of(runs, log=folder / "log") as url:
        async with (
            aiohttp.ClientSession(url, raise_for_status=True) as session,
            chromium() as browser,
            page_in(browser, 1440, 900) as page,
        ):
            await page.goto(url)
            await page.wait_for_selector("main[aria-busy=false]")
            await among_many(report, session, page, ids)
            await one_long(report, page, played)


if __name__ == "__main__":
    figures = Report(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(figures, Path(scratch)))
    figures.finish()
