"""The tree's attention compiles for each card at each family's published head sizes, and fits in its shared memory."""

import functools
from contextlib import nullcontext

import pytest

from tests.accelerators.compiling import LENGTHS, Heads, compiled_kernels, default_tiles
from tests.accelerators.fake_driver import CARDS

pytestmark = pytest.mark.real(area="accelerators")

GEMMA_4_GLOBAL = Heads(queries=32, keys=4, width=512)
FAMILIES = {
    "gpt-oss": Heads(queries=64, keys=8, width=64, sinks=True),
    "Llama 3.2 1B": Heads(queries=32, keys=8, width=64),
    "Llama 3 and 4, Qwen2.5, Qwen3, GLM-4.5, Mistral 3, Nemotron-H, Seed-OSS, MiniMax-M2": Heads(
        queries=32, keys=8, width=128
    ),
    "DeepSeek-V3, Kimi K2": Heads(queries=128, keys=128, width=192, value_width=128),
    "Qwen3-Next, Qwen3.5, GLM-4.7-Flash, Gemma 3, Gemma 4's sliding layers": Heads(queries=16, keys=2, width=256),
    "Gemma 2": Heads(queries=16, keys=8, width=256, cap=50.0),
    "Gemma 4's global layers": GEMMA_4_GLOBAL,
}
"""A kernel's tiles depend on the widths, and not on the number of heads. So families of one width share a row."""
TENSOR_MEMORY_COLUMNS = 512
"""What a thread block may have of Blackwell's tensor memory. Kernels for earlier cards ask for none."""


@functools.cache
def kernels_on(architecture):
    return compiled_kernels(CARDS[architecture], {name: (heads, nullcontext) for name, heads in FAMILIES.items()})


def assert_fit(kernels, architecture):
    assert sorted("backward" in kernel.name for kernel in kernels) == sorted([False, True] * len(LENGTHS))
    for kernel in kernels:
        print(kernel)
        assert kernel.architecture.rstrip("a") == architecture.replace("sm", "sm_")
        assert 0 < kernel.shared_bytes <= CARDS[architecture].shared_bytes, "It does not fit in shared memory."
        assert kernel.tensor_memory_columns <= TENSOR_MEMORY_COLUMNS


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("architecture", CARDS)
def test_both_passes_compile_and_fit(architecture, family):
    assert_fit(kernels_on(architecture)[family], architecture)


def test_the_proof_fails_with_torchs_own_tiles_for_wide_heads():
    [kernels] = compiled_kernels(CARDS["sm90"], {"planted": (GEMMA_4_GLOBAL, default_tiles)}).values()
    with pytest.raises(AssertionError, match="does not fit in shared memory"):
        assert_fit(kernels, "sm90")
