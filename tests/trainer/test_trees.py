"""Packing, the masks and the chunked logprobs, each against the plain way of doing the same."""

import functools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from longrein.trainer.backends.torch_common import attention, logprobs
from longrein.trainer.batch import Sample
from longrein.trainer.packing import TreePacker
from longrein.types.turns import RoutedExperts


def samples_of(sequences):
    return [
        Sample(ids=np.array(ids, "<i4"), positions=np.array([len(ids) - 1]), target_index=np.array([number]))
        for number, ids in enumerate(sequences)
    ]


def random_sequences(seed, count=30, growth=40):
    rng = random.Random(seed)
    sequences = [[1]]
    for _ in range(count):
        earlier = rng.choice(sequences)
        kept = rng.choice([len(earlier), rng.randint(0, len(earlier))])
        sequences.append(earlier[:kept] + rng.choices(range(3), k=rng.randint(not kept, growth)))
    return sequences


def ancestors(tree):
    """By walking up: a node's parent is the last node before it that is one less deep."""
    rows = torch.zeros(len(tree), len(tree), dtype=torch.bool)
    path = []
    for node, depth in enumerate(tree.position_ids.tolist()):
        path = [*path[:depth], node]
        rows[node, path] = True
    return rows


@pytest.mark.parametrize("seed", range(10))
def test_trees_keep_their_budget_and_give_each_target_its_own_prefix(seed):
    sequences = random_sequences(seed)
    packer = TreePacker(samples_of(sequences))
    budget = [20, 100, 300][seed % 3]
    assert len(packer) == len({tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))})
    assert all(tree.position_ids.tolist() == list(range(len(tree))) for tree in packer.sequences())
    for trees in (packer.trees(budget, 1 + seed % 4), packer.sequences()):
        results = {}
        for tree in trees:
            assert len(tree) <= budget or tree.position_ids[-1] == len(tree) - 1
            results |= {
                int(n): tree.tokens[ancestors(tree)[p].numpy()].tolist()
                for n, p in zip(tree.target_index, tree.positions, strict=True)
            }
        assert results == dict(enumerate(sequences)) and sum(len(tree.target_index) for tree in trees) == len(sequences)


@pytest.mark.parametrize("seed", range(3))
def test_a_nodes_parent_is_its_nearest_ancestor(seed):
    [tree] = TreePacker(samples_of(random_sequences(seed))).trees(10**6, 1)
    tree = tree.padded(attention.FLEX_BLOCK)
    above = [row.nonzero()[:-1, 0].tolist() for row in ancestors(tree)]
    assert tree.parents().tolist() == [max(nodes, default=-1) for nodes in above]


def groups_of(count, size=8):
    return samples_of([[g] * 1000 + [r + 100] * 600 for g in range(count) for r in range(size)])


def test_a_group_that_fits_is_not_cut_and_small_ones_share_a_pass():
    assert [len(tree) for tree in TreePacker(groups_of(4)).trees(8192, 1)] == [5800] * 4
    assert [len(tree) for tree in TreePacker(groups_of(4)).trees(12_000, 1)] == [11_600] * 2


def test_ranks_get_even_work():
    assert [len(tree) for tree in TreePacker(groups_of(1)).trees(5300, 2)] == [3400] * 2
    assert [len(tree) for tree in TreePacker(groups_of(4)).trees(20_000, 4)] == [5800] * 4


def seen_by(runs):
    """How often each node sees each other, as [nodes, nodes]."""
    seen = torch.zeros(runs[-1].nodes.stop, runs[-1].nodes.stop)
    for run in runs:
        seen[run.nodes].index_add_(1, run.keys, run.make_mask().exp())
    return seen


@pytest.mark.parametrize(("seed", "window"), [(0, 2**30), (1, 2**30), (2, 200), (3, 5), (4, 300)])
def test_both_masks_are_the_trees_and_skip_what_is_masked(seed, window):
    [tree] = TreePacker(samples_of(random_sequences(seed, 12, 500))).trees(10**6, 1)
    tree = tree.padded(attention.FLEX_BLOCK)
    size = attention.FLEX_BLOCK
    position_ids = torch.tensor(tree.position_ids)
    ends = torch.tensor(tree.ends)
    expected = ancestors(tree) & (position_ids[:, None] - position_ids < window)
    assert torch.equal(seen_by(attention._runs(position_ids, ends, window, ends.device)), expected.float())

    mask = attention.block_mask(position_ids, ends, window)
    nodes = torch.arange(len(tree))
    partial, full = (torch.zeros(len(tree) // size, len(tree) // size, dtype=torch.bool) for _ in range(2))
    for row in range(len(full)):
        partial[row, mask.kv_indices[0, 0, row, : mask.kv_num_blocks[0, 0, row]]] = True
        full[row, mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]]] = True
    partial, full = (blocks.repeat_interleave(size, 0).repeat_interleave(size, 1) for blocks in (partial, full))
    assert torch.equal(full | (partial & mask.mask_mod(0, 0, nodes[:, None], nodes)), expected)
    assert (full | partial).float().mean() < 0.4


def test_both_masks_keep_only_the_selected_ancestors():
    [tree] = TreePacker(samples_of(random_sequences(0, 6, 300))).trees(10**6, 1)
    tree = tree.padded(attention.FLEX_BLOCK)
    nodes = (torch.tensor(tree.position_ids), torch.tensor(tree.ends))
    is_selected = torch.rand(len(tree), len(tree), generator=torch.Generator().manual_seed(0)) < 0.5
    selected = attention.packed_bits(is_selected)
    assert (selected.numpy() == np.packbits(is_selected.numpy(), axis=1, bitorder="little")).all()
    expected = ancestors(tree) & is_selected

    runs = attention._selected_runs(attention._runs(*nodes, attention.NO_WINDOW, selected.device), selected)
    assert torch.equal(seen_by(runs), expected.float())

    mask = attention.block_mask(*nodes, attention.NO_WINDOW, selected)
    computed = mask.to_dense()[0, 0].bool().kron(torch.ones(mask.BLOCK_SIZE, dtype=torch.bool))
    numbers = torch.arange(len(tree))
    assert not mask.full_kv_num_blocks.any()
    assert torch.equal(computed & mask.mask_mod(0, 0, numbers[:, None], numbers), expected)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("window", "cap", "sinks"), [(2**30, 3.0, 0), (50, 0.0, 1)])
def test_flex_attention_without_its_kernel_agrees_with_the_cpus_path(window, cap, sinks, monkeypatch):
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    monkeypatch.setattr(attention, "_compiled", lambda: attention.flex_attention)
    monkeypatch.setattr(attention, "_MOST_KEPT_KEYS", 256)
    [tree] = TreePacker(samples_of(random_sequences(0, 6, 200))).trees(10**6, 1)
    tree = tree.padded(attention.FLEX_BLOCK)
    results = []
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, len(tree), 16, requires_grad=True) for heads in (4, 2, 2)]
    inputs += [torch.randn(4, requires_grad=True)] * sinks
    nodes = (torch.tensor(tree.position_ids).int(), torch.tensor(tree.ends).int())
    block_mask = attention.block_mask(*nodes, window)
    runs = attention._runs(*nodes, window, torch.device("cpu"))
    for attend, mask in ((attention._flex, block_mask), (attention._plain, runs)):
        output = attend(*inputs[:3], mask, 0.25, inputs[3] if sinks else None, cap)
        results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_plain_attention_keeps_no_copies_for_long_runs_and_has_the_causal_gradient(monkeypatch):
    monkeypatch.setattr(attention, "_MOST_KEPT_KEYS", 256)
    nodes = 2048
    runs = attention._runs(torch.arange(nodes), torch.full([nodes], nodes), nodes, torch.device("cpu"))
    torch.manual_seed(0)
    inputs = [torch.randn(1, 2, nodes, 16, requires_grad=True) for _ in range(3)]
    attend = functools.partial(attention._plain, *inputs, runs, 0.25, None, 0.0)

    kept_bytes = {}

    def keep(tensor):
        kept_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = attend()
    assert sum(kept_bytes.values()) < 2 * sum(tensor.nbytes for tensor in inputs)

    causal = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
    expected = torch.autograd.grad(causal.square().sum(), inputs)
    for result in (output, checkpoint(attend, use_reentrant=False)):
        torch.testing.assert_close(torch.autograd.grad(result.square().sum(), inputs), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("cap", [0.0, 3.0])
def test_chunked_logprobs_and_entropies_have_the_plain_gradient(cap, monkeypatch):
    monkeypatch.setattr(logprobs, "_MOST_CHUNK_LOGITS", 200)
    torch.manual_seed(0)
    hidden = torch.randn(11, 8, requires_grad=True)
    head = torch.randn(50, 8, requires_grad=True)
    tokens = torch.randint(50, [11])
    temperatures = torch.rand(11) + 0.5
    mix = torch.randn(2, 11)
    logits = cap * torch.tanh(hidden @ head.T / cap) if cap else hidden @ head.T
    plain = torch.distributions.Categorical(logits=logits / temperatures[:, None])
    theirs = torch.stack([plain.log_prob(tokens), plain.entropy()])
    ours = torch.stack(logprobs.token_scores(hidden, head, tokens, temperatures, cap))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad((scores * mix).sum(), [hidden, head]) for scores in (ours, theirs))
    )


def test_rollouts_share_a_node_only_as_far_as_their_experts_agree():
    first, second = np.zeros((2, 6, 4), "<i2")
    second[3, :2] = 1, -1
    samples = samples_of([[1, 2, 3, 4, 5, 6]] * 2)
    packer = TreePacker(
        [
            replace(sample, routed_experts=RoutedExperts([(0, routes)]))
            for sample, routes in zip(samples, (first, second), strict=True)
        ]
    )
    [tree] = packer.trees(100, 1)
    assert (len(TreePacker(samples)), len(packer)) == (6, 9)
    for index, position in zip(tree.target_index, tree.positions, strict=True):
        assert (tree.routed_experts()[ancestors(tree)[position].numpy()] == (first, second)[index]).all()
