"""Reductions, as a weight for each target. The loss is then a sum, which no way of cutting it up can change."""

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

Reduction = Literal["token-mean", "sequence-mean", "constant-length", "task-mean"]


def loss_weights(reduction: Reduction, episodes: "Tensor", groups: "Tensor", max_length: int) -> "Tensor":
    """[targets] weights, given the [targets] episode and group of each."""
    if reduction == "constant-length":
        return (episodes * 0 + 1) / (len(episodes.unique()) * max_length)
    pools = {"token-mean": episodes * 0, "sequence-mean": episodes, "task-mean": groups}[reduction]
    return (pools.bincount()[pools] * len(pools.unique())).reciprocal()
