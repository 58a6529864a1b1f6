"""One step of reinforcement learning: groups in, an optimizer step out."""

import math
from collections.abc import Callable, Sequence

import torch

from longrein.core.episodes import Episode, Group, Member, Outcome
from longrein.core.errors import LongreinError
from longrein.telemetry.metrics import Metrics
from longrein.trainer.backends.policy import Policy
from longrein.trainer.config import TrainerConfig
from longrein.trainer.packing import pack
from longrein.trainer.targets import Sample, Targets, samples_of
from longrein.trajectories.reader import Trajectories


def read_samples(stored: Trajectories, groups: Sequence[Group], config: TrainerConfig) -> list[Sample]:
    episodes = {member.episode: stored.episode(member.episode) for group in groups for member in group}
    trees = {episode_id: stored.tree(episode_id) for episode_id in episodes}
    advantages: dict[str, dict[int, float]] = {episode_id: {} for episode_id in episodes}
    for group in groups:
        outcomes = [_outcome(episodes[member.episode], member) for member in group]
        rewards = torch.tensor(list(map(Member.reward, group, outcomes)), dtype=torch.float64)
        for member, outcome, advantage in zip(group, outcomes, config.advantage(rewards).tolist(), strict=True):
            turns = range(len(trees[member.episode].turns))
            advantages[member.episode] |= {turn: advantage for turn in turns if member.covers(turn, outcome)}
    samples = [sample for episode_id, tree in trees.items() for sample in samples_of(tree, advantages[episode_id])]
    if not samples:
        raise LongreinError(
            "No turn of this step's episodes can be trained. A reply that the harness hung up on, or that a "
            "response_format constrained, is context only: check the harness's time-outs and settings."
        )
    return samples


def _outcome(episode: Episode | None, member: Member) -> Outcome:
    if episode is None or member.reward(episode.outcome) is None or episode.settings.evaluation:
        raise LongreinError(f"The episode {member.episode} is not a scored training episode.")
    return episode.outcome


def accumulate(policy: Policy, samples: Sequence[Sample], config: TrainerConfig) -> Metrics:
    """Adds the gradient of the loss, as a mean over every target of the step."""
    count = sum(len(sample.targets) for sample in samples)
    # A sample with no advantage has no gradient. One is still scored, so that every step measures the gap.
    useful = [sample for sample in samples if sample.targets.advantages.any()] or samples[:1]
    trees = pack(useful, config.micro_batch_tokens)
    logprobs = torch.cat(policy.forward_backward(trees, lambda *both: config.loss(*both).sum() / count))
    targets = Targets.join([tree.targets for tree in trees])
    gaps = (logprobs - targets.logprobs).abs()
    return {
        "train/loss": float(config.loss(logprobs, targets).sum() / count),
        "train/logprob_gap": float(gaps.mean()),
        "train/logprob_gap_max": float(gaps.max()),
        "train/sampled_tokens": count,
        "train/computed_tokens": sum(len(tree.tokens) for tree in trees),
    }


def train_step(
    policy: Policy, samples: Sequence[Sample], config: TrainerConfig, staleness_of: Callable[[int], int]
) -> Metrics:
    metrics = accumulate(policy, samples, config)
    norm = policy.optim_step()
    if not math.isfinite(norm):
        raise LongreinError(
            "The gradient is not finite, so the step was not taken. Lower trainer.learning_rate, and run the "
            "same command to go on from the last checkpoint."
        )
    versions, counts = torch.cat([sample.targets.versions for sample in samples]).unique(return_counts=True)
    staleness = torch.tensor([staleness_of(version) for version in versions.tolist()])
    return metrics | {
        "train/grad_norm": norm,
        "train/staleness_max": int(staleness.max()),
        "train/staleness_mean": float((staleness * counts).sum() / counts.sum()),
    }
