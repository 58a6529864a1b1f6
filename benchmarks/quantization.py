"""The quickstart with an INT4 engine: the logprob gap with and without quantization-aware training, and the learning.

Both runs have staleness 0, so that the gap is between the engine and the trainer, and not between two versions.
"""

import statistics
import tempfile
from pathlib import Path

from benchmarks.support.report import Report
from longrein.models.files import ModelFiles
from longrein.trainer.backends.fsdp.config import FsdpBackend
from longrein.weights.quantize import master_weights
from tests.support.commands import REPOSITORY, longrein, read_lines

BASELINE_STEPS = 2
"""The gap without quantization-aware training is there from the first step."""


class UnawareBackend(FsdpBackend):
    """The baseline: it computes with the bf16 weights, which are quantized only as they are published."""

    def build(self, config, context):
        runtime = super().build(config, context)
        load_model = runtime.load_model
        runtime.load_model = lambda folder, **options: load_model(master_weights(ModelFiles(folder)).folder, **options)
        return runtime


def train(run_dir, *settings):
    """Run the quickstart in INT4, and return the metrics from before the first step and those of each step."""
    exact = ["trainer.quantization=int4", "trainer.precision=fp32", "rollout.max_staleness=0"]
    longrein("train", REPOSITORY / "examples/quickstart.toml", f"run_dir={run_dir}", *exact, *settings)
    before, *steps = read_lines(run_dir / "metrics.jsonl")
    return before, steps


def mean_of(key, steps):
    return statistics.mean(step[key] for step in steps if key in step)


def main():
    report = Report(__doc__, lambda parser: parser.add_argument("--steps", type=int, default=10))
    with tempfile.TemporaryDirectory() as scratch:
        before, aware = train(Path(scratch, "aware"), f"steps={report.options.steps}")
        report.note(f"Held-out success: {before['eval/reward']:.3f} before, {aware[-1]['eval/reward']:.3f} after.")
        report.note("Training reward: " + " ".join(f"{step['train/reward']:.2f}" for step in aware))
        report.note(f"A delta has {mean_of('weights/delta_bytes', aware) / 1e6:.2f} MB on average.")
        report.note(longrein("audit", Path(scratch, "aware"), "--sample", 16).stdout)
        baseline = [f"trainer.backend={__file__}:UnawareBackend", f"steps={BASELINE_STEPS}"]
        _, unaware = train(Path(scratch, "unaware"), *baseline)
    aware_gap = mean_of("train/logprob_gap", aware)
    unaware_gap = mean_of("train/logprob_gap", unaware)
    report.note(f"Mean logprob gap: {aware_gap:.2g} with quantization-aware training, {unaware_gap:.2g} without.")
    report.at_most("logprob gap over that without quantization-aware training", aware_gap / unaware_gap, 0.1)
    report.at_least("gain in held-out success", aware[-1]["eval/reward"] - before["eval/reward"], 0.15)
    report.finish()


if __name__ == "__main__":
    main()
