"""What a call through the gateway costs, beside rllm-model-gateway and verifiers."""

import asyncio
import itertools
import resource
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import fmean, median

import aiohttp
import uvloop

from benchmarks.support.gateways import Longrein, Rllm, Verifiers, peers_python
from benchmarks.support.report import Report
from benchmarks.support.workload import Agent, PlaybackEngine
from longrein.runtime.http import listen, serving, url_of
from tests.support.collector import collector
from tests.support.materials import Family

TURNS = 50
LONG_TURNS = 500
ROUNDS = 15
CROWD = 1000


class Bench:
    def __init__(self, report, scratch, session, model, engine, url):
        self.report = report
        self.scratch = scratch
        self.session = session
        self.model = model
        self.engine = engine
        self.url = url

    def ours(self, name, *flags):
        return Longrein(self.scratch / name, self.session).start(self.url, self.model, *flags)

    async def episode(self, gateway, turns=TURNS, stream=False):
        """The gateway's CPU milliseconds and the request's bytes, for each call."""
        agent = Agent(self.session, *await gateway.open(), self.engine, stream)
        sizes = []
        clock = [gateway.cpu_seconds()]
        for turn in range(turns):
            await agent.call()
            if turn == turns - 1:
                await asyncio.sleep(0.2)  # rllm stores a call after it has answered.
            clock.append(gateway.cpu_seconds())
            sizes.append(agent.body_bytes)
        return [1000 * (after - before) for before, after in itertools.pairwise(clock)], sizes

    async def beside_peers(self, python):
        with (
            await self.ours("ours") as ours,
            await Rllm(self.scratch / "rllm", self.session).start(python, self.url) as rllm,
            await Verifiers(self.scratch / "vf", self.session).start(python, self.url, self.model, ROUNDS + 1) as vf,
        ):
            cases = {
                "longrein": ours,
                "rllm": rllm,
                "verifiers": vf,
                "longrein streaming": ours,
                "rllm streaming": rllm,
            }
            runs = {name: [] for name in cases}
            # They take turns, so that a busy moment falls on all. The first round warms up.
            for _ in range(ROUNDS + 1):
                for name, gateway in cases.items():
                    runs[name].append((await self.episode(gateway, stream="streaming" in name))[0])

        def cost(name, turns=slice(None)):
            return median(fmean(times[turns]) for times in runs[name][1:])

        early = slice(0, 10)
        late = slice(40, 50)
        for name in cases:
            self.report.note(f"{name}: {cost(name):.1f} ms a call ({cost(name, early):.1f} to {cost(name, late):.1f})")
        faster_peer = min(cost("rllm"), cost("verifiers"))
        self.report.at_most("CPU per call, as a share of the faster peer's", cost("longrein") / faster_peer, 0.6)
        self.report.at_most(
            "the same when streaming, of rllm's", cost("longrein streaming") / cost("rllm streaming"), 0.5
        )
        self.report.at_most("turns 41-50 over turns 1-10", cost("longrein", late) / cost("longrein", early), 1.5)
        self.report.at_most("MB stored per episode", ours.stored_bytes() / (2 * (ROUNDS + 1)) / 1e6, 0.4)

    async def telemetry(self):
        """An episode's trace is sent after its end, so the time is that of the whole episode and half a second more."""
        with (
            collector() as live,
            listen("127.0.0.1", 0) as mute,
            await self.ours("plain") as plain,
            await self.ours("traced", "--otlp", live.url) as traced,
            await self.ours("unheard", "--otlp", url_of(mute)) as unheard,
        ):
            runs = {plain: [], traced: [], unheard: []}
            for _ in range(2 * ROUNDS + 1):
                for gateway, times in runs.items():
                    before = gateway.cpu_seconds()
                    started = time.monotonic()
                    await self.episode(gateway)
                    await gateway.finish()
                    took = time.monotonic() - started
                    if gateway is not plain:
                        async with self.session.get(f"{gateway.url}/metrics") as reply:
                            await reply.read()
                    await asyncio.sleep(0.5)
                    times.append((gateway.cpu_seconds() - before, took))
            assert len(live.spans) == (2 * ROUNDS + 1) * 2 * TURNS

        def over_plain(gateway, column):
            return median(
                ours[column] / its[column] for ours, its in zip(runs[gateway][1:], runs[plain][1:], strict=True)
            )

        self.report.at_most("CPU per call with traces and scrapes, over without", over_plain(traced, 0), 1.1)
        self.report.at_most("an episode's time with a collector that hangs, over without", over_plain(unheard, 1), 1.05)

    async def long_context(self):
        measured = {}
        for turns, episodes in ((TURNS, 20), (LONG_TURNS, 2)):
            with await self.ours(f"long-{turns}") as ours:
                await self.episode(ours, turns)  # After this one, the allocator holds what a call needs for a moment.
                before = ours.resident_bytes()
                runs = [await self.episode(ours, turns) for _ in range(episodes)]
                grown = (ours.resident_bytes() - before) / episodes
            measured[turns] = (median(fmean(times[-10:]) for times, _ in runs), grown, fmean(runs[0][1][-10:]))
            tokens = self.engine.steps[turns - 1].prompt_length
            self.report.note(
                f"at {tokens:,} tokens: {measured[turns][0]:.1f} ms a call, {grown / 1e6:.2f} MB an episode"
            )
        cpu, memory, body = (long / short for short, long in zip(*measured.values(), strict=True))
        self.report.at_most("growth of time per call, 30k to 300k tokens, over the body's", cpu / body, 1)
        self.report.at_most("growth of memory, 30k to 300k tokens, over the body's", memory / body, 1)

    async def crowd(self):
        together = asyncio.Barrier(CROWD)

        async def hold_last_reply(turn):
            if turn == TURNS - 1:
                async with asyncio.timeout(900):
                    await together.wait()

        async def run_episode(gateway):
            agent = Agent(self.session, *await gateway.open(), self.engine, stream=True)
            for _ in range(TURNS):
                await agent.call()

        self.engine.before_reply = hold_last_reply  # So that all are in mid-stream at their full length at once.
        with await self.ours("crowd") as ours:
            results = await asyncio.gather(*(run_episode(ours) for _ in range(CROWD)), return_exceptions=True)
            peak = ours.peak_bytes()
        errors = list(filter(None, results))
        for error in errors[:3]:
            self.report.note(repr(error))
        self.report.at_most(f"errors in {CROWD:,} streaming episodes at once", len(errors), 0)
        self.report.at_most("their peak memory, GB", peak / 1e9, 1.5)


async def main(report, python):
    async with AsyncExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = Family.named("qwen3").write(scratch / "model", "qwen")
        engine = PlaybackEngine(model, LONG_TURNS)
        listener = stack.enter_context(listen("127.0.0.1", 0))
        await stack.enter_async_context(serving(engine, listener))
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())
        bench = Bench(report, scratch, await stack.enter_async_context(session), model, engine, url_of(listener))
        await bench.beside_peers(python)
        await bench.telemetry()
        await bench.long_context()
        await bench.crowd()


if __name__ == "__main__":
    figures = Report(__doc__)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    uvloop.run(main(figures, peers_python()))
    figures.finish()
