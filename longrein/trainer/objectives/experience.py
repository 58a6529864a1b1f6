"""Stored episodes as a batch, with each reward on the token that earned it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from longrein.trainer.algorithms.advantages import Rewards
from longrein.trainer.targets import Batch, LossInputs, Sample
from longrein.trajectories.reader import Trajectories
from longrein.trajectories.tree import TokenTree
from longrein.types.episodes import Group, Outcome, SampleRef
from longrein.types.errors import LongreinError
from longrein.types.turns import DEFAULT_POLICY, Turn

Played = Mapping[str, tuple[TokenTree, Outcome]]
"""By episode id."""


@dataclass(frozen=True)
class Experience:
    """A group's member counts as an episode here, though in online training it may be a single turn."""

    batch: Batch
    rewards: Rewards
    versions: Tensor  # [targets]
    truncated: Tensor  # [episodes]: whether a limit on tokens cut one of its replies short


def read_played(stored: Trajectories, groups: Sequence[Group], policy: str | None = None) -> Played:
    """With the rewards that count for the policy."""
    played = {}
    for member in (member for group in groups for member in group):
        episode = stored.episode(member.episode)
        if episode is None or member.reward(episode.outcome) is None or episode.settings.evaluation:
            raise LongreinError(f"The episode {member.episode} is not a scored training episode.")
        if episode.id not in played:
            tree = stored.tree(episode.id)
            played[episode.id] = (tree, tree.outcome_for(policy or DEFAULT_POLICY, episode.outcome))
    return played


def groups_with(policy: str, played: Played, groups: Sequence[Group]) -> list[Group]:
    """An episode in which a policy had no turn says nothing about it, and so is no part of its baseline."""
    own = [tuple(each for each in group if _trained_turns(each, *played[each.episode], policy)) for group in groups]
    return [group for group in own if len(group) > 1]


def experience_of(
    played: Played, groups: Sequence[Group], *, policy: str | None = None, routed: bool = False
) -> Experience:
    """With a `policy`, of its turns alone. With `routed`, the samples have the experts that the engine chose."""
    members = [member for group in groups for member in group]
    owned = [_trained_turns(member, *played[member.episode], policy) for member in members]
    if not (turns := [turn for each in owned for turn in each]):
        raise LongreinError(
            "No turn of this step's episodes can be trained. A reply that the harness hung up on, or that a "
            "response_format constrained, is context only: check the harness's time-outs and settings."
        )
    if not (width := max(turn.routes.shape[1] for turn in turns) if routed else 0) and routed:
        raise LongreinError(
            "trainer.experts.replay is on, and these episodes have no record of their experts. They need an SGLang "
            "that was started with --enable-return-routed-experts."
        )
    lengths = torch.tensor([turn.free_length for turn in turns])
    places = dict(zip(turns, torch.arange(int(lengths.sum())).split(lengths.tolist()), strict=True))

    def by_turn(values: Sequence[float]) -> Tensor:
        return torch.tensor(values).repeat_interleave(lengths)

    targets = LossInputs(
        tokens=torch.from_numpy(np.concatenate([turn.sampled[: turn.free_length] for turn in turns])).long(),
        temperatures=by_turn([float(turn.sampling.temperature) for turn in turns]),
        episodes=by_turn([index for index, each in enumerate(owned) for _ in each]),
        logprobs=torch.from_numpy(np.concatenate([turn.logprobs[: turn.free_length] for turn in turns])).float(),
    )
    outcomes = [played[member.episode][1] for member in members]
    rewards = Rewards(
        tokens=torch.cat(list(map(_token_rewards, members, outcomes, owned))),
        totals=torch.tensor(list(map(SampleRef.reward, members, outcomes)), dtype=torch.float64),
        groups=torch.tensor([index for index, group in enumerate(groups) for _ in group]),
        episodes=targets.episodes,
        turns=by_turn([index for each in owned for index in range(len(each))]),
    )
    return Experience(
        Batch([sample for tree, _ in played.values() for sample in _samples(tree, places, width)], targets),
        rewards,
        torch.from_numpy(np.concatenate([turn.versions[: turn.free_length] for turn in turns])),
        torch.tensor([any(turn.finish_reason == "length" for turn in each) for each in owned]),
    )


def _trained_turns(member: SampleRef, tree: TokenTree, outcome: Outcome, policy: str | None) -> list[Turn]:
    turns = tree.turns_of(policy)
    return [turn for turn in turns if turn.trainable and turn.free_length and member.covers(turn.number, outcome)]


def _samples(tree: TokenTree, places: Mapping[Turn, Tensor], width: int) -> list[Sample]:
    samples = []
    for branch in tree.branches():
        if trained := [turn for turn in branch if turn in places]:
            positions = torch.cat([torch.arange(turn.free_length) + turn.prompt_length - 1 for turn in trained])
            own, routes = torch.cat([places[t] for t in trained]), tree.routes(trained, width) if width else None
            samples.append(Sample(tree.ids(trained[-1])[: int(positions[-1]) + 1], positions, own, routes))
    return samples


def _token_rewards(member: SampleRef, outcome: Outcome, turns: list[Turn]) -> Tensor:
    """They add up to the member's reward. What was not placed on a turn or a token comes at the end."""
    numbers = torch.tensor([turn.number for turn in turns for _ in range(turn.free_length)], dtype=torch.long)
    rewards = torch.zeros(len(numbers), dtype=torch.float64)
    if not turns:
        return rewards
    for number, reward in outcome.turn_rewards.items() if member.turn == "all" else ():
        # On a turn that is not trained, it goes to the last token that was sampled before.
        rewards[max(0, int((numbers <= number).sum()) - 1)] += reward
    for number, values in outcome.token_rewards.items():
        if (own := numbers == number).any():
            count = int(own.sum())  # What is on tokens that a schema bound goes to the last one before them.
            rewards[own] += torch.tensor([*values[: count - 1], sum(values[count - 1 :])], dtype=torch.float64)
    rewards[-1] += (member.reward(outcome) or 0) - rewards.sum()
    return rewards
