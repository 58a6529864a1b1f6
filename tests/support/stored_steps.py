"""Writing steps of any size into a trajectory store, as a gateway would have."""

import random
import string

import numpy as np

from longrein.types.episodes import EpisodeRecord, Outcome, SampleRef
from longrein.types.messages import Message
from longrein.types.turns import NO_ROUTED_EXPERTS, RecordedRequest, Sampling, Turn

VOCABULARY = 256


def text_of(tokens, seed):
    """About four characters for each token."""
    return "".join(random.Random(seed).choices(string.ascii_lowercase + " ", k=4 * tokens))


def turn_of(episode_id, number, shared, prompt_tail, sampled, routes):
    return Turn(
        **dict.fromkeys(("call", "prompt_hash", "sampled_hash"), ""),
        **dict.fromkeys(("choice", "side", "trimmed", "started", "ended"), 0),
        episode=episode_id,
        policy="policy",
        number=number,
        parent=number - 1 if number else None,
        shared=shared,
        run=np.concatenate([prompt_tail, sampled]),
        prefill=sampled[:0],
        logprobs=np.full(len(sampled), -np.log(VOCABULARY)),
        versions=np.zeros(len(sampled), np.int32),
        request=RecordedRequest((Message.of_text("user", text_of(len(prompt_tail), int(sampled[0]))),)),
        reply=Message.of_text("assistant", text_of(len(sampled), int(sampled[-1]))),
        sampling=Sampling(),
        finish_reason="end",
        routed_experts=routes,
    )


async def write_group(writer, name, rewards, *, turn_counts, turn_tokens, routes=None):
    """Store episodes that open with one prompt and only append. The model samples a third of each turn.

    `routes` is a pool of rows of experts, from which each turn takes a run. Returns the group.
    """
    rng = np.random.default_rng(list(name.encode()))

    def tokens(count):
        return rng.integers(3, VOCABULARY, count, np.int32)

    def routes_of(count):
        first = rng.integers(len(routes) - count)
        return routes[first : first + count]

    sampled_count = turn_tokens // 3
    prompt = tokens(turn_tokens - sampled_count)
    prompt_routes = None if routes is None else routes_of(len(prompt))
    group = []
    for index, (reward, turn_count) in enumerate(zip(rewards, turn_counts, strict=True)):
        episode_id = f"{name}-{index}"
        await writer.add_episode(
            EpisodeRecord(episode_id, 0, status="finished", outcome=Outcome(reward), ended=1), None
        )
        for number in range(turn_count):
            if routes is None:
                experts = NO_ROUTED_EXPERTS
            elif number == 0:
                experts = np.concatenate([prompt_routes, routes_of(sampled_count - 1)])
            else:
                experts = routes_of(turn_tokens)
            prompt_tail = tokens(len(prompt)) if number else prompt
            turn = turn_of(episode_id, number, number * turn_tokens, prompt_tail, tokens(sampled_count), experts)
            await writer.add_turn(turn)
        group.append(SampleRef(episode_id))
    return tuple(group)


def random_routes(rows, *, layers, experts, chosen):
    """Make rows of `chosen` different experts for each layer."""
    rng = np.random.default_rng(0)
    first = rng.integers(experts, size=(rows, layers, 1))
    gaps = rng.integers(1, experts // chosen + 1, (rows, layers, chosen))
    return ((first + gaps.cumsum(2)) % experts).astype(np.int16).reshape(rows, -1)


def tiny_mixture(folder, *, layers, experts, chosen):
    """Write a model that is as narrow as can be, with a real model's routing."""
    from tests.support.models import write_model

    widths = {"hidden_size": 8, "moe_intermediate_size": 8, "head_dim": 8}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 65536}
    routing = {"num_hidden_layers": layers, "num_experts": experts, "num_experts_per_tok": chosen}
    return write_model(folder, "qwen3_moe", **widths, **heads, **routing)
