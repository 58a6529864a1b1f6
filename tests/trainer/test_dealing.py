"""Dealing trees to ranks that each hold some of the samples. Threads stand for the ranks."""

import copy
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from longrein.trainer.backends.torch_common.dealing import deal_trees
from longrein.trainer.batch import Batch, Sample
from longrein.trainer.packing import TreePacker
from longrein.trainer.shares import StepShare
from longrein.types.episodes import SampleRef
from longrein.types.turns import RoutedExperts, as_ids


class ThreadRanks:
    def __init__(self, size):
        self.size = size
        self.rank = 0
        self.barrier = threading.Barrier(size, timeout=20)
        self.values = [None] * size
        self.inboxes = {(sender, receiver): queue.Queue() for sender in range(size) for receiver in range(size)}

    def everywhere(self, value):
        self.values[self.rank] = value
        self.barrier.wait()
        values = list(self.values)
        self.barrier.wait()
        return values

    def gather(self, value, kind):
        return self.everywhere(value)

    def share(self, value, kind):
        return self.everywhere(value)[0]

    def exchange(self, outgoing, sender):
        for receiver, data in outgoing.items():
            self.inboxes[self.rank, receiver].put(data)
        return None if sender is None else self.inboxes[sender, self.rank].get(timeout=20)


def deal(shares, budget):
    world = ThreadRanks(len(shares))

    def on_rank(rank):
        ranks = copy.copy(world)
        ranks.rank = rank
        batch = Batch(samples=shares[rank], tokens=np.zeros(0), temperatures=np.zeros(0), is_divided=True)
        return deal_trees(batch, ranks, budget)

    with ThreadPoolExecutor(len(shares)) as threads:
        return list(threads.map(on_rank, range(len(shares))))


def grouped_samples(seed, count, longest):
    """Make groups of four with one prompt. A sample's one target is its last token, and its experts follow its ids."""
    rng = random.Random(seed)
    samples = []
    for index in range(count):
        if index % 4 == 0:
            prompt = rng.choices(range(1000), k=longest // 10)
        ids = as_ids(prompt + rng.choices(range(1000), k=rng.randint(longest // 10, longest)))
        experts = RoutedExperts([(0, np.stack([ids, ids + 1], 1).astype(np.int16))])
        last = np.array([len(ids) - 1])
        samples.append(Sample(ids=ids, positions=last, target_index=np.array([index]), routed_experts=experts))
    return samples


@pytest.mark.parametrize("budget", [None, 60, 10_000])
@pytest.mark.parametrize("bounds", [(0, 4, 8, 13), (0, 13, 13, 13), (0, 0, 1, 13)])
def test_every_target_is_run_once_after_its_own_tokens_and_experts(bounds, budget):
    samples = grouped_samples(0, 13, 40)
    dealt = deal([samples[bounds[rank] : bounds[rank + 1]] for rank in range(3)], budget)
    trees = [tree for of_rank in dealt for tree in of_rank.trees if tree is not None]
    contexts = []
    for tree in trees:
        assert (tree.routed_experts() == tree.tokens[:, None] + [0, 1]).all()
        for target, node in zip(tree.target_index, tree.positions, strict=True):
            contexts.append((target, tree.tokens[: node + 1][tree.ends[: node + 1] > node].tolist()))
    assert sorted(contexts) == [(index, sample.ids.tolist()) for index, sample in enumerate(samples)]
    assert {len(of_rank.trees) for of_rank in dealt} == {-(-len(trees) // 3)}
    assert {of_rank.computed_tokens for of_rank in dealt} == {sum(map(len, trees))}
    assert all(any(of_rank.trees) for of_rank in dealt)


@pytest.mark.parametrize("budget", [200, 2000])
def test_ranks_wait_hardly_longer_than_if_one_had_packed_everything(budget):
    samples = grouped_samples(1, 64, 400)
    dealt = deal([samples[first : first + 8] for first in range(0, 64, 8)], budget)
    rounds = zip(*(of_rank.trees for of_rank in dealt), strict=True)
    divided = sum(max(len(tree or ()) for tree in trees) for trees in rounds)
    assert divided < 1.15 * sum(map(len, TreePacker(samples).trees(budget, 8)[::8]))


def test_the_shares_have_each_episode_once_and_are_even():
    groups = [(SampleRef("a", 0), SampleRef("b")), (SampleRef("a", 1), SampleRef("c"), SampleRef("d"), SampleRef("e"))]
    assert [StepShare(index=index, count=2).episodes(groups) for index in range(2)] == [["a", "b"], ["c", "d", "e"]]
    assert sum(len(StepShare(index=index, count=8).episodes(groups)) for index in range(8)) == 5
