"""One controller with 10,000 open episodes on a real Ray cluster. The engine and the trainer are scripted."""

import asyncio
import dataclasses
import json
import sqlite3
import sys
import tempfile
import time
from contextlib import AsyncExitStack, closing
from pathlib import Path

import psutil

from benchmarks.support.report import Report
from longrein.config.loading import load_config
from longrein.orchestrator.config import RunConfig
from longrein.orchestrator.inputs.record import inputs_of
from longrein.orchestrator.launchers.ray.launcher import RayLauncher
from longrein.orchestrator.policy_engines import policy_engines
from longrein.orchestrator.resolved_run import ResolvedRun
from longrein.orchestrator.run import Run
from longrein.orchestrator.task_sets import tasks_of
from longrein.rollout.scheduler import RolloutScheduler
from longrein.rollout.task_order import SamplerState, TaskOrder
from longrein.runtime.processes import background_task
from longrein.runtime.run_folder import RunFolder
from longrein.types.versions import Version
from tests.support.cluster import ray_cluster
from tests.support.models import write_model

SCRIPTED = Path(__file__).with_name("support") / "scripted.py"
SLOTS, GROUPS, GROUP, STEPS = 12_000, 32, 8, 60


def write_inputs(folder):
    (folder / "model").mkdir()
    rows = [{"prompt": f"task {number}"} for number in range(1000)]
    (folder / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "run.toml").write_text(f"""
run_dir = "{folder}/run"
model = "{write_model(folder / "model")}"
tasks.source = "tasks.jsonl"
harness.kind = "{SCRIPTED}:agent"
engine.kind = "{SCRIPTED}:Scripted"
cluster = {{storage = "{folder}/storage", workers = 4}}

[rollout]
groups_per_step = {GROUPS}
group_size = {GROUP}
concurrency = {SLOTS}
prepare_ahead = 256
max_staleness = 200
""")


def open_at_gateways():
    count = 0
    for path in Path(tempfile.gettempdir()).glob("longrein-*/gateway-*/trajectories/*.sqlite"):
        with closing(sqlite3.connect(path)) as shard:
            count += shard.execute("SELECT count(*) FROM episodes WHERE status = 'open'").fetchone()[0]
    return count


async def control(folder):
    """Prints a line of JSON at each step. All is real but the trainer, which takes its episodes and does nothing."""
    config, me = load_config(folder / "run.toml", [], RunConfig), psutil.Process()
    run, tasks = RunFolder(config.run_dir), tasks_of(config)[0]
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        resolved = await enter(ResolvedRun.check(config, tasks, training=True))
        await enter(Run.open(run, resolved.manifest(inputs_of(config, tasks, []))))
        launcher = await enter(RayLauncher.join(resolved, run, config.cluster))
        untrained = {key: dataclasses.replace(policy, trainer=None) for key, policy in resolved.policies.items()}
        policies = await enter(policy_engines(dataclasses.replace(resolved, policies=untrained), run, launcher, 0))
        await policies["policy"].pool.wait_for(None, everyone=True)
        rollout = await enter(launcher.rollout(policies))
        runner, episodes = rollout.runner, rollout.episodes
        stream = RolloutScheduler(runner, TaskOrder(tasks, config.sampler, 0, SamplerState()), step=0, last_step=10**6)
        await stack.enter_async_context(background_task(stream.produce()))
        for step in range(1, STEPS + 1):
            batch = await stream.next_batch()
            await episodes.writer.pack({scored.ref.episode for group in batch for scored in group})
            await stream.engines_reached(Version("policy", step, step - 1, "", step))
            line = {"open": await asyncio.to_thread(open_at_gateways), "faults": stream.take_metrics()["train/faults"]}
            line |= {"bytes": me.memory_info().rss, "cpu": sum(me.cpu_times()[:2]), "time": time.time()}
            print(json.dumps(line), flush=True)


def main():
    report = Report(__doc__)
    with tempfile.TemporaryDirectory() as scratch, ray_cluster([["--num-cpus=6"]]) as [node]:
        write_inputs(folder := Path(scratch))
        program = f"import asyncio, pathlib, benchmarks.scale as s; asyncio.run(s.control(pathlib.Path({scratch!r})))"
        with node.start(sys.executable, "-c", program, log=folder / "log") as controller:
            code = controller.process.wait()
        assert code == 0, controller.log.read_text()
        lines = [json.loads(line) for line in controller.log.read_text().splitlines() if line.startswith("{")]
    steady = lines[STEPS // 6 :]
    first, last, ended = steady[0], steady[-1], (len(steady) - 1) * GROUPS * GROUP
    report.note(
        f"{ended} episodes ended in {last['time'] - first['time']:.0f} s. The controller took "
        f"{1000 * (last['cpu'] - first['cpu']) / ended:.1f} ms of CPU for each, and went from "
        f"{first['bytes'] / 1e6:.0f} to {last['bytes'] / 1e6:.0f} MB."
    )
    report.at_least("the fewest episodes that were open at the gateways", min(line["open"] for line in steady), 10_000)
    report.at_most(
        "the controller's highest memory over its first", max(s["bytes"] for s in steady) / first["bytes"], 1.1
    )
    report.at_most("faults", sum(line["faults"] for line in lines), 0)
    report.finish()


if __name__ == "__main__":
    main()
