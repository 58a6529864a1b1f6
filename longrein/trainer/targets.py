"""Targets: one for each sampled token that is trained. They are never merged, though their nodes may be."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from longrein.core.turns import Ids
from longrein.trajectories.tree import TokenTree


@dataclass(frozen=True)
class Targets:
    """Each field is a [targets] tensor."""

    positions: Tensor
    """The place, in the sequence or the packed tree, of the token that predicts this one."""
    tokens: Tensor
    logprobs: Tensor
    """The sampler's."""
    temperatures: Tensor
    versions: Tensor
    advantages: Tensor

    def __len__(self) -> int:
        return len(self.tokens)

    def to(self, device: torch.device) -> "Targets":
        return Targets(**{name: values.to(device) for name, values in vars(self).items()})

    @staticmethod
    def join(parts: Sequence["Targets"]) -> "Targets":
        return Targets(**{name: torch.cat([vars(part)[name] for part in parts]) for name in vars(parts[0])})


@dataclass(frozen=True)
class Sample:
    """One branch of an episode, up to the token that predicts its last target."""

    ids: Ids
    targets: Targets


def samples_of(tree: TokenTree, advantages: Mapping[int, float]) -> list[Sample]:
    """`advantages` has the turns to train, by number."""
    samples = []
    for branch in tree.branches():
        if trained := [turn for turn in branch if turn.number in advantages and turn.trainable and len(turn.sampled)]:
            parts = [
                Targets(
                    positions=torch.arange(turn.prompt_length - 1, turn.length - 1),
                    tokens=torch.tensor(turn.sampled, dtype=torch.long),
                    logprobs=torch.tensor(turn.logprobs, dtype=torch.float32),
                    temperatures=torch.full([len(turn.sampled)], turn.sampling.temperature, dtype=torch.float32),
                    versions=torch.tensor(turn.versions),
                    advantages=torch.full([len(turn.sampled)], advantages[turn.number], dtype=torch.float32),
                )
                for turn in trained
            ]
            samples.append(Sample(tree.ids(trained[-1])[:-1], Targets.join(parts)))
    return samples
