"""Policy losses, for each sampled token."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from longrein.config.plugins import Plugin

if TYPE_CHECKING:
    from torch import Tensor

    from longrein.trainer.targets import LossInputs


Share = Annotated[float, Field(gt=0, le=1)]


class Loss(Plugin):
    entry_points: ClassVar[str] = "longrein.losses"
    default_kind: ClassVar[str] = "dppo"
    needs_advantage: ClassVar[bool] = True
    """Whether a target with no advantage has no gradient, so that the trainer may leave it out."""

    @abstractmethod
    def __call__(self, logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
        """[targets] logprobs under the weights being trained to [targets] losses.

        It gets any part of an update at a time, so each loss may depend only on its own target.
        """

    def survey(self, logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
        """Sees the whole update first, and gives the [targets] `marks`. To define it costs a forward pass."""
        raise NotImplementedError

    @property
    def surveys(self) -> bool:
        return type(self).survey is not Loss.survey


class DPPO(Loss):
    """A token drops out once its probability has moved too far the way its advantage pushes (arXiv:2602.04879)."""

    divergence: Literal["tv", "kl"] = "tv"
    delta: Share = 0.2

    @model_validator(mode="before")
    @classmethod
    def _delta_for_kl(cls, table: Any) -> Any:
        return {"delta": 0.05} | table if isinstance(table, dict) and table.get("divergence") == "kl" else table

    def __call__(self, logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
        p, q = logprobs.detach().exp(), targets.anchors.exp()
        distance = (p - q).abs()
        if self.divergence == "kl":
            distance = q * (targets.anchors - logprobs.detach()) + (1 - q) * ((1 - q + 1e-8) / (1 - p + 1e-8)).log()
        dropped = ((p - q) * targets.advantages > 0) & (distance > self.delta)
        return -ratio(logprobs, targets.anchors) * targets.advantages * ~dropped


class _Clipping(Loss):
    clip_low: Share = 0.2
    clip_high: PositiveFloat = 0.2

    def _clipped(self, ratios: "Tensor", advantages: "Tensor") -> "Tensor":
        return -(ratios * advantages).minimum(ratios.clamp(1 - self.clip_low, 1 + self.clip_high) * advantages)


class PPO(_Clipping):
    """arXiv:1707.06347."""

    dual_clip: float | None = Field(None, gt=1)
    """With a negative advantage, a ratio above this has no gradient (arXiv:1912.09729)."""

    def __call__(self, logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
        losses = self._clipped(ratio(logprobs, targets.anchors), targets.advantages)
        return losses if self.dual_clip is None else losses.minimum(self.dual_clip * targets.advantages.abs())


class GSPO(_Clipping):
    """Clips one ratio for the whole episode: the geometric mean of its tokens' (arXiv:2507.18071)."""

    clip_low: Share = 3e-4
    clip_high: PositiveFloat = 4e-4

    def survey(self, logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
        return targets.episode_mean(logprobs - targets.anchors)

    def __call__(self, logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
        return self._clipped((logprobs - logprobs.detach() + targets.marks).clamp(max=10).exp(), targets.advantages)


class CISPO(Loss):
    """Bounds each token's weight, and takes no token's gradient away (arXiv:2506.13585)."""

    low: float = Field(0.0, ge=0, le=1)
    high: float = Field(5.0, ge=1)

    def __call__(self, logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
        return -ratio(logprobs.detach(), targets.anchors).clamp(self.low, self.high) * targets.advantages * logprobs


class SAPO(Loss):
    """A smooth gate in place of the clip (arXiv:2511.20347)."""

    tau_positive: PositiveFloat = 1.0
    tau_negative: PositiveFloat = 1.05

    def __call__(self, logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
        tau = self.tau_negative + (self.tau_positive - self.tau_negative) * (targets.advantages > 0)
        return -targets.advantages * 4 / tau * (tau * (ratio(logprobs, targets.anchors) - 1)).sigmoid()


class ClipCov(_Clipping):
    """PPO without a random few of the tokens that lower the entropy most (arXiv:2505.22617)."""

    share: Share = 2e-4
    low: float = 1.0
    high: float = 5.0

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be below high")
        return self

    def survey(self, logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
        covariances, ratios = _covariances(logprobs, targets), ratio(logprobs, targets.anchors)
        unclipped = self._clipped(ratios, targets.advantages) <= -ratios * targets.advantages
        eligible = unclipped & (self.low < covariances) & (covariances < self.high)
        return eligible & _largest(logprobs.new_empty(len(logprobs)).uniform_() + eligible, self.share)

    def __call__(self, logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
        return self._clipped(ratio(logprobs, targets.anchors), targets.advantages) * ~targets.marks


class KLCov(Loss):
    """No clip, and the tokens that lower the entropy most pay for moving (arXiv:2505.22617)."""

    needs_advantage: ClassVar[bool] = False

    share: Share = 2e-4
    coefficient: PositiveFloat = 1.0

    def survey(self, logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
        return _largest(_covariances(logprobs, targets), self.share)

    def __call__(self, logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
        # Where a token has not moved, rounding alone would give the penalty its sign.
        moved = (logprobs - targets.anchors).abs().clamp(min=1e-4)
        return -ratio(logprobs, targets.anchors) * targets.advantages + self.coefficient * moved * targets.marks


def value_loss(values: "Tensor", targets: "LossInputs", clip: float) -> "Tensor":
    """The critic's, which gains nothing by moving further than `clip` in one step."""
    held = values.clamp(targets.values - clip, targets.values + clip)
    return (values - targets.returns).square().maximum((held - targets.returns).square()) / 2


def ratio(logprobs: "Tensor", against: "Tensor") -> "Tensor":
    return (logprobs - against).clamp(-20, 20).exp()


def _covariances(logprobs: "Tensor", targets: "LossInputs") -> "Tensor":
    return (targets.advantages - targets.advantages.mean()) * (logprobs - logprobs.mean())


def _largest(values: "Tensor", share: float) -> "Tensor":
    """A mask of that share of them, and of one at least. Identical rollouts tie but for rounding: the first wins."""
    order = values.round(decimals=4).argsort(descending=True, stable=True)
    return order.argsort() < max(1, int(share * len(values)))
