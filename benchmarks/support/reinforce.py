"""A policy-gradient objective on replies that come with their advantages, so that a run needs no trajectory store."""

from pathlib import Path

import numpy as np

from longrein.trainer.batch import Batch, Cotangents, Sample
from longrein.trainer.objectives.base import Objective
from longrein.trainer.protocol import StepReport


class Reinforce(Objective):
    data_type = list[tuple[list[int], list[int], float]]
    """The ids of each prompt and its reply, and the reply's advantage."""

    def __init__(self, context):
        self.policy = context.load_model(Path(context.job.model))
        self._learning_rate = context.config.learning_rate

    def step(self, data, lr_scale):
        samples = []
        tokens = []
        advantages = []
        for prompt, reply, advantage in data:
            places = np.arange(len(reply))
            ids = np.array(prompt + reply[:-1], "<i4")
            samples.append(Sample(ids=ids, positions=len(prompt) - 1 + places, target_index=len(tokens) + places))
            tokens += reply
            advantages += [advantage] * len(reply)
        batch = Batch(samples=samples, tokens=np.array(tokens), temperatures=np.ones(len(tokens), np.float32))
        slopes = -np.float32(advantages) / len(tokens)
        self.policy.forward_backward(batch, lambda index, *_: Cotangents(scores=slopes[index]))
        self.policy.optim_step(self._learning_rate)
        return StepReport(updates=1)
