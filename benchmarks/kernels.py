"""The speed-ups that KernelBench's judge gives, beside direct timing. docs/how-to/kernelbench.md has the method."""

import asyncio
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.support.report import Report
from longrein.sandboxes.base import SandboxConfig
from longrein.sandboxes.factory import SandboxFactory
from longrein.tasks.grading import Grader
from longrein.tasks.staging import scripted_attempt, specs_of
from longrein.tasks.task import Solution
from tests.support.commands import REPOSITORY
from tests.support.scripted_run import tasks_of

ROUNDS = 3
DIRECT_TRIALS = 20
# It does little with each byte, so any copying that is timed with it shows.
FOUR_PASSES = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x * 2 * 2 * 2 * 2

def get_inputs():
    return [torch.rand(4096, 4096)]

def get_init_inputs():
    return []
"""
FUSED = """
import torch

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return x * 16
"""


def direct_speedup():
    """Both modules in this process, in turns, with the clock around `forward` alone."""
    names = {}
    exec(FOUR_PASSES + FUSED, names)
    inputs = names["get_inputs"]()
    times = {names["Model"](): [], names["ModelNew"](): []}
    for _ in range(DIRECT_TRIALS):
        for model, seconds in times.items():
            started = time.perf_counter()
            output = model(*inputs)
            seconds.append(time.perf_counter() - started)
            del output
    reference, fused = map(statistics.median, times.values())
    return reference / fused


async def judged_speedup(sandboxes, task, script):
    async with scripted_attempt(sandboxes, task, script, timeout=60) as attempt:
        score = (await Grader().grade(attempt)).score
    assert "speedup" in score.metrics, score.log
    return score.metrics["speedup"]


async def main(report, folder):
    (folder / "four_passes.py").write_text(FOUR_PASSES)
    [four_passes] = tasks_of(kind="kernelbench", source=folder, device="cpu")
    examples = tasks_of(kind="kernelbench", source=REPOSITORY / "examples/kernelbench/problems", device="cpu")
    tasks = [four_passes, *examples]
    sandboxes = await SandboxFactory.create(SandboxConfig.model_validate({"kind": "bubblewrap"}), specs_of(tasks))
    direct = []
    judged = []
    copies = []
    for _ in range(ROUNDS):
        direct.append(direct_speedup())
        judged.append(await judged_speedup(sandboxes, four_passes, Solution(files={"answer.py": FUSED})))
        for task in tasks:
            copies.append(await judged_speedup(sandboxes, task, task.solution))
        report.note(
            f"fused: {direct[-1]:.2f} directly, {judged[-1]:.2f} by the judge. "
            f"Copies: {', '.join(f'{speedup:.2f}' for speedup in copies[-len(tasks) :])}. "
            f"Load: {os.getloadavg()[0]:.1f}, with {torch.get_num_threads()} threads"
        )
    gap = abs(statistics.median(judged) / statistics.median(direct) - 1)
    report.at_most("gap between a fused kernel's judged and direct speed-ups", gap, 0.15)
    report.at_least("lowest speed-up of a copy of the reference", min(copies), 0.9)
    report.at_most("highest speed-up of a copy of the reference", max(copies), 1.1)


if __name__ == "__main__":
    figures = Report(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(figures, Path(scratch)))
    figures.finish()
