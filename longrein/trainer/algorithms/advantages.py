"""Advantages: how much better each sampled token did than was to be expected.

In the formulas, R is an episode's total reward, r_t is the reward on its target t, and A is the advantage. To whiten
is to subtract the mean and divide by the standard deviation, both taken over all the targets of the step.
"""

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
    """The rewards of a whole step, from which a `TokenAdvantage` works out advantages.

    A target is a token that is trained. An episode's targets lie together, in the order in which they were sampled.
    Any KL or length penalty has been subtracted already. Rewards are float64, and indices are int64 and count from 0.
    """

    tokens: "Tensor"
    """[targets] The reward on each target. What was not placed on a turn or a token is on its episode's last."""
    totals: "Tensor"
    """[episodes] The whole reward of each episode."""
    groups: "Tensor"
    """[episodes] The index of each episode's group, which holds the rollouts of one task."""
    episodes: "Tensor"
    """[targets] The index of each target's episode, so `totals[episodes]` spreads the totals over the targets."""
    turns: "Tensor"
    """[targets] The index of each target's turn, among its episode's trained turns."""
    values: "Tensor | None" = None
    """[targets] The critic's estimates, or None without a critic."""

    def to_go(self, values: "Tensor", discount: float = 1.0) -> "Tensor":
        """Sum [targets] values from each target to the end of its episode: G_t = sum_k discount^k * values_{t+k}.

        Only targets count as steps, so a tool's output adds no discount.
        """
        sums = values.clone()
        longest_episode = int(self.episodes.bincount().max())
        # A parallel scan: each sum covers `span` targets, and each round doubles that.
        span = 1
        while span < longest_episode:
            same_episode = self.episodes[span:] == self.episodes[:-span]
            sums[:-span] += discount**span * sums[span:] * same_episode
            span *= 2
        return sums


class TokenAdvantage(Plugin):
    """An advantage estimator that may give each token its own advantage.

    It is called once in a step, with the rewards of all groups. Subclass it to use rewards that were placed on turns
    or tokens, or statistics of the whole step. Otherwise `Advantage` is simpler.
    """

    entry_points: ClassVar[str] = "longrein.advantages"
    default_kind: ClassVar[str] = "group-mean"

    @abstractmethod
    def per_token(self, rewards: Rewards) -> "Tensor":
        """Return the [targets] advantages of a step."""


class Advantage(TokenAdvantage):
    """An advantage estimator that compares the episodes of one group.

    It is called once for each group, which has at least two episodes. All of an episode's tokens get its advantage.
    """

    @abstractmethod
    def __call__(self, rewards: "Tensor") -> "Tensor":
        """Turn the [episodes] total rewards of one group into [episodes] advantages."""

    def per_token(self, rewards: Rewards) -> "Tensor":
        """Give each target the advantage of its episode within its group."""
        advantages = rewards.totals.clone()
        for group in rewards.groups.unique():
            in_group = rewards.groups == group
            advantages[in_group] = self(rewards.totals[in_group]).double()
        return advantages[rewards.episodes]


class GroupMean(Advantage):
    """The advantage of Dr. GRPO, which does not divide by the group's spread (arXiv:2503.20783)."""

    def __call__(self, rewards: "Tensor") -> "Tensor":
        """Return A = R - mean(R)."""
        return _centered(rewards)


class GRPO(Advantage):
    """The advantage of group relative policy optimization (arXiv:2402.03300)."""

    def __call__(self, rewards: "Tensor") -> "Tensor":
        """Return A = (R - mean(R)) / (std(R) + 1e-6), with the sample standard deviation."""
        return _centered(rewards) / (rewards.std() + 1e-6)


class RLOO(Advantage):
    """REINFORCE leave-one-out, whose baseline is the mean reward of the group's other episodes (arXiv:2402.14740)."""

    def __call__(self, rewards: "Tensor") -> "Tensor":
        """Return A = (R - mean(R)) * n / (n - 1), for a group of n."""
        return _centered(rewards) * len(rewards) / (len(rewards) - 1)


class ReinforceBaseline(GroupMean):
    """REINFORCE++ with the group's mean as its baseline (arXiv:2501.03262)."""

    def per_token(self, rewards: Rewards) -> "Tensor":
        """Return A = whiten(R - mean(R))."""
        return _whitened(super().per_token(rewards))


class Reinforce(TokenAdvantage):
    """REINFORCE++, which has no baseline but the mean of the whole step (arXiv:2501.03262)."""

    gamma: Discount = 1.0
    """The discount for each sampled token."""

    def per_token(self, rewards: Rewards) -> "Tensor":
        """Return A_t = whiten(sum_k gamma^k * r_{t+k})."""
        return _whitened(rewards.to_go(rewards.tokens, self.gamma))


class TurnMean(TokenAdvantage):
    """The reward to go, with a baseline for each turn of each group."""

    def per_token(self, rewards: Rewards) -> "Tensor":
        """Return A_t = G_t - b, where b is the group's mean reward to go at the start of the same turn."""
        to_go = rewards.to_go(rewards.tokens)
        # Targets with the same group and the same turn have one label, and share a baseline.
        labels = rewards.groups[rewards.episodes] * (rewards.turns.max() + 1) + rewards.turns
        starts_turn = (rewards.turns != rewards.turns.roll(1)) | (rewards.episodes != rewards.episodes.roll(1))
        starts_turn[0] = True
        baselines = labels[starts_turn].bincount(to_go[starts_turn]) / labels[starts_turn].bincount()
        return to_go - baselines[labels]


class GAE(TokenAdvantage):
    """Generalized advantage estimation, against a critic V that learns beside the policy (arXiv:1506.02438).

    With delta_t = r_t + gamma * V_{t+1} - V_t, the estimate is GAE_t = sum_k (gamma * lam)^k * delta_{t+k}. V is 0
    after an episode's last target.
    """

    gamma: Discount = 1.0
    """The discount for each sampled token."""
    lam: Discount = 1.0
    """Lambda. At 1 the estimate is the reward to go less V. Lower values trust the critic more."""

    def per_token(self, rewards: Rewards) -> "Tensor":
        """Return A_t = whiten(GAE_t)."""
        return _whitened(self._gae(rewards))

    def returns(self, rewards: Rewards) -> "Tensor":
        """Return the [targets] values that the critic is trained toward: GAE_t + V_t."""
        assert rewards.values is not None
        return self._gae(rewards) + rewards.values

    def _gae(self, rewards: Rewards) -> "Tensor":
        assert rewards.values is not None
        episode_continues = rewards.episodes.roll(-1) == rewards.episodes
        episode_continues[-1] = False
        next_values = rewards.values.roll(-1) * episode_continues
        deltas = rewards.tokens + self.gamma * next_values - rewards.values
        return rewards.to_go(deltas, self.gamma * self.lam)


class Zero(TokenAdvantage):
    """An estimator that ignores rewards, for learning from a teacher alone."""

    def per_token(self, rewards: Rewards) -> "Tensor":
        """Return A = 0."""
        return rewards.tokens.new_zeros(len(rewards.tokens))


def _centered(values: "Tensor") -> "Tensor":
    shifted = values - values[0]  # Equal values then give exactly zero, however their mean is rounded.
    return shifted - shifted.mean()


def _whitened(values: "Tensor") -> "Tensor":
    centered = _centered(values)
    variance = centered.square().sum() / max(len(values) - 1, 1)
    return centered * (variance + 1e-8).rsqrt()
