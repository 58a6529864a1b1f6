"""What an update of the weights costs, from the optimizer's step to an engine's first token on the new weights.

The deltas are of real RL steps, at a learning rate that changes about 1% of the elements. The baseline is the last
commit that gathered and compared whole tensors and had engines reload them. It is taken from git, and runs in turn with
this checkout. The model has 135M parameters. On a GPU, which may have no network, it is a random one of 1.2B.
"""

import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import torch

from benchmarks.support.models import GPU
from benchmarks.support.report import Report
from benchmarks.support.rollouts import model_to_time
from tests.support.commands import REPOSITORY
from tests.support.real import engine_env

BASELINE = "4583d51"
LEARNING_RATE = 7e-6
WARM_UP_STEPS = 2
"""The first steps are left out: few elements change in them, and an engine's first patch is checked by a reload."""


class Timings:
    """The figures of the steps of one run of `support/updates.py`. Indexing gives a median."""

    def __init__(self, checkout, settings, env=None):
        with tempfile.TemporaryDirectory() as folder:
            script = Path(__file__).parent / "support/updates.py"
            command = [sys.executable, "-P", script, json.dumps(settings | {"folder": folder})]
            env = os.environ | (env or {}) | {"PYTHONPATH": str(checkout)}
            output = subprocess.run(command, cwd=checkout, env=env, stdout=subprocess.PIPE, check=True).stdout
        self.steps = json.loads(output.splitlines()[-1])

    def __getitem__(self, name):
        return statistics.median(step[name] for step in self.steps[WARM_UP_STEPS:] if name in step)


def unpack_baseline(folder):
    archive = subprocess.run(["git", "archive", BASELINE, "longrein"], cwd=REPOSITORY, capture_output=True, check=False)
    if archive.returncode:
        sys.exit(f"The baseline is the commit {BASELINE}, so this needs a clone with the project's history.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def describe(report, name, timings):
    report.note(
        f"{name}: {timings['changed']:.2%} of the elements change. A version is stored after "
        f"{timings['published']:.3f} s, and its first token comes after {timings['whole_way']:.3f} s. The engine "
        f"pauses for {timings['pause']:.3f} s, and a bare reload takes {timings['reload']:.3f} s. "
        f"{timings['written']:.1f} times the delta is written to disk."
    )


def compare_updates(report, name, timings, baseline):
    describe(report, name, timings)
    report.at_most(
        f"{name}: step to first token, over the baseline's", timings["whole_way"] / baseline["whole_way"], 1 / 3
    )
    report.at_most(f"{name}: pause over a reload", timings["pause"] / timings["reload"], 0.2)
    report.at_most(f"{name}: bytes written to disk over the delta's", timings["written"], 3)


def compare_trainers(report, settings, baseline):
    """Train again on the baseline's samples, with no engine."""
    settings = settings | {"groups": [step["group"] for step in baseline.steps] * 2}
    one_rank = Timings(REPOSITORY, settings)
    report.note(
        f"The trainer is held for {one_rank['held']:.3f} s, and in the baseline for {baseline['published']:.3f} s."
    )
    report.at_most("the trainer is held up, over the baseline's time", one_rank["held"] / baseline["published"], 0.25)
    if GPU and torch.accelerator.device_count() < 2:
        report.note("Two ranks need two GPUs, so their encoding is not measured.")
        return
    two_ranks = Timings(REPOSITORY, settings | {"trainer": settings["trainer"] | {"ranks": 2}})
    report.note(f"One rank stores a version in {one_rank['encoding']:.3f} s, and two in {two_ranks['encoding']:.3f} s.")
    cpu = f"{one_rank['encoding_cpu']:.2f} s of one, and {two_ranks['encoding_cpu']:.2f} s of two"
    report.note(f"The CPU time of the busiest rank is {cpu}.")
    report.at_most("encoding on two ranks over that on one", two_ranks["encoding"] / one_rank["encoding"], 0.65)


def add_options(parser):
    parser.add_argument("--engine", choices=["builtin", "sglang"], default="builtin")
    parser.add_argument("--transport", action="append", help="a kind of trainer.weight_sync; may be given many times")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--model", type=Path, help="a model's folder")
    parser.add_argument("--no-trainers", action="store_true", help="leave out the figures of the trainer alone")


def main():
    report = Report(__doc__, add_options)
    options = report.options
    env = engine_env("sglang") if options.engine == "sglang" and not GPU else {}
    with tempfile.TemporaryDirectory() as scratch:
        trainer = {"learning_rate": LEARNING_RATE}
        settings = {"model": str(options.model or model_to_time(scratch)), "steps": options.steps, "trainer": trainer}
        with_engine = settings | {"engine": {"kind": options.engine}}
        baseline = Timings(unpack_baseline(Path(scratch, "baseline")), with_engine, env)
        describe(report, "baseline", baseline)
        for transport in options.transport or ["delta"]:
            timings = Timings(
                REPOSITORY, with_engine | {"trainer": trainer | {"weight_sync": {"kind": transport}}}, env
            )
            compare_updates(report, transport, timings, baseline)
        report.note(
            "After each run's last update, the engine's checksums are those that a reload of that version gives."
        )
        if not options.no_trainers:
            compare_trainers(report, settings, baseline)
    report.finish()


if __name__ == "__main__":
    main()
