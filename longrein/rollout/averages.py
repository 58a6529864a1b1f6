"""Means over scored episodes, as keys of `metrics.jsonl`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, mean

from longrein.rollout.runner import ScoredSample
from longrein.telemetry.metrics import Metrics, source_key

_OWN_METRICS = ("turns", "hit_limit", "broke_verifier")
"""Those that Longrein itself stores with an episode."""


def averages(prefix: str, episodes: Sequence[ScoredSample]) -> Metrics:
    """Each metric is a mean over the episodes that have it."""
    values = defaultdict(list)
    for episode in episodes:
        values["reward"].append(episode.reward)
        for name, value in episode.metrics.items():
            values[_reported_name(name)].append(value)
    # Unlike `fmean`, `mean` cannot overflow, whatever a verifier reports.
    metrics: Metrics = {f"{prefix}/{name}": mean(numbers) for name, numbers in values.items()}
    return metrics | {f"{prefix}/episodes": len(episodes)}


def averages_by_source(prefix: str, episodes: Iterable[ScoredSample]) -> Metrics:
    by_source = defaultdict(list)
    for episode in episodes:
        if episode.source_name:
            by_source[episode.source_name].append(episode)
    metrics: Metrics = {}
    for name, own_episodes in by_source.items():
        metrics |= {source_key(name, key): value for key, value in averages(prefix, own_episodes).items()}
    return metrics


def stage_seconds(episodes: Iterable[ScoredSample]) -> Metrics:
    timed = [episode.seconds for episode in episodes if episode.seconds]
    return {f"time/{stage}": fmean(each.get(stage, 0) for each in timed) for stage in (timed[0] if timed else ())}


def _reported_name(name: str) -> str:
    """Any metric but our own goes under `verifier/`, also one that an agent elsewhere sent with its reward."""
    return name if name in _OWN_METRICS or name.startswith("verifier/") else f"verifier/{name}"
