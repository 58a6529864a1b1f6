"""The lines that a run prints for people: one for each step, and messages on stderr."""

import sys
from typing import Protocol

from longrein.runtime.terminal import printable
from longrein.telemetry.metrics import Metrics, by_owner

_FORMATS = {
    "train/reward": "reward {:.3f}",
    "train/staleness_max": "staleness {:.0f}",
    "train/loss": "loss {:.3f}",
    "train/accuracy": "accuracy {:.3f}",
    "weights/delta_bytes": "delta {megabytes:.2f} MB",
    "train/faults": "faults {:.0f}",
    "train/broke_verifier": "broke verifier {:.1%}",
    "train/dropped_stale": "too stale {:.0f}",
    "train/dropped_equal": "equal groups {:.0f}",
    "train/skipped_updates": "skipped {:.0f}",
    "eval/reward": "held-out {:.3f}",
    "eval/loss": "held-out loss {:.3f}",
    "eval/accuracy": "held-out accuracy {:.3f}",
    "eval/faults": "held-out faults {:.0f}",
    "eval/broke_verifier": "held-out broke verifier {:.1%}",
}
"""The metrics that a step's line shows, in order."""
_HIDDEN_AT_ZERO = {
    "train/faults",
    "train/broke_verifier",
    "train/dropped_stale",
    "train/dropped_equal",
    "train/skipped_updates",
    "eval/faults",
    "eval/broke_verifier",
}
_MOST_SOURCES = 8
"""The sources that a line names. With more it would be too long to read. `metrics.jsonl` has them all."""


class RunProgress(Protocol):
    """The part of a run's state that a step's line shows."""

    steps: int
    step: int

    @property
    def running(self) -> int | None:
        """The number of episodes that are running now, or None for a run without any."""

    @property
    def seconds_left(self) -> float | None:
        """An estimate of the time until the run ends, or None before there is one."""


def say(text: str) -> None:
    """Print a message for people on stderr, where it stays clear of what a program reads."""
    print(printable(text), file=sys.stderr, flush=True)


def step_line(progress: RunProgress, line: Metrics) -> str:
    """Format a line of `metrics.jsonl`, with the episodes that are running and the time that is left."""
    width = len(str(progress.steps))
    parts = [f"step {line['step']:>{width}}/{progress.steps}", *figures(line), *outlook(progress)]
    return printable("  ".join(parts))


def gateway_line(url: str) -> str:
    """Tell where the agents of an online run open their episodes."""
    return f"Learning from the episodes that agents open at {url}"


def outlook(progress: RunProgress) -> list[str]:
    """Format the episodes that are running and the time that is left, as far as those are known."""
    parts = []
    running = progress.running
    if running is not None:
        parts.append(f"{running} running")
    seconds_left = progress.seconds_left
    if seconds_left is not None and progress.step < progress.steps:
        parts.append(f"{duration(seconds_left)} left")
    return parts


def figures(line: Metrics) -> list[str]:
    """Format the main figures of a line of `metrics.jsonl`, each with those of the policies and sources."""
    texts = []
    for key, template in _FORMATS.items():
        if key not in line or (key in _HIDDEN_AT_ZERO and not line[key]):
            continue
        if key == "train/loss" and "train/reward" in line:  # An RL loss says little of how the run goes.
            continue
        text = template.format(line[key], megabytes=line[key] / 1e6)
        texts.append(text + by_policy(line, key) + _by_source(line, key))
    return texts


def by_policy(line: Metrics, key: str) -> str:
    """Format the policies' own rewards, to follow the episodes'. For any other key, return nothing."""
    if not key.endswith("/reward"):
        return ""
    policies = by_owner(line, "policy")
    return _in_brackets([f"{name} {metrics[key]:.3f}" for name, metrics in policies.items() if key in metrics])


def duration(seconds: float) -> str:
    """Format a time as "3m07", or from an hour on as "2h05"."""
    minutes, whole_seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}"
    return f"{minutes}m{whole_seconds:02}"


def _by_source(line: Metrics, key: str) -> str:
    values = {name: metrics[key] for name, metrics in by_owner(line, "source").items() if key in metrics}
    if key.endswith("/reward"):
        parts = [f"{name} {value:.3f}" for name, value in values.items()]
    elif key.endswith("/faults"):
        parts = [f"{name} {value:.0f}" for name, value in values.items() if value]
    else:
        return ""
    if len(parts) > _MOST_SOURCES:
        parts[_MOST_SOURCES:] = [f"{len(parts) - _MOST_SOURCES} more"]
    return _in_brackets(parts)


def _in_brackets(parts: list[str]) -> str:
    return f" ({', '.join(parts)})" if parts else ""
