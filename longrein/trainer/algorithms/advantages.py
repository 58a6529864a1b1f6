"""Advantages: how much better each episode did than the others of its group."""

from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar

from longrein.core.plugins import Plugin

if TYPE_CHECKING:  # The controller reads these classes as config, and does not import torch.
    from torch import Tensor


class Advantage(Plugin):
    entry_points: ClassVar[str] = "longrein.advantages"
    default_kind: ClassVar[str] = "group-mean"

    @abstractmethod
    def __call__(self, rewards: "Tensor") -> "Tensor":
        """[episodes] rewards of one group to [episodes] advantages."""


class GroupMean(Advantage):
    """The reward less the group's mean, with no division by its spread (Dr. GRPO, arXiv:2503.20783)."""

    def __call__(self, rewards: "Tensor") -> "Tensor":
        shifted = rewards - rewards[0]  # So that equal rewards give exactly zero, whatever their rounding.
        return shifted - shifted.mean()
