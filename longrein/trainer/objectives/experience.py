"""Stored episodes as a batch, with each reward on the token that earned it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from longrein.trainer.algorithms.advantages import Rewards
from longrein.trainer.batch import Sample
from longrein.trainer.targets import LossBatch, LossInputs
from longrein.trajectories.reader import Trajectories
from longrein.trajectories.tree import TokenTree
from longrein.types.episodes import Group, Outcome, SampleRef
from longrein.types.errors import LongreinError
from longrein.types.turns import DEFAULT_POLICY, Turn


@dataclass(frozen=True, kw_only=True)
class LoadedEpisode:
    """An episode's turns, and the rewards that count for the policy that is trained."""

    tree: TokenTree
    outcome: Outcome


LoadedEpisodes = Mapping[str, LoadedEpisode]
"""A step's episodes, by their ids."""


@dataclass(frozen=True, kw_only=True)
class Experience:
    """All that a step trains on, as tensors.

    Each `SampleRef` of a group counts as one episode here, though in online training it may be a single turn.
    """

    batch: LossBatch
    rewards: Rewards
    versions: Tensor
    """[targets]: the weight version that sampled each."""
    truncated: Tensor
    """[episodes]: whether a limit on tokens cut one of its replies short."""


@dataclass(frozen=True, kw_only=True)
class _TrainedEpisode:
    """One episode of a group, with the turns that its reward is for."""

    ref: SampleRef
    group_index: int
    outcome: Outcome
    turns: list[Turn]


def load_episodes(stored: Trajectories, groups: Sequence[Group], policy: str | None = None) -> LoadedEpisodes:
    """Read the episodes of a step's groups, each with the outcome that the policy sees."""
    episodes: dict[str, LoadedEpisode] = {}
    for group in groups:
        for ref in group:
            record = stored.episode(ref.episode)
            if record is None or ref.reward(record.outcome) is None or record.settings.evaluation:
                raise LongreinError(f"The episode {ref.episode} is not a scored training episode.")
            if record.id not in episodes:
                tree = stored.tree(record.id)
                outcome = tree.outcome_for(policy or DEFAULT_POLICY, record.outcome)
                episodes[record.id] = LoadedEpisode(tree=tree, outcome=outcome)
    return episodes


def groups_with(policy: str | None, episodes: LoadedEpisodes, groups: Sequence[Group]) -> list[Group]:
    """Keep the episodes in which the policy has a turn to train, and the groups that still have two.

    Among several policies, an episode without such a turn says nothing about this one, and so is no part of its
    baseline. If `policy` is None there is only one, which has earned every reward, so all episodes are kept. One that
    ran out of time in its first reply has no turn to train, but the others of its group must still gain over it.
    """
    if policy is None:
        return list(groups)
    kept_groups = []
    for group in groups:
        kept = tuple(ref for ref in group if _trained_turns(ref, episodes[ref.episode], policy))
        if len(kept) > 1:
            kept_groups.append(kept)
    return kept_groups


def experience_of(
    episodes: LoadedEpisodes, groups: Sequence[Group], *, policy: str | None = None, routed: bool = False
) -> Experience:
    """Make one target of each token that the policy sampled freely, or that any did if `policy` is None.

    With `routed`, the samples carry the experts that the engine chose.
    """
    trained = []
    for group_index, group in enumerate(groups):
        for ref in group:
            episode = episodes[ref.episode]
            own_turns = _trained_turns(ref, episode, policy)
            trained.append(_TrainedEpisode(ref=ref, group_index=group_index, outcome=episode.outcome, turns=own_turns))
    turns = [turn for episode in trained for turn in episode.turns]
    if not turns:
        raise LongreinError(
            "No turn of this step's episodes can be trained. A reply that the harness hung up on, or that a "
            "response_format constrained, is context only: check the harness's time-outs and settings."
        )
    lengths = [turn.free_length for turn in turns]

    def per_target(per_turn: Sequence[float]) -> Tensor:
        return torch.tensor(per_turn).repeat_interleave(torch.tensor(lengths))

    targets = LossInputs(
        tokens=torch.from_numpy(np.concatenate([turn.sampled[: turn.free_length] for turn in turns])).long(),
        temperatures=per_target([float(turn.sampling.temperature) for turn in turns]),
        episodes=per_target([index for index, episode in enumerate(trained) for _ in episode.turns]),
        logprobs=torch.from_numpy(np.concatenate([turn.logprobs[: turn.free_length] for turn in turns])).float(),
    )
    rewards = Rewards(
        tokens=torch.cat([_token_rewards(episode) for episode in trained]),
        totals=torch.tensor([episode.ref.reward(episode.outcome) for episode in trained], dtype=torch.float64),
        groups=torch.tensor([episode.group_index for episode in trained]),
        episodes=targets.episodes,
        turns=per_target([index for episode in trained for index in range(len(episode.turns))]),
    )

    target_index = dict(zip(turns, torch.arange(sum(lengths)).split(lengths), strict=True))
    experts_width = _routed_experts_width(turns) if routed else None
    samples = []
    for episode in episodes.values():
        samples += _samples(episode.tree, target_index, experts_width)
    return Experience(
        batch=LossBatch(samples, targets),
        rewards=rewards,
        versions=torch.from_numpy(np.concatenate([turn.versions[: turn.free_length] for turn in turns])),
        truncated=torch.tensor([any(turn.finish_reason == "length" for turn in episode.turns) for episode in trained]),
    )


def _trained_turns(ref: SampleRef, episode: LoadedEpisode, policy: str | None) -> list[Turn]:
    turns = episode.tree.turns_of(policy)
    return [turn for turn in turns if turn.trainable and turn.free_length and ref.covers(turn.number, episode.outcome)]


def _routed_experts_width(turns: Sequence[Turn]) -> int:
    """Return how many experts the engine recorded for each token, over all layers."""
    width: int = max(turn.routed_experts.shape[1] for turn in turns)
    if width == 0:
        raise LongreinError(
            "trainer.experts.replay is on, and these episodes have no record of their experts. They need an SGLang "
            "that was started with --enable-return-routed-experts."
        )
    return width


def _samples(tree: TokenTree, target_index: Mapping[Turn, Tensor], experts_width: int | None) -> list[Sample]:
    """Make a sample of each branch that has a trained turn. `target_index` says where a turn's targets are."""
    samples = []
    for branch in tree.branches():
        turns = [turn for turn in branch if turn in target_index]
        if not turns:
            continue
        # A turn's first target is predicted by the last token of its prompt.
        positions = torch.cat([torch.arange(turn.free_length) + turn.prompt_length - 1 for turn in turns])
        context = tree.model_input(turns[-1]).between(0, int(positions[-1]) + 1)
        routed_experts = tree.routed_experts(turns, experts_width) if experts_width else None
        index = torch.cat([target_index[turn] for turn in turns])
        samples.append(
            Sample(
                ids=context.ids,
                positions=positions.numpy(),
                target_index=index.numpy(),
                routed_experts=routed_experts,
                media=context.media,
            )
        )
    return samples


def _token_rewards(episode: _TrainedEpisode) -> Tensor:
    """Spread an episode's reward over its targets. What was not placed on a turn or a token comes at the end."""
    turn_of_target = torch.tensor([turn.number for turn in episode.turns for _ in range(turn.free_length)])
    rewards = torch.zeros(len(turn_of_target), dtype=torch.float64)
    if not episode.turns:
        return rewards
    if episode.ref.turn == "all":
        for turn_number, reward in episode.outcome.turn_rewards.items():
            # On a turn that is not trained, it goes to the last token that was sampled before.
            targets_so_far = int((turn_of_target <= turn_number).sum())
            rewards[max(0, targets_so_far - 1)] += reward
    for turn_number, values in episode.outcome.token_rewards.items():
        in_turn = turn_of_target == turn_number
        if in_turn.any():
            # What is on tokens that a schema bound goes to the last one before them.
            last = int(in_turn.sum()) - 1
            rewards[in_turn] += torch.tensor([*values[:last], sum(values[last:])], dtype=torch.float64)
    rewards[-1] += (episode.ref.reward(episode.outcome) or 0) - rewards.sum()
    return rewards
