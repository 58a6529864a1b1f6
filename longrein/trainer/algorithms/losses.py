"""Policy losses, for each sampled token."""

from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from longrein.core.plugins import Plugin

if TYPE_CHECKING:  # The controller reads these classes as config, and does not import torch.
    from torch import Tensor

    from longrein.trainer.targets import Targets


class Loss(Plugin):
    entry_points: ClassVar[str] = "longrein.losses"
    default_kind: ClassVar[str] = "dppo"

    @abstractmethod
    def __call__(self, logprobs: "Tensor", targets: "Targets") -> "Tensor":
        """[targets] logprobs under the weights being trained to [targets] losses.

        A target whose advantage is zero must have no gradient, as the trainer may leave it out.
        """


class DPPO(Loss):
    """An importance-weighted policy gradient against the sampler's own logprobs (arXiv:2602.04879).

    A token drops out once its probability has moved more than `delta` the way its advantage pushes.
    """

    delta: float = Field(0.2, gt=0, le=1)

    def __call__(self, logprobs: "Tensor", targets: "Targets") -> "Tensor":
        moved = logprobs.detach().exp() - targets.logprobs.exp()
        inside = moved * targets.advantages.sign() <= self.delta
        ratio = (logprobs - targets.logprobs).clamp(max=20).exp()
        return -ratio * targets.advantages * inside
