"""The convolution and the scans over a tree, each against its definition, followed one node at a time."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from longrein.models.recurrence.layers import use_tree_recurrence
from longrein.models.recurrence.segments import Segments
from longrein.models.recurrence.tree import tree_scan
from longrein.models.tree_attention import empty_model
from longrein.types.errors import LongreinError
from tests.models.recurrences import CPU, RULES, check_convolution, check_scan, random_scan_inputs
from tests.support.commands import REPOSITORY
from tests.support.materials import wheel
from tests.support.models import HYBRIDS, write_model


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("seed", range(3))
def test_a_branch_scans_on_from_its_parents_state(seed, rule):
    check_scan(seed, rule, CPU, 1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_a_convolution_reads_a_nodes_ancestors(seed):
    check_convolution(seed, CPU, 1e-5)


@pytest.mark.real(area="accelerators")
def test_the_accelerators_kernels_do_the_same_in_tritons_interpreter():
    env = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(wheel("triton==3.7.1"))}
    subprocess.run([sys.executable, "-m", "tests.models.recurrences"], env=env, cwd=REPOSITORY, check=True)


class ElementsWritten(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        if not function.is_view:
            self.count += sum(leaf.numel() for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor))
        return results


@pytest.mark.parametrize("fork_every", [None, 64], ids=["one sequence", "a comb"])
def test_the_backward_pass_grows_in_step_with_the_nodes(fork_every):
    def elements_written(nodes):
        parents = np.arange(nodes) - 1
        if fork_every:
            parents[fork_every::fork_every] -= 8
        inputs = random_scan_inputs(nodes, "gated delta", key_width=64, value_width=64)
        leaves = [tensor.requires_grad_() for tensor in inputs.tensors().values()]
        outputs, _ = tree_scan(Segments(parents, CPU), inputs)
        with ElementsWritten() as written:
            torch.autograd.grad(outputs.sum(), leaves)
        return written.count

    short, medium, long = map(elements_written, (256, 512, 768))
    assert long - medium == medium - short > 0


def test_a_hybrid_on_an_accelerator_is_refused_without_its_kernels(tmp_path, monkeypatch):
    hybrid = empty_model(write_model(tmp_path / "hybrid", "qwen3_5_text", **HYBRIDS["qwen3_5_text"]))
    llama = empty_model(write_model(tmp_path / "llama"))
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", None)
    unused_gpu = torch.device("cuda", 99)  # A device's kernels are chosen once.
    use_tree_recurrence(llama, unused_gpu)
    with pytest.raises(LongreinError, match="pip install 'fla-core"):
        use_tree_recurrence(hybrid, unused_gpu)
