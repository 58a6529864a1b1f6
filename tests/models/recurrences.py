"""The convolution and the scans by their definitions, one node at a time, and checks of ours against them.

As a program with TRITON_INTERPRET=1, it makes the checks with flash-linear-attention's kernels on a CPU.
"""

import random
from unittest.mock import patch

import numpy as np
import torch
from torch.nn import functional

from longrein.models.recurrence.inputs import ScanInputs
from longrein.models.recurrence.kernels import FlaKernels
from longrein.models.recurrence.segments import Segments
from longrein.models.recurrence.tree import tree_convolution, tree_scan

CPU = torch.device("cpu")
RULES = ["gated delta", "mamba"]


def random_forest(seed, branches=9):
    """Return each node's parent, and some nodes to save. Branches are shorter than a convolution or span chunks."""
    rng = random.Random(seed)
    parents = []
    for _ in range(branches):
        parents.append(rng.randrange(len(parents)) if parents and rng.random() < 0.7 else -1)
        length = rng.choice([1, 1, 2, 3, 20, 64, 70, 140])
        parents += range(len(parents) - 1, len(parents) + length - 2)
    return np.array(parents), np.array(rng.sample(range(len(parents)), 4))


def random_scan_inputs(nodes, rule, key_width=8, value_width=4):
    """The decays are slow enough that a state matters a chunk later."""
    return ScanInputs(
        query=torch.randn(nodes, 2, key_width),
        key=torch.randn(nodes, 2, key_width),
        value=torch.randn(nodes, 4, value_width),
        log_decay=-torch.rand(nodes, 4) * torch.tensor([0.01, 0.05, 0.3, 10]),
        beta=torch.rand(nodes, 4) if rule == "gated delta" else None,
    )


def scan_by_node(parents, saved, inputs, root_states):
    query, key = (tensor.repeat_interleave(2, 1) for tensor in (inputs.query, inputs.key))
    if inputs.beta is not None:
        query = functional.normalize(query, dim=-1) / query.shape[-1] ** 0.5
        key = functional.normalize(key, dim=-1)
    roots = iter(root_states)
    states = []
    for node, parent in enumerate(parents):
        state = (next(roots) if parent < 0 else states[parent]) * inputs.log_decay[node, :, None, None].exp()
        written = inputs.value[node]
        if inputs.beta is not None:
            written = inputs.beta[node, :, None] * (written - (key[node, :, None] @ state)[:, 0])
        states.append(state + key[node, :, :, None] * written[:, None])
    states = torch.stack(states)
    return torch.einsum("nhk,nhkv->nhv", query, states), states[saved]


def convolution_by_node(parents, saved, inputs, weight, bias, histories):
    roots = iter(histories)
    windows = []
    for node, parent in enumerate(parents):
        windows.append(torch.cat([next(roots) if parent < 0 else windows[parent][1:], inputs[node, None]]))
    windows = torch.stack(windows)
    return functional.silu((windows * weight.T).sum(1) + bias), windows[saved, 1:]


def assert_same_results_and_gradients(ours, theirs, leaves, tolerance):
    cotangents = [torch.randn_like(result) for result in theirs]
    our_gradients = torch.autograd.grad(ours, leaves, cotangents)
    their_gradients = torch.autograd.grad(theirs, leaves, cotangents)
    for actual, expected in zip([*ours, *our_gradients], [*theirs, *their_gradients], strict=True):
        assert actual.shape == expected.shape
        assert (actual - expected).norm() < tolerance * expected.norm()


def check_scan(seed, rule, device, tolerance, **widths):
    torch.manual_seed(seed)
    parents, saved = random_forest(seed)
    with device:
        inputs = random_scan_inputs(len(parents), rule, **widths)
        root_states = torch.randn(sum(parents < 0), 4, inputs.key.shape[-1], inputs.value.shape[-1])
    leaves = [tensor.requires_grad_() for tensor in (*inputs.tensors().values(), root_states)]
    ours = tree_scan(Segments(parents, device, saved=saved), inputs, root_states)
    assert_same_results_and_gradients(ours, scan_by_node(parents, saved, inputs, root_states), leaves, tolerance)


def check_convolution(seed, device, tolerance):
    torch.manual_seed(seed)
    parents, saved = random_forest(seed)
    shapes = [(len(parents), 32), (32, 4), (32,), (sum(parents < 0), 3, 32)]
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    ours = tree_convolution(Segments(parents, device, saved=saved), *leaves)
    assert_same_results_and_gradients(ours, convolution_by_node(parents, saved, *leaves), leaves, tolerance)


def check_interpreted_kernels():
    import triton.language as tl
    from triton.runtime.autotuner import Autotuner

    def run_first_config(tuner, *args, **kwargs):  # Timing the others takes a GPU.
        return tuner.fn.run(*args, **kwargs, **tuner.configs[0].all_kwargs())

    def tensor_range(*bounds):  # A compiled loop counts in tensors, and the interpreter's in Python's integers.
        return (tl.full([], number, tl.int32) for number in range(*bounds))

    with (
        patch("fla.ops.common.chunk_h.range", tensor_range),
        patch("fla.ops.common.chunk_delta_h.range", tensor_range),
        patch.object(Autotuner, "run", run_first_config),
        patch("longrein.models.recurrence.tree.kernels_for", return_value=FlaKernels()),
    ):
        check_convolution(0, CPU, 1e-5)
        for rule in RULES:
            check_scan(0, rule, CPU, 1e-4, key_width=32, value_width=16)


if __name__ == "__main__":
    check_interpreted_kernels()
