"""What the ranks do for the tests of draft heads, on either backend."""

import random

import torch
import torch.distributed as dist

from tests.trainer.episodes import Call
from tests.trainer.ranks import batch_of, bits_of, configured, gathered, publisher_in, sum_of_scores

SETTINGS = {"learning_rate": 1e-2, "max_grad_norm": 1e-3, "micro_batch_tokens": 80}
"""Every update is clipped, so a norm that took in the head's gradient would change it."""


def with_and_without(runtime, layout, model, groups, folder, load=None):
    """Take two steps without a head and with one, and the second again from a checkpoint, which may be `load`."""
    batch = batch_of(groups)

    def start(**table):
        return configured(runtime, layout, SETTINGS | table).load_model(model)

    def step(policy):
        policy.forward_backward(batch, sum_of_scores)
        return policy.optim_step(SETTINGS["learning_rate"])

    plain = start()
    results = {"plain norms": [step(plain), step(plain)], "plain": bits_of(plain)}

    policy = start(draft_head=True)
    results["first"] = bits_of(policy)
    publisher = publisher_in(runtime, folder, policy.export_weights, policy.export_shards)
    publisher.start(0)
    results["output"] = policy.forward_backward(batch, sum_of_scores)
    gradient = {name: tensor.grad for name, tensor in policy._draft.head.named_parameters() if tensor.grad is not None}
    gradient = gathered(gradient)
    if dist.get_rank() == dist.get_world_size() - 1:  # In a pipeline, the first rank has none of the head.
        torch.save(gradient, folder / "gradient")
    results["norms"] = [policy.optim_step(SETTINGS["learning_rate"])]
    results["middle"] = bits_of(policy)
    publisher.publish(1)
    policy.save(folder / "checkpoint").result()
    dist.barrier()
    policy.offload()
    policy.onload()
    results["norms"].append(step(policy))
    results["last"] = bits_of(policy)

    resumed = start(draft_head=True)
    resumed.load(load or folder / "checkpoint")
    results["loaded"] = bits_of(resumed)
    step(resumed)
    return results | {"resumed": bits_of(resumed)}


def agreements(runtime, layout, model):
    """Train the head on new tokens in each step, beside a policy that all but stands still."""
    policy = configured(runtime, layout, {"draft_head": True, "draft_learning_rate": 2e-2}).load_model(model)
    rng = random.Random(0)
    agreements = []
    for _ in range(40):
        episodes = [([Call([3], rng.choices(range(3, 11), k=8), temperature=0.2)], 0.0) for _ in range(16)]
        agreements.append(policy.forward_backward(batch_of([episodes]), sum_of_scores).draft_agreement)
        policy.optim_step(1e-6)
    return agreements
