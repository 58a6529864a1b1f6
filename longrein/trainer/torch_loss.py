"""Running a loss that is written in torch on any backend.

The loss runs on the host's CPU, on a few numbers for each target. Only its derivatives cross to the backend.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from longrein.trainer.backends.base import TrainModel
from longrein.trainer.batch import Batch, BatchOutput, Cotangents, Float32s, Int64s
from longrein.trainer.targets import LossBatch, LossInputs
from longrein.types.errors import LongreinError

LossFunction = Callable[[Tensor, Tensor, LossInputs], Tensor]
"""The scores and entropies of some targets, to a scalar. The loss is the plain sum of these over micro-batches."""


def scores_of(forward: Callable[[Batch], BatchOutput], batch: LossBatch) -> Tensor:
    """Score each target with a model's `forward` or `forward_base`."""
    output = forward(batch.for_backend())
    _check_arrays("from forward", len(batch.targets), scores=output.scores)
    return torch.from_numpy(output.scores)


def accumulate_gradient(model: TrainModel, batch: LossBatch, loss: LossFunction) -> BatchOutput:
    """Add the gradient of the loss on this batch to what the model has accumulated."""
    times_given = np.zeros(len(batch.targets), np.int64)

    def loss_gradient(target_index: Int64s, score_values: Float32s, entropy_values: Float32s) -> Cotangents:
        count = len(target_index)
        _check_arrays(
            "to loss_gradient", count, target_index=target_index, scores=score_values, entropies=entropy_values
        )
        np.add.at(times_given, target_index, 1)
        scores = torch.tensor(score_values, requires_grad=True)
        entropies = torch.tensor(entropy_values, requires_grad=True)
        with torch.enable_grad():
            total = loss(scores, entropies, batch.targets[torch.tensor(target_index)])
        if total.requires_grad:
            total.backward()
        return Cotangents(
            scores=(torch.zeros_like(scores) if scores.grad is None else scores.grad).numpy(),
            entropies=None if entropies.grad is None else entropies.grad.numpy(),
        )

    output = model.forward_backward(batch.for_backend(), loss_gradient)
    _check_arrays("from forward_backward", len(batch.targets), scores=output.scores, entropies=output.entropies)
    if (times_given > 1).any():
        raise LongreinError(
            "The backend gave a target to loss_gradient more than once, so it would be trained twice. Pass each "
            "sample's own `target_index`, which counts through the whole batch."
        )
    return output


def loss_value(loss: LossFunction, output: BatchOutput, batch: LossBatch) -> float:
    """Compute the loss of the whole batch from the model's output on it."""
    return float(loss(torch.from_numpy(output.scores), torch.from_numpy(output.entropies), batch.targets))


def _check_arrays(where: str, count: int, **arrays: object) -> None:
    """Refuse a backend's arrays unless each has one value for each target. Any other shape would broadcast."""
    for name, array in arrays.items():
        if isinstance(array, np.ndarray) and array.shape == (count,):
            continue
        given = f"the shape {list(array.shape)}" if isinstance(array, np.ndarray) else f"a {type(array).__name__}"
        raise LongreinError(
            f"The backend must give `{name}` {where} as a NumPy array with the shape [{count}], which is one value "
            f"for each target, not {given}."
        )
