"""Policy losses, each of which gives one value for each sampled token.

In the formulas, p is a token's probability under the weights being trained, q is its probability under the old policy
(`targets.anchors`), r = p / q is their ratio, and A is its advantage. sg(x) is x with no gradient.
"""

from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from longrein.config.plugins import Plugin

if TYPE_CHECKING:
    from torch import Tensor

    from longrein.trainer.targets import LossInputs


Share = Annotated[float, Field(gt=0, le=1)]


class Loss(Plugin):
    """A policy loss: what the trainer minimizes for each token.

    The loss is called once for each micro-batch, and an episode may be split among several. So it must not average
    over tokens, and a token's loss may depend only on that token. The trainer applies corrections, the KL penalty, the
    entropy bonus and the reduction afterward. A loss that needs a statistic of the whole update defines `survey`.
    """

    entry_points: ClassVar[str] = "longrein.losses"
    default_kind: ClassVar[str] = "dppo"
    needs_advantage: ClassVar[bool] = True
    """Whether a target whose advantage is 0 has no gradient, so that the trainer may leave it out."""

    @abstractmethod
    def __call__(self, logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
        """Return [targets] losses. `logprobs` is [targets] log p, and carries the gradient."""

    def survey(self, logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
        """Precompute a [targets] tensor from the whole update. The loss gets its slice as `targets.marks`.

        It runs before each optimizer update, with the present weights' `logprobs` and no gradient. Defining it costs
        a forward pass.
        """
        raise NotImplementedError

    @property
    def surveys(self) -> bool:
        """Whether this loss defines `survey`."""
        return type(self).survey is not Loss.survey


class DPPO(Loss):
    """Divergence PPO, whose trust region bounds a token's change of probability, not its ratio (arXiv:2602.04879)."""

    divergence: Literal["tv", "kl"] = "tv"
    """How a change is measured: as |p - q|, or as the KL divergence between the coins q and p."""
    delta: Share = 0.2
    """The divergence past which a token is dropped. With `kl`, the default is 0.05."""

    @model_validator(mode="before")
    @classmethod
    def _default_delta_for_kl(cls, table: Any) -> Any:
        if isinstance(table, dict) and table.get("divergence") == "kl":
            return {"delta": 0.05} | table
        return table

    def __call__(self, logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
        """Return -r * A, or 0 where p has already moved by more than `delta` in the direction that A pushes."""
        p = logprobs.detach().exp()
        q = targets.anchors.exp()
        if self.divergence == "kl":
            divergence = q * (targets.anchors - logprobs.detach()) + (1 - q) * ((1 - q + 1e-8) / (1 - p + 1e-8)).log()
        else:
            divergence = (p - q).abs()
        moved_with_advantage = (p - q) * targets.advantages > 0
        dropped = moved_with_advantage & (divergence > self.delta)
        return -ratio(logprobs, targets.anchors) * targets.advantages * ~dropped


class _ClippedLoss(Loss):
    """A loss that is built on PPO's clipped surrogate."""

    clip_low: Share = 0.2
    """The ratio is clipped from below at 1 - clip_low."""
    clip_high: PositiveFloat = 0.2
    """The ratio is clipped from above at 1 + clip_high."""

    def _surrogate(self, ratios: "Tensor", advantages: "Tensor") -> "Tensor":
        clipped = ratios.clamp(1 - self.clip_low, 1 + self.clip_high)
        return -(ratios * advantages).minimum(clipped * advantages)


class PPO(_ClippedLoss):
    """The clipped surrogate of proximal policy optimization (arXiv:1707.06347)."""

    dual_clip: float | None = Field(None, gt=1)
    """With a negative advantage, a ratio above this has no gradient (arXiv:1912.09729)."""

    def __call__(self, logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
        """Return -min(r * A, clip(r) * A), and at most dual_clip * |A|."""
        losses = self._surrogate(ratio(logprobs, targets.anchors), targets.advantages)
        if self.dual_clip is None:
            return losses
        return losses.minimum(self.dual_clip * targets.advantages.abs())


class GSPO(_ClippedLoss):
    """Group sequence policy optimization, which clips one ratio s for a whole episode (arXiv:2507.18071)."""

    clip_low: Share = 3e-4
    """The episode's ratio is clipped from below at 1 - clip_low."""
    clip_high: PositiveFloat = 4e-4
    """The episode's ratio is clipped from above at 1 + clip_high."""

    def survey(self, logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
        """Return log s: the mean of log r over each target's episode."""
        return targets.episode_mean(logprobs - targets.anchors)

    def __call__(self, logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
        """Return PPO's loss at the ratio sg(s) * p / sg(p), which has the episode's value and the token's gradient."""
        log_ratios = logprobs - logprobs.detach() + targets.marks
        return self._surrogate(log_ratios.clamp(max=10).exp(), targets.advantages)


class CISPO(Loss):
    """Clipped importance sampling, which bounds each token's weight and drops no token (arXiv:2506.13585)."""

    low: float = Field(0.0, ge=0, le=1)
    """The smallest weight."""
    high: float = Field(5.0, ge=1)
    """The largest weight."""

    def __call__(self, logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
        """Return -sg(clip(r, low, high)) * A * log p."""
        weights = ratio(logprobs.detach(), targets.anchors).clamp(self.low, self.high)
        return -weights * targets.advantages * logprobs


class SAPO(Loss):
    """Soft adaptive policy optimization, which has a smooth gate in place of the clip (arXiv:2511.20347)."""

    tau_positive: PositiveFloat = 1.0
    """The gate's steepness tau for a positive advantage."""
    tau_negative: PositiveFloat = 1.05
    """The gate's steepness tau for a negative advantage."""

    def __call__(self, logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
        """Return -A * 4 / tau * sigmoid(tau * (r - 1))."""
        tau = targets.advantages.new_full(targets.advantages.shape, self.tau_negative)
        tau[targets.advantages > 0] = self.tau_positive
        gate = (tau * (ratio(logprobs, targets.anchors) - 1)).sigmoid()
        return -targets.advantages * 4 / tau * gate


class ClipCov(_ClippedLoss):
    """PPO without a random few of the tokens that lower the entropy most (arXiv:2505.22617).

    Those are the tokens with a high covariance (A - mean(A)) * (log p - mean(log p)).
    """

    share: Share = 2e-4
    """The share of an update's tokens that is dropped, if so many are eligible."""
    low: float = 1.0
    """A token is eligible only if its covariance is above this."""
    high: float = 5.0
    """A token is eligible only if its covariance is below this."""

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be below high")
        return self

    def survey(self, logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
        """Choose the tokens to drop, among those that are eligible and not clipped already."""
        covariances = _covariances(logprobs, targets)
        ratios = ratio(logprobs, targets.anchors)
        unclipped = self._surrogate(ratios, targets.advantages) <= -ratios * targets.advantages
        eligible = unclipped & (self.low < covariances) & (covariances < self.high)
        # Adding 1 to their random priorities ranks the eligible tokens above all the others.
        priorities = logprobs.new_empty(len(logprobs)).uniform_() + eligible
        return eligible & _top_share(priorities, self.share)

    def __call__(self, logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
        """Return PPO's loss, or 0 for the chosen tokens."""
        return self._surrogate(ratio(logprobs, targets.anchors), targets.advantages) * ~targets.marks


class KLCov(Loss):
    """An unclipped loss, with a KL penalty on the tokens that lower the entropy most (arXiv:2505.22617).

    Those are the tokens with the highest covariance (A - mean(A)) * (log p - mean(log p)).
    """

    needs_advantage: ClassVar[bool] = False

    share: Share = 2e-4
    """The share of an update's tokens that is penalized."""
    coefficient: PositiveFloat = 1.0
    """The penalty's weight."""

    def survey(self, logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
        """Choose the tokens to penalize."""
        return _top_share(_covariances(logprobs, targets), self.share)

    def __call__(self, logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
        """Return -r * A, plus coefficient * |log r| for the chosen tokens."""
        # Without the clamp, rounding alone would give the gradient its sign where a token has not moved.
        penalties = (logprobs - targets.anchors).abs().clamp(min=1e-4)
        return -ratio(logprobs, targets.anchors) * targets.advantages + self.coefficient * penalties * targets.marks


def value_loss(values: "Tensor", targets: "LossInputs", clip: float) -> "Tensor":
    """Return the critic's [targets] losses: max((V - return)^2, (clipped V - return)^2) / 2.

    V is clipped to within `clip` of its value before the step, so it gains nothing by moving further.
    """
    clipped = values.clamp(targets.values - clip, targets.values + clip)
    return (values - targets.returns).square().maximum((clipped - targets.returns).square()) / 2


def ratio(logprobs: "Tensor", old_logprobs: "Tensor") -> "Tensor":
    """Return the importance ratio exp(logprobs - old_logprobs), bounded so that it cannot overflow."""
    return (logprobs - old_logprobs).clamp(-20, 20).exp()


def _covariances(logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
    return (targets.advantages - targets.advantages.mean()) * (logprobs - logprobs.mean())


def _top_share(values: "Tensor", share: float) -> "Tensor":
    """Return a mask of the largest `share` of the values, and of at least one."""
    # Identical rollouts differ only by rounding errors, which depend on the layout. Rounded, they tie: the first wins.
    order = values.round(decimals=4).argsort(descending=True, stable=True)
    ranks = order.argsort()
    return ranks < max(1, int(share * len(values)))
