"""The wait from a free slot to a running harness, and the starts a second, beside `docker run`."""

import asyncio
import itertools
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

import uvloop

from benchmarks.support.report import Report
from longrein.rollout.evaluation import run_all
from longrein.sandboxes.factory import SandboxFactory
from longrein.sandboxes.providers.docker import DockerConfig
from longrein.tasks.task import Task
from longrein.tasks.verifiers import CommandVerifier
from longrein.types.episodes import EpisodeRecord
from tests.support.gateway import gateway_rig
from tests.support.models import byte_tokenizer, write_tokenizer
from tests.support.real import IMAGE, own_daemon
from tests.support.scripted_run import SHELL_AGENT, runner_on

EPISODES = 11
ROUNDS = 3
WORK_SECONDS = 1
STARTS = 24
STARTS_AT_ONCE = 4
CLOCK = "date +%s.%N"
# It prints the time as its first act and as its last. Containers share the host's clock.
HARNESS = SHELL_AGENT | {
    "command": ["sh", "-c", f'{CLOCK}; "$@"; sleep {WORK_SECONDS}; {CLOCK}', "sh", *SHELL_AGENT["command"]]
}


def cold_run():
    """Return the seconds from `docker run` to its command's first act."""
    asked = time.time()
    printed = subprocess.check_output(["docker", "run", "--rm", "--network", "none", IMAGE, "sh", "-c", CLOCK])
    return float(printed) - asked


async def starts_a_second(start):
    """Return how many containers `start` gets through in a second: each starts, runs one command and is removed."""

    async def in_series():
        for _ in range(STARTS // STARTS_AT_ONCE):
            await start()

    started = time.perf_counter()
    await asyncio.gather(*(in_series() for _ in range(STARTS_AT_ONCE)))
    return STARTS / (time.perf_counter() - started)


async def waits(folder):
    """On one slot, from the end of each harness to the start of the next."""
    tasks = [Task(str(i), "Go.", CommandVerifier("true", {}, 60), {"notes.txt": "x"}) for i in range(EPISODES)]
    async with gateway_rig(write_tokenizer(folder / "model", byte_tokenizer()), folder / "run") as rig:
        async with runner_on(rig, tasks, HARNESS, {"kind": "docker", "image": IMAGE}, concurrency=1) as runner:
            await run_all(runner, tasks, 1.0, lambda: None)
        episodes: list[EpisodeRecord] = await rig.gateway.episodes.writer.read(lambda stored: list(stored.episodes()))
    spans = [list(map(float, episode.outcome.logs["stdout"].split())) for episode in episodes]
    return [after[0] - before[1] for before, after in itertools.pairwise(spans)]


async def report_waits(report):
    cold = []
    ours = []
    for _ in range(ROUNDS):  # They take turns, so that a busy moment falls on both.
        cold += [await asyncio.to_thread(cold_run) for _ in range(EPISODES - 1)]
        with tempfile.TemporaryDirectory() as scratch:
            ours += await waits(Path(scratch))
    for name, times in (("a cold docker run", cold), ("longrein", ours)):
        report.note(f"{name}: mean {1000 * fmean(times):.0f} ms, median {1000 * median(times):.0f}")
    report.at_most("wait for a running harness, as a share of a cold run's", fmean(ours) / fmean(cold), 0.25)


async def report_starts(report):
    factory = await SandboxFactory.create(DockerConfig(image=IMAGE))

    async def start_sandbox():
        async with factory.open() as sandbox:
            await sandbox.run(["sh", "-c", CLOCK], timeout=60)

    bare = []
    ours = []
    for _ in range(ROUNDS):
        bare.append(await starts_a_second(lambda: asyncio.to_thread(cold_run)))
        ours.append(await starts_a_second(start_sandbox))
    report.note(f"Starts a second, {STARTS_AT_ONCE} at once: {median(ours):.1f}, and {median(bare):.1f} by docker run.")


if __name__ == "__main__":
    figures = Report(__doc__)
    with own_daemon():
        uvloop.run(report_waits(figures))
        uvloop.run(report_starts(figures))
    figures.finish()
