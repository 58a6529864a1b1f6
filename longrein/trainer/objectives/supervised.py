"""Learning from examples, on the five verbs: chats to imitate, and pairs to rank."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from longrein.telemetry.metrics import Metrics
from longrein.trainer.backends.base import TrainBackend
from longrein.trainer.objectives.rl import summary
from longrein.trainer.protocol import Example
from longrein.trainer.targets import Batch, LossInputs, Sample


def imitate(policy: TrainBackend, examples: Sequence[Example], *, train: bool) -> Metrics:
    """The loss is the mean negative logprob of all the examples' targets."""
    batch = _batch_of(examples)
    count = len(batch.targets)
    if not train:
        return {"eval/loss": -float(policy.forward(batch).scores.mean())}
    output = policy.forward_backward(batch, lambda logprobs, _, __: -logprobs.sum() / count)
    return summary(output) | {"train/loss": -float(output.scores.mean()), "train/target_tokens": count}


def rank(policy: TrainBackend, examples: Sequence[Example], *, train: bool) -> Metrics:
    """Bradley-Terry (arXiv:2203.02155). Each example is the chosen reply and then the rejected one.

    A first pass gives the loss's slope at each score, so the two need not be in one micro-batch.
    """
    batch = _batch_of(examples)
    scores = policy.forward(batch).scores.requires_grad_()
    margins = scores[0::2] - scores[1::2]
    loss = -torch.nn.functional.logsigmoid(margins).mean()
    prefix = "train" if train else "eval"
    metrics = {f"{prefix}/loss": loss.item(), f"{prefix}/accuracy": float((margins.detach().sign() + 1).mean()) / 2}
    if not train:
        return metrics
    sloped = Batch(batch.samples, replace(batch.targets, weights=torch.autograd.grad(loss, scores)[0]))
    return metrics | summary(policy.forward_backward(sloped, lambda values, _, targets: values @ targets.weights))


def _batch_of(examples: Sequence[Example]) -> Batch:
    samples, tokens, episodes = [], [], list[int]()
    for number, example in enumerate(examples):
        for branch in example:
            ids = np.frombuffer(branch.ids, "<i4")
            positions = torch.cat([torch.arange(*span) for span in branch.spans])
            places = torch.arange(len(episodes), len(episodes) + len(positions))
            samples.append(Sample(ids[: branch.spans[-1][1] - 1], positions - 1, places))
            tokens.append(torch.tensor(ids)[positions].long())
            episodes += [number] * len(positions)
    return Batch(samples, LossInputs(torch.cat(tokens), torch.ones(len(episodes)), torch.tensor(episodes)))
