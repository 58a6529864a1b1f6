"""Tinker's datums as a batch, and its built-in losses. Each is a plain sum over the targets."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longrein.tinker.protocol import ComputeLoss, Datum, LossResult
from longrein.trainer.algorithms.losses import CISPO, GSPO, PPO, ratio
from longrein.trainer.backends.base import TrainModel
from longrein.trainer.batch import Sample
from longrein.trainer.targets import LossBatch, LossInputs
from longrein.trainer.torch_loss import accumulate_gradient, loss_value
from longrein.types.turns import Ids, common_prefix

LossConfig = Mapping[str, float]
"""A request's `loss_fn_config`, with its defaults filled in."""
CLIP_LOW = "clip_low_threshold"
CLIP_HIGH = "clip_high_threshold"
_MASK = "sequence_ratio_mask"


@dataclass(frozen=True, kw_only=True)
class TinkerLoss:
    """One of Tinker's `loss_fn`s, and what a request may give it."""

    per_target: Callable[[Tensor, LossInputs, LossConfig], Tensor]
    defaults: LossConfig = field(default_factory=dict)
    """Every key of its `loss_fn_config`. The clip thresholds bound the ratio itself, not its distance from 1."""
    required_inputs: tuple[str, ...] = ("logprobs", "advantages")
    """The `loss_fn_inputs` that a datum must have, besides `target_tokens`."""
    optional_inputs: tuple[str, ...] = ()
    takes_several_targets: bool = False
    """Whether a position may predict several tokens, as in top-k distillation."""


def _cross_entropy(logprobs: Tensor, targets: LossInputs, config: LossConfig) -> Tensor:
    return -logprobs


def _importance_sampling(logprobs: Tensor, targets: LossInputs, config: LossConfig) -> Tensor:
    return -ratio(logprobs, targets.anchors) * targets.advantages


# Tinker allows thresholds that `[trainer.loss]` refuses, such as exactly 1, so these three skip its validation.
def _ppo(logprobs: Tensor, targets: LossInputs, config: LossConfig) -> Tensor:
    return PPO.model_construct(clip_low=1 - config[CLIP_LOW], clip_high=config[CLIP_HIGH] - 1)(logprobs, targets)


def _gspo(logprobs: Tensor, targets: LossInputs, config: LossConfig) -> Tensor:
    return GSPO.model_construct(clip_low=1 - config[CLIP_LOW], clip_high=config[CLIP_HIGH] - 1)(logprobs, targets)


def _cispo(logprobs: Tensor, targets: LossInputs, config: LossConfig) -> Tensor:
    return CISPO.model_construct(low=config[CLIP_LOW], high=config[CLIP_HIGH])(logprobs, targets)


def _dro(logprobs: Tensor, targets: LossInputs, config: LossConfig) -> Tensor:
    """Return the loss of direct reward optimization (arXiv:2405.19107)."""
    return config["beta"] / 2 * (logprobs - targets.anchors).square() - logprobs * targets.advantages


LOSSES = {
    "cross_entropy": TinkerLoss(
        per_target=_cross_entropy, required_inputs=(), optional_inputs=("weights",), takes_several_targets=True
    ),
    "importance_sampling": TinkerLoss(per_target=_importance_sampling),
    "ppo": TinkerLoss(per_target=_ppo, defaults={CLIP_LOW: 0.8, CLIP_HIGH: 1.2}),
    "cispo": TinkerLoss(per_target=_cispo, defaults={CLIP_LOW: 0.0, CLIP_HIGH: 4.0}),
    "dro": TinkerLoss(per_target=_dro, defaults={"beta": 0.05}),
    "gspo": TinkerLoss(per_target=_gspo, defaults={CLIP_LOW: 1 - 3e-4, CLIP_HIGH: 1 + 4e-4}, optional_inputs=(_MASK,)),
}


def run_loss(policy: TrainModel, request: ComputeLoss) -> LossResult:
    """Compute each datum's logprobs and the loss. Unless the request is forward only, accumulate its gradient."""
    per_target = LOSSES[request.loss_fn].per_target

    def loss(logprobs: Tensor, _: Tensor, targets: LossInputs) -> Tensor:
        return (targets.weights * per_target(logprobs, targets, request.loss_fn_config)).sum()

    batch, target_indices = batch_of(request.data)
    output = None
    if request.loss_fn == "gspo":  # An episode's ratio needs all its logprobs before any gradient.
        output = policy.forward(batch.for_backend())
        batch = _with_sequence_ratios(batch, torch.from_numpy(output.scores))
    if request.backward:
        output = accumulate_gradient(policy, batch, loss)
    elif output is None:
        output = policy.forward(batch.for_backend())
    logprobs = [output.scores[target_index] for target_index in target_indices]
    return LossResult(logprobs=logprobs, loss=loss_value(loss, output, batch))


def _with_sequence_ratios(batch: LossBatch, logprobs: Tensor) -> LossBatch:
    """Replace the mask in `marks` with what GSPO expects there: each datum's mean log ratio under that mask."""
    targets = batch.targets
    mask = targets.marks
    sums = targets.episode_sum(mask * (logprobs - targets.anchors))
    counts = targets.episode_sum(mask).clamp(min=1)
    return replace(batch, targets=replace(targets, marks=sums / counts))


@dataclass(frozen=True, kw_only=True)
class _FlatDatum:
    """A datum's targets in one dimension, however many each position has."""

    positions: NDArray[np.int64]
    """[targets] The position that predicts each."""
    keys: Ids
    """[targets, 3] The position, its token and the target. Targets have one logprob if all keys so far are equal."""
    loss_inputs: dict[str, NDArray[Any]]
    """The [targets] fields of `LossInputs`."""

    @property
    def in_loss(self) -> NDArray[np.bool_]:
        """[targets] Whether each has any part in the loss."""
        return self.loss_inputs["weights"].astype(np.bool_) | self.loss_inputs["marks"].astype(np.bool_)


def batch_of(data: Sequence[Datum]) -> tuple[LossBatch, list[NDArray[np.int64]]]:
    """Make a batch. Also return where each datum's logprobs will be in its output, in the shape of its targets.

    A client gets the logprobs of its prompts too. Where those have no part in the loss, datums with the same prompt
    share one target for each, so that the head computes it once.
    """
    flat = [_flatten(datum, index) for index, datum in enumerate(data)]
    samples = []
    columns: defaultdict[str, list[NDArray[Any]]] = defaultdict(list)
    target_indices: dict[int, NDArray[np.int64]] = {}
    target_count = 0
    previous = None
    # In this order, a datum shares its longest prefix with the one before it.
    for index in sorted(range(len(data)), key=lambda index: flat[index].keys.tobytes()):
        datum = flat[index]
        is_new = np.ones(len(datum.positions), bool)
        target_index = np.empty(len(datum.positions), np.int64)
        if previous is not None:
            shared = common_prefix(datum.keys.ravel(), flat[previous].keys.ravel()) // datum.keys.shape[1]
            is_new[:shared] = datum.in_loss[:shared]
            target_index[:shared] = target_indices[previous][:shared]
        new_count = int(is_new.sum())
        target_index[is_new] = np.arange(target_count, target_count + new_count)
        target_count += new_count

        samples.append(
            Sample(ids=data[index].ids, positions=datum.positions[is_new], target_index=target_index[is_new])
        )
        for name, values in datum.loss_inputs.items():
            columns[name].append(values[is_new])
        target_indices[index] = target_index
        previous = index

    tensors = {name: torch.from_numpy(np.concatenate(parts)) for name, parts in columns.items()}
    batch = LossBatch(samples, LossInputs(**tensors, temperatures=torch.ones(target_count)))
    return batch, [target_indices[index].reshape(datum.targets.shape) for index, datum in enumerate(data)]


def _flatten(datum: Datum, index: int) -> _FlatDatum:
    tokens = datum.targets.ravel()
    inputs = {name: values.ravel() for name, values in datum.inputs.items()}
    targets_per_position = math.prod(datum.targets.shape[1:])
    positions = np.arange(len(datum.ids)).repeat(targets_per_position)

    zeros = np.zeros(len(tokens), np.float32)
    old_logprobs = inputs.get("logprobs", zeros)
    advantages = inputs.get("advantages", zeros)
    was_sampled = (old_logprobs != 0) | (advantages != 0)  # Clients pad a prompt with zeros.
    weights = was_sampled if "advantages" in inputs else inputs.get("weights", np.ones(len(tokens)))
    return _FlatDatum(
        positions=positions,
        keys=np.stack([positions, datum.ids[positions], tokens], 1).astype("<i4"),
        loss_inputs={
            "tokens": tokens.astype(np.int64),
            "episodes": np.full(len(tokens), index),
            "weights": weights.astype(np.float32),
            "anchors": old_logprobs,
            "advantages": advantages,
            "marks": (inputs.get(_MASK, was_sampled) != 0).astype(np.float32),
        },
    )
