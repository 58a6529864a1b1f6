"""Means over scored samples, as keys of `metrics.jsonl`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, mean

from longrein.rollout.groups import ScoredSample
from longrein.telemetry.metrics import Metrics, source_key

_BUILT_IN_METRICS = ("turns", "hit_limit", "broke_verifier", "draft_acceptance")
"""The metrics that Longrein itself stores with an episode."""


def averages(prefix: str, samples: Sequence[ScoredSample]) -> Metrics:
    """Return the samples' count, their mean reward, and the mean of each metric over the samples that have it."""
    values = defaultdict(list)
    for sample in samples:
        values["reward"].append(sample.reward)
        for name, value in sample.metrics.items():
            values[_reported_name(name)].append(value)
    # Unlike `fmean`, `mean` cannot overflow, whatever a verifier reports.
    metrics: Metrics = {f"{prefix}/{name}": mean(numbers) for name, numbers in values.items()}
    metrics[f"{prefix}/episodes"] = len(samples)
    return metrics


def averages_by_source(prefix: str, samples: Iterable[ScoredSample]) -> Metrics:
    """Return the `averages` of each named task source."""
    by_source = defaultdict(list)
    for sample in samples:
        if sample.source_name:
            by_source[sample.source_name].append(sample)
    metrics: Metrics = {}
    for source_name, source_samples in by_source.items():
        for key, value in averages(prefix, source_samples).items():
            metrics[source_key(source_name, key)] = value
    return metrics


def stage_seconds(samples: Iterable[ScoredSample]) -> Metrics:
    """Return the mean seconds of each stage of an episode, over the samples that were timed."""
    timings = [sample.stage_seconds for sample in samples if sample.stage_seconds]
    if not timings:
        return {}
    return {f"time/{stage}": fmean(timing.get(stage, 0) for timing in timings) for stage in timings[0]}


def _reported_name(name: str) -> str:
    """Put any metric but the built-in ones under `verifier/`, also one that an outside agent sent with its reward."""
    if name in _BUILT_IN_METRICS or name.startswith("verifier/"):
        return name
    return f"verifier/{name}"
