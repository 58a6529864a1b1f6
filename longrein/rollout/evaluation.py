"""Running held-out tasks, and what their rewards say."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from longrein.rollout.averages import averages
from longrein.rollout.config import NO_OVERRIDES, EvalOverrides
from longrein.rollout.intervals import lower_bound, upper_bound
from longrein.rollout.runner import EpisodeRunner, ScoredSample
from longrein.rollout.scheduler import SandboxPrefetcher
from longrein.tasks.task import Task
from longrein.tasks.verifiers import reward_range
from longrein.telemetry.metrics import Metrics, policy_key, source_key
from longrein.types.errors import LongreinError


@dataclass(frozen=True)
class HeldOutSet:
    name: str
    """Empty for `[eval.tasks]`."""
    tasks: Sequence[Task]
    samples: int
    temperature: float
    pass_mark: float
    overrides: EvalOverrides = NO_OVERRIDES


@dataclass(frozen=True)
class _TaskResult:
    scored: Sequence[ScoredSample]
    faults: int
    """How many of its episodes are left without a score."""
    lowest_reward: float
    """What each of those counts as."""
    passed: int

    @property
    def samples(self) -> int:
        return len(self.scored) + self.faults

    def mean_reward(self, policy: str = "") -> float:
        rewards = [episode.policy_rewards.get(policy, episode.reward) for episode in self.scored]
        return fmean(rewards + [self.lowest_reward] * self.faults)


async def run_all(
    runner: EpisodeRunner,
    tasks: Sequence[Task],
    temperature: float,
    on_done: Callable[[], None],
    overrides: EvalOverrides = NO_OVERRIDES,
) -> dict[str, list[ScoredSample]]:
    """One episode for each entry. The caller keeps the weights still meanwhile."""
    episodes, scored = [], defaultdict[str, list[ScoredSample]](list)
    async with asyncio.TaskGroup() as running:
        ahead = SandboxPrefetcher(runner, running)
        for task in tasks:
            episodes.append(await ahead.start(task, temperature, overrides=overrides))
            episodes[-1].add_done_callback(lambda _: on_done())
    for task, episode in zip(tasks, episodes, strict=True):
        scored[task.id] += filter(None, [episode.result()])
    return scored


def summary(sets: Sequence[HeldOutSet], scored: Mapping[str, Sequence[ScoredSample]]) -> Metrics:
    """The figures over all tasks, and those of each set and source. `scored` has the episodes by their task's id."""
    if not any(scored.values()):
        raise LongreinError("Every evaluation episode failed. The warnings above give the causes.")
    everything: list[_TaskResult] = []
    by_source = defaultdict[str, list[_TaskResult]](list)
    for held_out in sets:
        results = _results(held_out, scored)
        everything += results
        has_several_sources = len({task.source_name for task in held_out.tasks}) > 1
        for task, result in zip(held_out.tasks, results, strict=True):
            names = {held_out.name or task.source_name}
            if has_several_sources:
                names.add(task.source_name)
            for name in names - {""}:
                by_source[name].append(result)
    metrics = _figures(everything)
    for policy in {name for result in everything for episode in result.scored for name in episode.policy_rewards}:
        metrics[policy_key(policy, "eval/reward")] = fmean(result.mean_reward(policy) for result in everything)
    for name, results in by_source.items():
        metrics |= {source_key(name, key): value for key, value in _figures(results).items()}
    return metrics


def _results(held_out: HeldOutSet, scored: Mapping[str, Sequence[ScoredSample]]) -> list[_TaskResult]:
    # Rewards can lie below their verifier's stated range, as an environment's penalties do.
    lowest_seen = defaultdict[str, float](lambda: math.inf)
    for task in held_out.tasks:
        for episode in scored.get(task.id, ()):
            lowest_seen[task.source_name] = min(lowest_seen[task.source_name], episode.reward)
    results = []
    for task in held_out.tasks:
        episodes = scored.get(task.id, ())
        lowest_stated, _ = reward_range(task.verifier or getattr(task.env, "func", task.env))
        result = _TaskResult(
            scored=episodes,
            faults=held_out.samples - len(episodes),
            lowest_reward=min(lowest_stated, lowest_seen[task.source_name]),
            passed=sum(episode.reward >= held_out.pass_mark for episode in episodes),
        )
        results.append(result)
    return results


def _figures(results: Sequence[_TaskResult]) -> Metrics:
    metrics = averages("eval", [episode for result in results for episode in result.scored])
    if scored_means := [fmean(episode.reward for episode in result.scored) for result in results if result.scored]:
        metrics["eval/reward_scored"] = fmean(scored_means)
    metrics["eval/reward"] = fmean(result.mean_reward() for result in results)
    metrics["eval/tasks"] = len(results)
    metrics["eval/faults"] = sum(result.faults for result in results)
    samples = min(result.samples for result in results)
    for k in sorted({2**power for power in range(samples.bit_length())} | {samples}):
        chances = [_pass_at(k, result.samples, result.passed) for result in results]
        # An episode that a fault took might have passed, and the interval allows for that.
        best_chances = [_pass_at(k, result.samples, result.passed + result.faults) for result in results]
        metrics[f"eval/pass@{k}"] = fmean(chances)
        metrics[f"eval/pass@{k}_low"] = lower_bound(chances)
        metrics[f"eval/pass@{k}_high"] = upper_bound(best_chances)
    return metrics


def _pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of a task's episodes hold one that passed (Chen et al., arXiv:2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)
