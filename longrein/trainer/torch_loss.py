"""Running a loss that is written in torch on any backend.

The loss runs on the host's CPU, on a few numbers for each target. Only its derivatives cross to the backend.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from longrein.trainer.backends.base import TrainModel
from longrein.trainer.batch import Batch, BatchOutput, Cotangents, Float32s, Int64s
from longrein.trainer.targets import LossBatch, LossInputs

LossFunction = Callable[[Tensor, Tensor, LossInputs], Tensor]
"""The scores and entropies of some targets, to a scalar. The loss is the plain sum of these over micro-batches."""


def scores_of(forward: Callable[[Batch], BatchOutput], batch: LossBatch) -> Tensor:
    """Score each target with a model's `forward` or `forward_base`."""
    return torch.from_numpy(forward(batch.for_backend()).scores)


def accumulate_gradient(model: TrainModel, batch: LossBatch, loss: LossFunction) -> BatchOutput:
    """Add the gradient of the loss on this batch to what the model has accumulated."""

    def loss_gradient(target_index: Int64s, score_values: Float32s, entropy_values: Float32s) -> Cotangents:
        scores = torch.tensor(score_values, requires_grad=True)
        entropies = torch.tensor(entropy_values, requires_grad=True)
        with torch.enable_grad():
            total = loss(scores, entropies, batch.targets[torch.tensor(target_index)])
        total.backward()
        return Cotangents(
            scores=(torch.zeros_like(scores) if scores.grad is None else scores.grad).numpy(),
            entropies=None if entropies.grad is None else entropies.grad.numpy(),
        )

    return model.forward_backward(batch.for_backend(), loss_gradient)


def loss_value(loss: LossFunction, output: BatchOutput, batch: LossBatch) -> float:
    """Compute the loss of the whole batch from the model's output on it."""
    return float(loss(torch.from_numpy(output.scores), torch.from_numpy(output.entropies), batch.targets))
