"""Tinker's datums as a batch, and its built-in losses. Each is a plain sum over the targets."""

import math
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
from longrein.types.turns import common_prefix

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
    """Each datum's logprobs, and the loss."""
    data, name, settings, backward = request.data, request.loss_fn, request.loss_fn_config, request.backward

    def loss(logprobs: Tensor, _: Tensor, targets: LossInputs) -> Tensor:
        return (targets.weights * LOSSES[name].per_target(logprobs, targets, settings)).sum()

    batch, places = batch_of(data)
    output = policy.forward(batch.for_backend()) if name == "gspo" or not backward else None
    if name == "gspo" and output is not None:  # The marks go from the mask to each datum's mean log ratio under it.
        targets, mask = batch.targets, batch.targets.marks
        moved = targets.episode_sum(mask * (torch.from_numpy(output.scores) - targets.anchors)) / targets.episode_sum(
            mask
        ).clamp(min=1)
        batch = replace(batch, targets=replace(targets, marks=moved))
    if backward or output is None:
        output = accumulate_gradient(policy, batch, loss)
    return LossResult(
        logprobs=[output.scores[each] for each in places],
        loss=loss_value(loss, output, batch),
    )


def batch_of(data: Sequence[Datum]) -> tuple[LossBatch, list[NDArray[np.int64]]]:
    """Also gives, in the shape of each datum's targets, where their logprobs will be.

    A client gets a prompt's logprobs too. Where those take no part in the loss, datums with one prompt share them.
    """
    rows = [_columns(datum, number) for number, datum in enumerate(data)]
    samples, kept, places, count, before = [], [], {}, 0, None
    for number in sorted(range(len(data)), key=lambda number: rows[number]["key"].tobytes()):
        row, shape = rows[number], data[number].targets.shape
        own, place = np.ones(len(row["tokens"]), bool), np.empty(len(row["tokens"]), np.int64)
        if before is not None:
            shared = common_prefix(row["key"].ravel(), rows[before]["key"].ravel()) // row["key"].shape[1]
            own[:shared] = (row["weights"][:shared] != 0) | (row["marks"][:shared] != 0)
            place[:shared] = places[before].ravel()[:shared]
        place[own] = np.arange(count, count := count + int(own.sum()))
        samples.append(Sample(ids=data[number].ids, positions=row["positions"][own], target_index=place[own]))
        kept.append({name: column[own] for name, column in row.items() if name not in ("key", "positions")})
        places[number], before = place.reshape(shape), number
    columns = {name: torch.from_numpy(np.concatenate([each[name] for each in kept])) for name in kept[0]}
    return LossBatch(samples, LossInputs(**columns, temperatures=torch.ones(count))), [
        places[n] for n in range(len(data))
    ]


def _columns(datum: Datum, number: int) -> dict[str, NDArray[Any]]:
    """A value for each target. Two targets have one logprob if their keys, and all the keys before, are the same."""
    tokens, inputs = datum.targets.ravel(), {name: values.ravel() for name, values in datum.inputs.items()}
    positions = np.arange(len(datum.ids)).repeat(math.prod(datum.targets.shape[1:]))
    anchors, advantages = (inputs.get(name, np.zeros(len(tokens), np.float32)) for name in ("logprobs", "advantages"))
    sampled = (anchors != 0) | (advantages != 0)  # Clients pad a prompt with zeros.
    weights = sampled if "advantages" in inputs else inputs.get("weights", np.ones(len(tokens)))
    return {
        "key": np.stack([positions, datum.ids[positions], tokens], 1).astype("<i4"),
        "positions": positions,
        "tokens": tokens.astype(np.int64),
        "episodes": np.full(len(tokens), number),
        "weights": weights.astype(np.float32),
        "anchors": anchors,
        "advantages": advantages,
        "marks": (inputs.get(_MASK, sampled) != 0).astype(np.float32),
    }
