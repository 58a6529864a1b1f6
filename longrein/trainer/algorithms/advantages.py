"""Advantages: how much better each sampled token did than was to be expected."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field

from longrein.config.plugins import Plugin

if TYPE_CHECKING:
    from torch import Tensor

Discount = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class Rewards:
    """Of a whole step. An episode's targets are together, in the order in which they were sampled."""

    tokens: "Tensor"  # [targets]: the reward that came with each
    totals: "Tensor"  # [episodes]
    groups: "Tensor"  # [episodes]: the group of each
    episodes: "Tensor"  # [targets]: the episode of each
    turns: "Tensor"  # [targets]: which of its episode's trained turns each is in, from 0
    values: "Tensor | None" = None  # [targets]: the critic's

    def to_go(self, values: "Tensor", discount: float = 1.0) -> "Tensor":
        """[targets]: the discounted sum from each to the end of its episode. Tool output takes no time."""
        sums, reach, longest = values.clone(), 1, int(self.episodes.bincount().max())
        while reach < longest:  # Each round doubles how far ahead every sum has looked.
            same = self.episodes[reach:] == self.episodes[:-reach]
            sums[:-reach] += discount**reach * sums[reach:] * same
            reach *= 2
        return sums


class TokenAdvantage(Plugin):
    entry_points: ClassVar[str] = "longrein.advantages"
    default_kind: ClassVar[str] = "group-mean"

    @abstractmethod
    def per_token(self, rewards: Rewards) -> "Tensor":
        """[targets] advantages."""


class Advantage(TokenAdvantage):
    """One for each episode, which all its tokens get."""

    @abstractmethod
    def __call__(self, rewards: "Tensor") -> "Tensor":
        """[episodes] rewards of one group to [episodes] advantages."""

    def per_token(self, rewards: Rewards) -> "Tensor":
        advantages = rewards.totals.clone()
        for group in rewards.groups.unique():
            advantages[rewards.groups == group] = self(rewards.totals[rewards.groups == group]).double()
        return advantages[rewards.episodes]


class GroupMean(Advantage):
    """The reward less the group's mean, with no division by its spread (Dr. GRPO, arXiv:2503.20783)."""

    def __call__(self, rewards: "Tensor") -> "Tensor":
        return _centred(rewards)


class GRPO(Advantage):
    """arXiv:2402.03300."""

    def __call__(self, rewards: "Tensor") -> "Tensor":
        return _centred(rewards) / (rewards.std() + 1e-6)


class RLOO(Advantage):
    """The reward less the mean of the others (arXiv:2402.14740)."""

    def __call__(self, rewards: "Tensor") -> "Tensor":
        return _centred(rewards) * len(rewards) / (len(rewards) - 1)


class ReinforceBaseline(GroupMean):
    """REINFORCE++ with the group's mean as its baseline (arXiv:2501.03262)."""

    def per_token(self, rewards: Rewards) -> "Tensor":
        return _whitened(super().per_token(rewards))


class Reinforce(TokenAdvantage):
    """REINFORCE++: the reward to go, whitened over the step (arXiv:2501.03262)."""

    gamma: Discount = 1.0

    def per_token(self, rewards: Rewards) -> "Tensor":
        return _whitened(rewards.to_go(rewards.tokens, self.gamma))


class TurnMean(TokenAdvantage):
    """The reward to go, less the mean of what the group's episodes had to go at the start of the same turn."""

    def per_token(self, rewards: Rewards) -> "Tensor":
        to_go = rewards.to_go(rewards.tokens)
        peers = rewards.groups[rewards.episodes] * (rewards.turns.max() + 1) + rewards.turns
        opens = (rewards.turns != rewards.turns.roll(1)) | (rewards.episodes != rewards.episodes.roll(1))
        opens[0] = True
        means = peers[opens].bincount(to_go[opens]) / peers[opens].bincount()
        return to_go - means[peers]


class GAE(TokenAdvantage):
    """Against a critic, which learns beside the policy (arXiv:1506.02438)."""

    gamma: Discount = 1.0
    lam: Discount = 1.0

    def per_token(self, rewards: Rewards) -> "Tensor":
        return _whitened(self._surprises(rewards))

    def returns(self, rewards: Rewards) -> "Tensor":
        assert rewards.values is not None
        return self._surprises(rewards) + rewards.values

    def _surprises(self, rewards: Rewards) -> "Tensor":
        assert rewards.values is not None
        following = rewards.values.roll(-1) * (rewards.episodes.roll(-1) == rewards.episodes)
        following[-1] = 0
        return rewards.to_go(rewards.tokens + self.gamma * following - rewards.values, self.gamma * self.lam)


class Zero(TokenAdvantage):
    """For learning from a teacher alone."""

    def per_token(self, rewards: Rewards) -> "Tensor":
        return rewards.tokens * 0


def _centred(values: "Tensor") -> "Tensor":
    shifted = values - values[0]  # So that equal values give exactly zero, whatever their rounding.
    return shifted - shifted.mean()


def _whitened(values: "Tensor") -> "Tensor":
    centred = _centred(values)
    return centred * (centred.square().sum() / max(len(values) - 1, 1) + 1e-8).rsqrt()
