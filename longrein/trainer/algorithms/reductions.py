"""Reductions: how the losses of an update's tokens become one number. verl calls this `loss_agg_mode`.

A reduction is a weight for each target. The loss is then a sum, which is the same however the update is cut into
micro-batches and divided among ranks.
"""

from typing import TYPE_CHECKING, Literal, assert_never

if TYPE_CHECKING:
    from torch import Tensor

Reduction = Literal["token-mean", "sequence-mean", "constant-length", "task-mean"]


def loss_weights(reduction: Reduction, episodes: "Tensor", groups: "Tensor", max_length: int) -> "Tensor":
    """Return an update's [targets] weights, given the [targets] index of each target's episode and group."""
    match reduction:
        case "token-mean":
            return _mean_of_means(episodes.new_zeros(len(episodes)))
        case "sequence-mean":
            return _mean_of_means(episodes)
        case "task-mean":
            return _mean_of_means(groups)
        case "constant-length":  # Dr. GRPO (arXiv:2503.20783).
            return episodes.new_ones(len(episodes)) / (len(episodes.unique()) * max_length)
        case _:
            assert_never(reduction)


def _mean_of_means(labels: "Tensor") -> "Tensor":
    """Return the weights that average over the targets of each label, and then over the labels."""
    targets_with_label = labels.bincount()[labels]
    return (targets_with_label * len(labels.unique())).reciprocal()
