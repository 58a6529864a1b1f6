"""Signs in a run's metrics that it is not learning as well as it could."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, get_args

from longrein.telemetry.metrics import Metrics
from longrein.types.errors import EpisodeStage

_LARGE_GAP = 0.1
"""A logprob gap that is worth a warning by itself."""
_NOISE_GAP = 0.01
"""A logprob gap that rounding can explain, so that growth below it means nothing."""
_GROUP_RELATIVE_ADVANTAGES = ("group-mean", "grpo", "rloo", "reinforce++-baseline", "turn-mean")
"""The advantages that come only from the differences within a group."""


@dataclass(frozen=True, kw_only=True)
class TrainingWarning:
    """One sign, with what to do about it."""

    kind: str
    """A fixed name for the sign, for programs that read `--json`."""
    finding: str
    fix: str


@dataclass(frozen=True, kw_only=True)
class _MetricHistory:
    """One policy's metrics, and its stored config. `total` and `mean` are over the recent steps."""

    steps: Sequence[Metrics]
    recent: Sequence[Metrics]
    config: Mapping[str, Any]

    def total(self, key: str) -> float:
        return sum(line.get(key, 0) for line in self.recent)

    def mean(self, key: str) -> float:
        return self.total(key) / len(self.recent)

    @property
    def online(self) -> bool:
        return "online" in self.config

    @property
    def groups(self) -> float:
        """The number of groups that the recent steps trained on."""
        groups_per_step: int = self.config.get("rollout", {}).get("groups_per_step", 0)
        return self.total("train/groups") or len(self.recent) * groups_per_step


def training_warnings(
    steps: Sequence[Metrics], recent: Sequence[Metrics], config: Mapping[str, Any]
) -> Iterator[TrainingWarning]:
    """Look for each sign in the `recent` steps. Trends are taken over all `steps`."""
    history = _MetricHistory(steps=steps, recent=recent, config=config)
    for check in (_equal_rewards, _truncation, _limits, _logprob_gap, _dropped_long, _branching, _faults):
        warning = check(history)
        if warning is not None:
            yield warning


def _equal_rewards(history: _MetricHistory) -> TrainingWarning | None:
    advantage = history.config.get("trainer", {}).get("advantage", {}).get("kind")
    if not history.groups or advantage not in _GROUP_RELATIVE_ADVANTAGES:
        return None
    sampled_groups = history.groups + history.total("train/dropped_equal")
    share = 1 - history.total("train/groups_with_signal") / sampled_groups
    if share <= 0.5:
        return None
    fix = "Use tasks that the model solves only some of the time, give partial credit, or raise rollout.group_size."
    if not history.online and "train/dropped_equal" not in history.recent[-1]:
        fix += " trainer.dynamic_sampling draws others in their place."
    finding = (
        f"In {share:.0%} of the groups all rewards are equal, so they teach nothing. The mean reward is "
        f"{history.mean('train/reward'):.2f}."
    )
    return TrainingWarning(kind="equal_rewards", finding=finding, fix=fix)


def _truncation(history: _MetricHistory) -> TrainingWarning | None:
    share = history.mean("train/truncated")
    if share <= 0.1:
        return None
    return TrainingWarning(
        kind="truncation",
        finding=f"{share:.0%} of the episodes have a reply that was cut short.",
        fix="Raise rollout.max_tokens or the harness's own limit, or keep such episodes out of the loss with "
        "trainer.overlong.drop_truncated.",
    )


def _limits(history: _MetricHistory) -> TrainingWarning | None:
    share = history.mean("train/hit_limit")
    if share <= 0.25:
        return None
    return TrainingWarning(
        kind="limits",
        finding=f"{share:.0%} of the episodes end at a limit on time, memory, disk, turns or context.",
        fix="`longrein view` shows how they ended. Raise rollout.timeout or rollout.max_turns if those are too tight.",
    )


def _logprob_gap(history: _MetricHistory) -> TrainingWarning | None:
    gaps = [line["train/logprob_gap"] for line in history.steps if "train/logprob_gap" in line]
    if not gaps or not history.config.get("rollout"):  # A replay has no rollout, and is off policy by its nature.
        return None
    if len(gaps) > 1:
        gaps = gaps[1:]  # Nothing in the first step is stale.
    width = max(1, min(len(history.recent), len(gaps) // 3))
    early = fmean(gaps[:width])
    late = fmean(gaps[-width:])
    has_doubled = late > 2 * early
    is_growing = has_doubled and len(gaps) >= 6 and late > _NOISE_GAP
    if late <= _LARGE_GAP and not is_growing:
        return None
    trend = f"has grown from {early:.3f} to {late:.3f}" if has_doubled else f"is {late:.3f}"
    return TrainingWarning(
        kind="logprob_gap",
        finding=f"The gap between the sampler's and the trainer's logprobs {trend}, so updates are far off policy.",
        fix="Lower trainer.learning_rate or rollout.max_staleness, or add one of the trainer.corrections.",
    )


def _dropped_long(history: _MetricHistory) -> TrainingWarning | None:
    if history.online:
        unit = "rewards"
        trained = history.total("train/episodes")
        fix = "Raise rollout.max_staleness."
    else:
        unit = "groups"
        trained = history.groups
        fix = 'Raise rollout.max_staleness, or set rollout.on_stale = "wait".'
    dropped = history.total("train/dropped_stale")
    if not history.groups or dropped <= 0.05 * trained:
        return None
    finding = (
        f"{dropped:.0f} {unit} were dropped as too stale in {len(history.recent)} steps. Those are the longest "
        "episodes, so the model never learns from them."
    )
    return TrainingWarning(kind="dropped_long", finding=finding, fix=fix)


def _branching(history: _MetricHistory) -> TrainingWarning | None:
    branches = history.mean("train/branches")
    if branches <= 2:
        return None
    return TrainingWarning(
        kind="branching",
        finding=f"An episode parts into {branches:.1f} sequences, as its history is rewritten.",
        fix='`longrein audit` counts the causes. history = "sampled" undoes those in the model\'s own turns.',
    )


def _faults(history: _MetricHistory) -> TrainingWarning | None:
    faults = history.total("train/faults")
    episodes = history.total("train/episodes")
    if episodes == 0 or faults <= 0.05 * episodes:
        return None
    by_stage = {stage: history.total(f"faults/{stage}") for stage in get_args(EpisodeStage)}
    worst_stage = max(by_stage, key=lambda stage: by_stage[stage])
    finding = f"{faults:.0f} tries failed beside {episodes:.0f} that were scored"
    if by_stage[worst_stage]:
        finding += f", {by_stage[worst_stage]:.0f} of them in the stage {worst_stage!r}"
    return TrainingWarning(
        kind="faults", finding=f"{finding}.", fix="`longrein view` lists the failed episodes with their causes."
    )
