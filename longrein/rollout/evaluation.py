"""Running held-out tasks, and what their rewards say."""

import asyncio
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from longrein.rollout.averages import averages
from longrein.rollout.config import NO_OVERRIDES, EvalOverrides
from longrein.rollout.groups import ScoredSample
from longrein.rollout.intervals import lower_bound, upper_bound
from longrein.rollout.prefetch import SandboxPrefetcher
from longrein.rollout.runner import EpisodeRunner
from longrein.tasks.task import Task
from longrein.tasks.verifiers import reward_range
from longrein.telemetry.metrics import Metrics, policy_key, source_key
from longrein.types.errors import LongreinError


@dataclass(frozen=True, kw_only=True)
class HeldOutSet:
    """Tasks that are evaluated together, with the settings that they are run and judged under."""

    name: str
    """The set's name in `[eval.sets]`. It is empty for `[eval.tasks]`."""
    tasks: Sequence[Task]
    samples: int
    """The number of episodes of each task."""
    temperature: float
    pass_mark: float
    """The lowest reward that counts as a pass."""
    overrides: EvalOverrides = NO_OVERRIDES


@dataclass(frozen=True, kw_only=True)
class _TaskResult:
    scored: Sequence[ScoredSample]
    faults: int
    """The number of its episodes that are left without a score."""
    lowest_reward: float
    """The reward that each of those counts as."""
    passed: int

    @property
    def samples(self) -> int:
        return len(self.scored) + self.faults

    def mean_reward(self, policy: str | None = None) -> float:
        """Return the mean of one policy's rewards, or else of the common ones."""
        rewards = [sample.reward_for(policy) if policy else sample.reward for sample in self.scored]
        return fmean(rewards + [self.lowest_reward] * self.faults)


async def run_all(
    runner: EpisodeRunner,
    tasks: Sequence[Task],
    temperature: float,
    on_done: Callable[[], None],
    overrides: EvalOverrides = NO_OVERRIDES,
) -> dict[str, list[ScoredSample]]:
    """Run one evaluation episode for each entry of `tasks`, and return the scored ones by their task's id.

    `on_done` is called as each episode ends. The caller keeps the weights still meanwhile.
    """
    episodes = []
    async with asyncio.TaskGroup() as task_group:
        prefetcher = SandboxPrefetcher(runner, task_group)
        for task in tasks:
            episode = await prefetcher.start(task, temperature=temperature, overrides=overrides)
            episode.add_done_callback(lambda _: on_done())
            episodes.append(episode)
    scored: dict[str, list[ScoredSample]] = {task.id: [] for task in tasks}
    for task, episode in zip(tasks, episodes, strict=True):
        sample = episode.result()
        if sample is not None:
            scored[task.id].append(sample)
    return scored


def summary(sets: Sequence[HeldOutSet], scored: Mapping[str, Sequence[ScoredSample]]) -> Metrics:
    """Compute the figures over all tasks, and those of each set, source and policy, from the samples by task id."""
    if not any(scored.values()):
        raise LongreinError("Every evaluation episode failed. The warnings above give the causes.")
    all_results: list[_TaskResult] = []
    by_name = defaultdict[str, list[_TaskResult]](list)
    for held_out in sets:
        results = _results(held_out, scored)
        all_results += results
        has_several_sources = len({task.source_name for task in held_out.tasks}) > 1
        for task, result in zip(held_out.tasks, results, strict=True):
            names = {held_out.name or task.source_name}
            if has_several_sources:
                names.add(task.source_name)
            for name in names - {""}:
                by_name[name].append(result)

    metrics = _figures(all_results)
    samples = [sample for result in all_results for sample in result.scored]
    for policy in {policy for sample in samples for policy in sample.outcome.policy_rewards}:
        metrics[policy_key(policy, "eval/reward")] = fmean(result.mean_reward(policy) for result in all_results)
    for name, results in by_name.items():
        for key, value in _figures(results).items():
            metrics[source_key(name, key)] = value
    return metrics


def _results(held_out: HeldOutSet, scored: Mapping[str, Sequence[ScoredSample]]) -> list[_TaskResult]:
    # Rewards can lie below their verifier's stated range, as an environment's penalties do.
    lowest_seen = defaultdict[str, float](lambda: math.inf)
    for task in held_out.tasks:
        for sample in scored.get(task.id, ()):
            lowest_seen[task.source_name] = min(lowest_seen[task.source_name], sample.reward)
    results = []
    for task in held_out.tasks:
        samples = scored.get(task.id, ())
        result = _TaskResult(
            scored=samples,
            faults=held_out.samples - len(samples),
            lowest_reward=min(_lowest_stated_reward(task), lowest_seen[task.source_name]),
            passed=sum(sample.reward >= held_out.pass_mark for sample in samples),
        )
        results.append(result)
    return results


def _lowest_stated_reward(task: Task) -> float:
    """Return the low end of the `reward_range` of the task's verifier, or else of its environment's class."""
    giver: object = task.verifier or task.env
    if isinstance(giver, functools.partial):
        giver = giver.func
    lowest, _ = reward_range(giver)
    return lowest


def _figures(results: Sequence[_TaskResult]) -> Metrics:
    metrics = averages("eval", [sample for result in results for sample in result.scored])
    scored_means = [fmean(sample.reward for sample in result.scored) for result in results if result.scored]
    if scored_means:
        metrics["eval/reward_scored"] = fmean(scored_means)
    metrics["eval/reward"] = fmean(result.mean_reward() for result in results)
    metrics["eval/tasks"] = len(results)
    metrics["eval/faults"] = sum(result.faults for result in results)
    samples = min(result.samples for result in results)
    powers_of_two = {2**power for power in range(samples.bit_length())}
    for k in sorted(powers_of_two | {samples}):
        chances = [_pass_at(k, result.samples, result.passed) for result in results]
        # An episode that a fault took might have passed, and the interval allows for that.
        best_chances = [_pass_at(k, result.samples, result.passed + result.faults) for result in results]
        metrics[f"eval/pass@{k}"] = fmean(chances)
        metrics[f"eval/pass@{k}_low"] = lower_bound(chances)
        metrics[f"eval/pass@{k}_high"] = upper_bound(best_chances)
    return metrics


def _pass_at(k: int, samples: int, passed: int) -> float:
    """Return the chance that k of a task's episodes hold one that passed (Chen et al., arXiv:2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)
