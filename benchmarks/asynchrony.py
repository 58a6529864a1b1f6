"""How much sooner the real loop takes its steps when episodes of uneven length may be stale."""

import asyncio
import itertools
import json
import random
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.support.report import Report
from tests.support.commands import longrein, read_lines
from tests.support.models import write_model
from tests.support.toy import ask_once

STEPS, GROUPS, GROUP, MEDIAN_SECONDS = 60, 8, 4, 0.8
_members = defaultdict(itertools.count)


async def sleeper(task, base_url):
    """The harness. Each run draws the same times for the same task."""
    rng = random.Random(f"{task.id} {next(_members[task.id])}")
    await ask_once(task, base_url)
    await asyncio.sleep(MEDIAN_SECONDS * rng.lognormvariate(0, 1))
    return rng.random()


def train(folder, name, *settings):
    longrein("train", folder / "run.toml", f"run_dir={folder / name}", *settings)
    lines = read_lines(folder / name / "metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(1, STEPS + 1))
    assert not any(line["train/faults"] for line in lines)
    assert max(line["train/staleness_max"] for line in lines) <= 4
    return sum(line["time/step"] for line in lines), lines


def write_inputs(folder):
    (folder / "model").mkdir()
    rows = [{"prompt": f"task {number}"} for number in range(4 * STEPS * GROUPS)]
    (folder / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "run.toml").write_text(f"""
run_dir = "run"
model = "{write_model(folder / "model")}"
steps = {STEPS}
tasks.source = "tasks.jsonl"
harness.kind = "{__file__}:sleeper"
rollout = {{groups_per_step = {GROUPS}, group_size = {GROUP}, concurrency = {GROUPS * GROUP}, max_tokens = 4}}
trainer.learning_rate = 1e-3
""")


def main():
    from longrein.trajectories.reader import Trajectories

    report = Report(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(folder := Path(scratch))
        waiting, lines = train(folder, "wait", "rollout.max_staleness=4")
        with Trajectories.in_folder(folder / "wait/trajectories") as stored:
            lost = len({episode.settings.group for episode in stored.episodes()}) - STEPS * GROUPS
        dropping, lines = train(folder, "drop", "rollout.max_staleness=4", "rollout.on_stale=drop")
        in_step, _ = train(folder, "synchronous", "rollout.max_staleness=0")
    report.note(f"Seconds for {STEPS} steps: {in_step:.0f} in step, {waiting:.0f} waiting and {dropping:.0f} dropping.")
    dropped = [line["time/dropped_mean"] for line in lines for _ in range(int(line["train/dropped_stale"]))]
    trained = statistics.mean(line["time/group_mean"] for line in lines if "time/group_mean" in line)
    report.note(
        f"{len(dropped)} groups were dropped, beside {STEPS * GROUPS} trained. They had run for "
        f"{statistics.mean(dropped):.1f} s on average, and those that ended took {trained:.1f} s."
    )
    report.at_least("speed at staleness 4 over staleness 0", in_step / waiting, 3.2)
    report.at_most("groups that it began and did not train", lost, 0)
    report.at_least('the same speed with on_stale = "drop"', in_step / dropping, 4.5)
    report.finish()


if __name__ == "__main__":
    main()
