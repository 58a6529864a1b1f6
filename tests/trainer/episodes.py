"""Seeded random episodes as token trees, with every call also kept whole, as an engine saw it."""

import random
from dataclasses import dataclass, field

import numpy as np

from longrein.trainer.objectives.experience import LoadedEpisode
from longrein.trajectories.tree import TokenTree
from longrein.types.episodes import Outcome, SampleRef
from longrein.types.inputs import ModelInput
from longrein.types.messages import Message
from longrein.types.turns import NO_ROUTED_EXPERTS, ExpertIds, RecordedRequest, Sampling, Turn, as_ids


@dataclass(frozen=True)
class Call:
    prompt: list[int]
    sampled: list[int]
    temperature: float = 1.0
    logprobs: list[float] | None = None
    delivered: bool = True
    finish_reason: str = "end"
    routes: ExpertIds = field(default_factory=lambda: NO_ROUTED_EXPERTS)
    """For every position but the last."""
    policy: str = "policy"


def tree_of(calls):
    tree = TokenTree()
    for number, call in enumerate(calls):
        parent, shared = tree.locate(ModelInput(as_ids(call.prompt)), call.policy)
        tree.add(
            Turn(
                **dict.fromkeys(("episode", "call", "prompt_hash", "sampled_hash"), ""),
                **dict.fromkeys(("choice", "side", "trimmed", "started", "ended"), 0),
                policy=call.policy,
                number=number,
                parent=parent,
                shared=shared,
                run=as_ids(call.prompt[shared:] + call.sampled),
                prefill=as_ids([]),
                logprobs=np.array(call.logprobs or [-1.0] * len(call.sampled)),
                versions=as_ids([0] * len(call.sampled)),
                request=RecordedRequest(()),
                reply=Message("assistant"),
                sampling=Sampling(temperature=call.temperature),
                finish_reason=call.finish_reason,
                delivered=call.delivered,
                routed_experts=call.routes[max(shared - 1, 0) :],
            )
        )
    return tree


def random_episode(rng, prompt, vocabulary=300):
    """It has an identical retry and a fork inside sampled tokens, and may drop some of its history."""

    def tokens(most):
        return rng.choices(range(3, vocabulary), k=rng.randint(2, most))

    calls = []
    moves = ["retry", "fork", *rng.choices(["append", "append", "compact", "resample"], k=rng.randint(1, 3))]
    for move in rng.sample(moves, len(moves)):
        calls.append(call := Call(prompt, tokens(12), rng.choice([1.0, 0.7])))
        calls += {"retry": [call], "resample": [Call(prompt, call.sampled[:1] + tokens(5))]}.get(move, [])
        kept = {"fork": prompt + call.sampled[:-1], "compact": prompt[:5]}.get(move, prompt + call.sampled)
        prompt = kept + tokens(20)
    return [*calls, Call(prompt, tokens(12))]


def random_groups(seed, sizes=(3, 2, 4)):
    """Lists of (calls, reward). The first two episodes are the same, with the highest reward and the lowest."""
    rng = random.Random(seed)
    system = rng.choices(range(3, 300), k=9)
    groups = []
    for size in sizes:
        prompt = system + rng.choices(range(3, 300), k=rng.randint(3, 30))
        groups.append([(random_episode(rng, prompt), rng.random()) for _ in range(size)])
    groups[0][:2] = [(groups[0][0][0], 1.0), (groups[0][0][0], 0.0)]
    return groups


def as_loaded(groups):
    """What `experience_of` takes. A reward may be a whole outcome."""
    played = {
        f"{g}.{e}": LoadedEpisode(
            tree=tree_of(calls), outcome=reward if isinstance(reward, Outcome) else Outcome(reward)
        )
        for g, group in enumerate(groups)
        for e, (calls, reward) in enumerate(group)
    }
    return played, [tuple(SampleRef(f"{g}.{e}") for e in range(len(group))) for g, group in enumerate(groups)]
