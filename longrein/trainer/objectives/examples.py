"""Supervised examples as a batch."""

from collections.abc import Sequence

import numpy as np
import torch

from longrein.trainer.batch import Sample
from longrein.trainer.protocol import Example
from longrein.trainer.targets import LossBatch, LossInputs


def batch_of_examples(examples: Sequence[Example]) -> LossBatch:
    """Make one sample of each branch. The targets are in the order of the examples, and of the branches in each."""
    samples = []
    tokens = []
    example_of_target: list[int] = []
    for example_index, example in enumerate(examples):
        for branch in example:
            ids = np.frombuffer(branch.ids, "<i4")
            target_positions = np.concatenate([np.arange(start, end) for start, end in branch.spans])
            first_target = len(example_of_target)
            target_index = np.arange(first_target, first_target + len(target_positions))
            # Each target is predicted by the token before it, so the last one is never an input.
            context = ids[: target_positions[-1]]
            samples.append(Sample(ids=context, positions=target_positions - 1, target_index=target_index))
            tokens.append(torch.tensor(ids[target_positions]).long())
            example_of_target += [example_index] * len(target_positions)
    return LossBatch(
        samples, LossInputs(torch.cat(tokens), torch.ones(len(example_of_target)), torch.tensor(example_of_target))
    )
