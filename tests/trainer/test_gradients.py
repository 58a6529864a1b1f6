"""Promise 7: whatever the layout, the gradient is that of scoring each call alone in plain transformers."""

import asyncio
import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from longrein.trainer.algorithms.advantages import GroupMean
from longrein.trainer.algorithms.losses import DPPO
from longrein.trainer.packing import pack
from longrein.trainer.targets import Targets, samples_of
from longrein.trajectories.reader import Trajectories
from tests.support.engines import read_weights
from tests.support.gateway import assistant, gateway_rig, user
from tests.support.models import reference_logprobs, reference_model, write_model

MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}
BUDGETS = (1, 150, 10_000)
ADVANTAGES = (1.0, -1.0, 0.0, 0.5, -0.25)


async def play(folder, run_dir):
    """Five episodes with retries and edits. The first two are the same, and get opposite advantages."""
    calls, samples = [], []
    async with gateway_rig(folder, run_dir) as rig:
        for seed, advantage in zip((0, 0, 1, 2, 3), ADVANTAGES, strict=True):
            rng, messages, first = random.Random(seed), [user("list the files")], len(rig.engine.log)
            episode = await rig.open()
            for _ in range(rng.randint(3, 6)):
                rig.replies.append(reply := " ".join(rng.choices(["the", "tool", "zq"], k=rng.randint(1, 3))))
                await rig.chat(episode, messages, temperature=rng.choice([1.0, 0.7]))
                messages += rng.choice([[], [assistant(reply), user("so")], [assistant(reply[:-1]), user("so")]])
            calls += [(exchange, advantage) for exchange in rig.engine.log[first:]]
            with Trajectories.in_folder(rig.run.trajectories) as stored:
                tree = stored.tree(episode["id"])
                samples += samples_of(tree, dict.fromkeys(range(len(tree.turns)), advantage))
    return calls, samples


def reference_gradients(folder, calls):
    model, count = reference_model(folder), sum(len(exchange.output) for exchange, _ in calls)
    for exchange, advantage in calls:
        ids = exchange.prompt + [sampled.token for sampled in exchange.output]
        p = reference_logprobs(model, ids, len(exchange.prompt), exchange.params["temperature"]).exp()
        q = torch.tensor([sampled.logprob for sampled in exchange.output]).exp()
        dropped = (p > q + 0.2) if advantage > 0 else (p < q - 0.2)
        (-(p / q * advantage)[~dropped].sum() / count).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folders = [write_model(tmp_path_factory.mktemp(kind), kind, **settings) for kind, settings in MODELS.items()]
    calls, samples = asyncio.run(play(folders[0], tmp_path_factory.mktemp("run")))
    return [(folder, samples, budget, reference_gradients(folder, calls)) for folder in folders for budget in BUDGETS]


@pytest.fixture(
    scope="module", params=[(1, "cpu"), (2, "cpu"), pytest.param((1, "cuda"), marks=pytest.mark.gpu)], ids=str
)
def results(request, cases, tmp_path_factory):
    (world, device), scratch = request.param, tmp_path_factory.mktemp("world")
    (scratch / "cases").write_bytes(pickle.dumps([case[:3] for case in cases]))
    command = [sys.executable, Path(__file__).with_name("ranks.py"), scratch]
    env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, str(rank), str(world), device], env=env) for rank in range(world)]
    try:
        assert [rank.wait(400) for rank in ranks] == [0] * world
    finally:
        for rank in ranks:
            rank.kill()
    return device, pickle.loads((scratch / "results").read_bytes())


def test_the_gradient_does_not_depend_on_packing_or_ranks(cases, results):
    device, found = results
    for (folder, _, budget, expected), result in zip(cases, found, strict=True):
        ours, theirs = (
            torch.cat([each[name].ravel() for name in expected]) for each in (result["gradients"], expected)
        )
        assert (ours - theirs).norm() / theirs.norm() < (1e-4 if device == "cpu" else 0.2), (folder, budget)


def test_the_exported_weights_are_the_models_own_file(cases, results):
    for (folder, *_), result in zip(cases, results[1], strict=True):
        assert result["exported"] == {n: t.view(torch.uint8).numpy().tobytes() for n, t in read_weights(folder).items()}


def test_a_restored_policy_takes_the_same_next_step(results):
    device, found = results
    for result in found:
        kept, restored = result["ends"]
        assert (kept - restored).abs().mean() <= (0 if device == "cpu" else 1e-5)


def test_a_shared_prefix_is_computed_once_and_no_target_is_merged(cases):
    samples = cases[0][1]
    [tree] = pack(samples, 10_000)
    prefixes = {tuple(sample.ids[: end + 1]) for sample in samples for end in range(len(sample.ids))}
    assert len(tree.tokens) == len(prefixes)
    assert len(tree.targets) == sum(len(sample.targets) for sample in samples)
    assert all(len(tree.tokens) <= 150 for tree in pack(samples, 150))


def test_advantages_are_rewards_less_their_mean():
    assert GroupMean()(torch.tensor([1.0, 0, 0, 0])).tolist() == [0.75, -0.25, -0.25, -0.25]
    assert not GroupMean()(torch.full([7], 0.1, dtype=torch.float64)).any()


def test_a_token_that_has_moved_far_enough_has_no_gradient():
    now = torch.tensor([0.6, 0.9, 0.9, 0.1, 0.1]).log().requires_grad_()
    sampled, advantages, unused = torch.full([5], 0.5).log(), torch.tensor([1.0, 1, -1, -1, 1]), torch.zeros(5)
    DPPO()(now, Targets(unused, unused, sampled, unused, unused, advantages)).sum().backward()
    assert now.grad.tolist() == pytest.approx([-1.2, 0, 1.8, 0, -0.2])
