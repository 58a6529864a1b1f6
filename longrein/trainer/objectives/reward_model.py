"""Reward modeling: scoring a chosen chat above a rejected one."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from typing_extensions import override

from longrein.telemetry.metrics import Metrics
from longrein.trainer.objectives.base import Objective, ObjectiveContext
from longrein.trainer.objectives.examples import batch_of_examples
from longrein.trainer.objectives.tally import StepTally
from longrein.trainer.protocol import Example, StepReport
from longrein.trainer.targets import LossBatch
from longrein.trainer.torch_loss import accumulate_gradient, scores_of


class RewardModelObjective(Objective[list[Example]]):
    """The Bradley-Terry loss on a scalar head (arXiv:2203.02155).

    Each example is the chosen chat and then the rejected one. A first pass gives the loss's slope at each score, so
    the two chats of a pair need not be in one micro-batch.
    """

    data_type = list[Example]

    def __init__(self, context: ObjectiveContext) -> None:
        self.policy = context.load_model(Path(context.job.model), head="scalar")
        self._learning_rate = context.config.learning_rate

    @override
    def step(self, data: list[Example], lr_scale: float) -> StepReport:
        """Make one update that widens the margin of each chosen chat over its rejected one."""
        batch = batch_of_examples(data)
        scores = scores_of(self.policy.forward, batch).requires_grad_()
        loss = _loss(scores)
        [slopes] = torch.autograd.grad(loss, scores)
        sloped = LossBatch(batch.samples, replace(batch.targets, weights=slopes))
        output = accumulate_gradient(self.policy, sloped, lambda values, _, targets: values @ targets.weights)

        tally = StepTally()
        tally.record_pass(output)
        tally.average("train/loss", loss.item())
        tally.average("train/accuracy", _accuracy(scores.detach()))
        tally.update_policy(self.policy, self._learning_rate * lr_scale)
        return tally.report(episodes=len(data))

    @override
    def evaluate(self, data: list[Example]) -> Metrics:
        """Return the loss and the share of pairs that are ranked rightly."""
        scores = scores_of(self.policy.forward, batch_of_examples(data))
        return {"eval/loss": _loss(scores).item(), "eval/accuracy": _accuracy(scores)}


def _margins(scores: Tensor) -> Tensor:
    """Turn [2 * pairs] scores into [pairs]: each chosen chat's score less the rejected one's."""
    return scores[0::2] - scores[1::2]


def _loss(scores: Tensor) -> Tensor:
    return -torch.nn.functional.logsigmoid(_margins(scores)).mean()


def _accuracy(scores: Tensor) -> float:
    """Return the share of pairs that are ranked rightly. A tie counts as a half."""
    return float((_margins(scores).sign() + 1).mean()) / 2
