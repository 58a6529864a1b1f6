"""The size of weight deltas at two learning rates, on real RL steps of the quickstart."""

import statistics
import tempfile
import tomllib
from pathlib import Path

import tomli_w

from benchmarks.support.report import Report
from longrein.models.files import ModelFiles
from tests.support.commands import REPOSITORY, longrein, read_lines

STEPS = 5
TARGET_PERCENT = {1e-6: 0.3, 1e-5: 1.5}


def delta_percents(folder, rate):
    """Train the quickstart with no evaluation, and return each delta's size in percent of the bf16 checkpoint's."""
    config = tomllib.loads((REPOSITORY / "examples/quickstart.toml").read_text())
    del config["eval"]
    (folder / "chores").symlink_to(REPOSITORY / "examples/chores")
    (folder / "run.toml").write_text(tomli_w.dumps(config))
    longrein("train", "run.toml", "run_dir=run", f"steps={STEPS}", f"trainer.learning_rate={rate}", cwd=folder)
    model_bytes = (ModelFiles.find(config["model"], weights=True).folder / "model.safetensors").stat().st_size
    return [100 * line["weights/delta_bytes"] / model_bytes for line in read_lines(folder / "run/metrics.jsonl")]


def main():
    report = Report(__doc__)
    for rate, target in TARGET_PERCENT.items():
        with tempfile.TemporaryDirectory() as scratch:
            percents = delta_percents(Path(scratch), rate)
        report.note(f"At {rate:g}, the deltas are {', '.join(f'{percent:.2f}%' for percent in percents)} of the model.")
        report.at_most(f"mean delta at a learning rate of {rate:g}, in % of bf16", statistics.mean(percents), target)
    report.finish()


if __name__ == "__main__":
    main()
