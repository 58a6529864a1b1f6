"""A run's metrics: the latest figures for the overview's tables, and every point for its charts."""

import functools
from pathlib import Path
from typing import Any

import msgspec

from longrein.runtime.run_folder import RunFolder
from longrein.telemetry.catalog import describe
from longrein.telemetry.metrics import Metrics, MetricsFile, by_owner, evaluations, split_key
from longrein.trajectories import listing
from longrein.trajectories.reader import Trajectories
from longrein.viewer.runs import written_at

_NEVER_SMOOTHED = ("_max", "memory_share", "weights/version", "weights/pause_seconds", "train/learning_rate")
"""The ends of keys for which a mean over steps says nothing true. The same goes for every held-out figure."""


class Series(msgspec.Struct, kw_only=True):
    """One key of `metrics.jsonl`, as a chart draws it."""

    meaning: str | None
    can_smooth: bool
    stretches: list[list[tuple[float, float]]]
    """Runs of points (step, value). A held-out figure begins a new one where its tasks, code or settings changed."""


def overview(run: RunFolder) -> dict[str, Any]:
    """Return what a run is, and the latest value of each of its metrics."""
    record = run.record()
    last, last_steps = _latest(run.metrics, written_at(run.metrics))
    with Trajectories.in_folder(run.trajectories, briefly=True) as stored:
        episodes = listing.count(stored)
    return {
        "command": record.command,
        "model": record.model,
        "step": last.get("step"),
        "episodes": episodes,
        "last": last,
        "last_steps": last_steps,
        "sources": sorted(by_owner(last, "source")),
    }


def series(run: RunFolder) -> dict[str, Series]:
    """Return every point of every metric, by key."""
    by_key: dict[str, Series] = {}
    fingerprint = None
    for line in MetricsFile(run.metrics).read():
        if evaluations([line]) and line.get("eval/fingerprint") != fingerprint:
            fingerprint = line.get("eval/fingerprint")
            for key, key_series in by_key.items():
                if _is_held_out(key):
                    key_series.stretches.append([])
        for key in line.keys() - {"step"}:
            if key not in by_key:
                can_smooth = not (_is_held_out(key) or key.endswith(_NEVER_SMOOTHED))
                by_key[key] = Series(meaning=describe(key), can_smooth=can_smooth, stretches=[[]])
            by_key[key].stretches[-1].append((line["step"], line[key]))
    return by_key


def _is_held_out(key: str) -> bool:
    _, plain_key = split_key(key)
    return plain_key.startswith("eval/")


@functools.lru_cache(256)
def _latest(path: Path, _written: float) -> tuple[Metrics, Metrics]:
    """Return the last value of each key, and the step that it is from. The time of writing is for the cache."""
    values: Metrics = {}
    steps: Metrics = {}
    for line in MetricsFile(path).read():
        values |= line
        steps |= dict.fromkeys(line, line["step"])
    return values, steps
