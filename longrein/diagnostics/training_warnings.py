"""Signs in a run's metrics that it is not learning as well as it could."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, get_args

from longrein.telemetry.metrics import Metrics
from longrein.types.errors import EpisodeStage

_LARGE_GAP, _NOISE_GAP = 0.1, 0.01
_BY_GROUP = ("group-mean", "grpo", "rloo", "reinforce++-baseline", "turn-mean")
"""The advantages that come only from the differences within a group."""


@dataclass(frozen=True)
class TrainingWarning:
    kind: str
    finding: str
    fix: str


def training_warnings(
    steps: Sequence[Metrics], recent: Sequence[Metrics], config: Mapping[str, Any]
) -> Iterator[TrainingWarning]:
    def total(key: str) -> float:
        return sum(line.get(key, 0) for line in recent)

    def mean(key: str) -> float:
        return total(key) / len(recent)

    rollout = config.get("rollout", {})
    groups = total("train/groups") or len(recent) * rollout.get("groups_per_step", 0)
    by_group = config.get("trainer", {}).get("advantage", {}).get("kind") in _BY_GROUP
    may_draw = "online" not in config and "train/dropped_equal" not in recent[-1]
    if (
        groups
        and by_group
        and (equal := 1 - total("train/groups_with_signal") / (groups + total("train/dropped_equal"))) > 0.5
    ):
        yield TrainingWarning(
            "equal_rewards",
            f"In {equal:.0%} of the groups all rewards are equal, so they teach nothing. The mean reward is "
            f"{mean('train/reward'):.2f}.",
            "Use tasks that the model solves only some of the time, give partial credit, or raise rollout.group_size."
            + " trainer.dynamic_sampling draws others in their place." * may_draw,
        )
    if mean("train/truncated") > 0.1:
        yield TrainingWarning(
            "truncation",
            f"{mean('train/truncated'):.0%} of the episodes have a reply that was cut short.",
            "Raise rollout.max_tokens or the harness's own limit, or keep such episodes out of the loss with "
            "trainer.overlong.drop_truncated.",
        )
    if mean("train/hit_limit") > 0.25:
        yield TrainingWarning(
            "limits",
            f"{mean('train/hit_limit'):.0%} of the episodes end at a limit on time, memory, disk, turns or context.",
            "`longrein view` shows how they ended. Raise rollout.timeout or rollout.max_turns if those are too tight.",
        )
    if rollout:  # A replay is off policy by its nature.
        yield from _gap([line["train/logprob_gap"] for line in steps if "train/logprob_gap" in line], len(recent))
    if groups and (dropped := total("train/dropped_stale")) > 0.05 * (
        total("train/episodes") if "online" in config else groups
    ):
        yield TrainingWarning(
            "dropped_long",
            f"{dropped:.0f} {'rewards' if 'online' in config else 'groups'} were dropped as too stale in "
            f"{len(recent)} steps. Those are the longest episodes, so the model never learns from them.",
            "Raise rollout.max_staleness" + ("." if "online" in config else ', or set rollout.on_stale = "wait".'),
        )
    if mean("train/branches") > 2:
        yield TrainingWarning(
            "branching",
            f"An episode parts into {mean('train/branches'):.1f} sequences, as its history is rewritten.",
            '`longrein audit` counts the causes. history = "sampled" undoes those in the model\'s own turns.',
        )
    if total("train/faults") > 0.05 * total("train/episodes") > 0:
        stage = max(get_args(EpisodeStage), key=lambda each: total(f"faults/{each}"))
        where = f", {count:.0f} of them in the stage {stage!r}" if (count := total(f"faults/{stage}")) else ""
        yield TrainingWarning(
            "faults",
            f"{total('train/faults'):.0f} tries failed beside {total('train/episodes'):.0f} that were scored{where}.",
            "`longrein view` lists the failed episodes with their causes.",
        )


def _gap(gaps: list[float], recent: int) -> Iterator[TrainingWarning]:
    """The first step is left out, as nothing in it is stale."""
    if not (gaps := gaps[1:] or gaps):
        return
    width = max(1, min(recent, len(gaps) // 3))
    early, late = fmean(gaps[:width]), fmean(gaps[-width:])
    if late > _LARGE_GAP or (len(gaps) >= 6 and late > max(2 * early, _NOISE_GAP)):
        how = f"has grown from {early:.3f} to {late:.3f}" if late > 2 * early else f"is {late:.3f}"
        yield TrainingWarning(
            "logprob_gap",
            f"The gap between the sampler's and the trainer's logprobs {how}, so updates are far off policy.",
            "Lower trainer.learning_rate or rollout.max_staleness, or add one of the trainer.corrections.",
        )
