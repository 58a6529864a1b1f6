"""A simulation of the scheduler: how much sooner the loop takes its steps when episodes may be stale.

The loop is the real one, but the model is tiny and each episode sleeps for a random time in place of work.
"""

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

STEPS = 60
GROUPS_PER_STEP = 8
GROUP_SIZE = 4
MEDIAN_SECONDS = 0.8
_rollout_numbers = defaultdict(itertools.count)


async def sleeper(task, base_url):
    """Make one call and sleep. Every run draws the same times for the same task."""
    rng = random.Random(f"{task.id} {next(_rollout_numbers[task.id])}")
    await ask_once(task, base_url)
    await asyncio.sleep(MEDIAN_SECONDS * rng.lognormvariate(0, 1))
    return rng.random()


def write_inputs(folder):
    (folder / "model").mkdir()
    rows = [{"prompt": f"task {number}"} for number in range(4 * STEPS * GROUPS_PER_STEP)]
    (folder / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "run.toml").write_text(f"""
run_dir = "run"
model = "{write_model(folder / "model")}"
steps = {STEPS}
tasks.source = "tasks.jsonl"
harness.kind = "{__file__}:sleeper"
trainer.learning_rate = 1e-3

[rollout]
groups_per_step = {GROUPS_PER_STEP}
group_size = {GROUP_SIZE}
concurrency = {GROUPS_PER_STEP * GROUP_SIZE}
max_tokens = 4
""")


def train(folder, staleness, on_stale="wait"):
    """Run all the steps, and return the run's folder."""
    run_dir = folder / f"{on_stale}-{staleness}"
    settings = [f"run_dir={run_dir}", f"rollout.max_staleness={staleness}", f"rollout.on_stale={on_stale}"]
    longrein("train", folder / "run.toml", *settings)
    lines = read_lines(run_dir / "metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(1, STEPS + 1))
    assert not any(line["train/faults"] for line in lines)
    assert max(line["train/staleness_max"] for line in lines) <= staleness
    return run_dir


def seconds_of(run_dir):
    return sum(line["time/step"] for line in read_lines(run_dir / "metrics.jsonl"))


def untrained_groups(run_dir):
    from longrein.trajectories.reader import Trajectories

    with Trajectories.in_folder(run_dir / "trajectories") as stored:
        return len({episode.settings.group for episode in stored.episodes()}) - STEPS * GROUPS_PER_STEP


def describe_drops(run_dir):
    lines = read_lines(run_dir / "metrics.jsonl")
    dropped = [line["time/dropped_mean"] for line in lines for _ in range(int(line["train/dropped_stale"]))]
    trained = statistics.mean(line["time/group_mean"] for line in lines if "time/group_mean" in line)
    return (
        f"{len(dropped)} groups were dropped, beside {STEPS * GROUPS_PER_STEP} trained. They had run for "
        f"{statistics.mean(dropped):.1f} s on average, and those that ended took {trained:.1f} s."
    )


def main():
    report = Report(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_inputs(folder)
        synchronous = seconds_of(train(folder, staleness=0))
        default = seconds_of(train(folder, staleness=1))
        waiting = train(folder, staleness=4)
        dropping = train(folder, staleness=4, on_stale="drop")
        report.note(
            f"Seconds for {STEPS} steps: {synchronous:.0f} at staleness 0, {default:.0f} at 1, "
            f"{seconds_of(waiting):.0f} at 4, and {seconds_of(dropping):.0f} at 4 with drops."
        )
        report.note(describe_drops(dropping))
        report.note(f"The default, staleness 1, has {synchronous / default:.2f} times the speed of staleness 0.")
        report.at_least("speed at staleness 4 over staleness 0", synchronous / seconds_of(waiting), 3.2)
        report.at_most("groups that it began and did not train", untrained_groups(waiting), 0)
        report.at_least('the same speed with on_stale = "drop"', synchronous / seconds_of(dropping), 4.5)
    report.finish()


if __name__ == "__main__":
    main()
