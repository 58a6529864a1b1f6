"""Compiling the trainer's attention for a card that is not here, with the real Inductor, Triton and ptxas."""

import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.accelerators import fake_driver
from tests.support.materials import cached

TRITON = {"2.11": "3.6.0", "2.13": "3.7.1", "2.14": "3.8.0"}
"""The Triton that each release of torch requires. Its CPU build names none."""
LENGTHS = (1024, 2048)
"""The first length is compiled as a constant, and the second for any length."""


@dataclass(frozen=True, kw_only=True)
class Heads:
    queries: int
    keys: int
    width: int
    value_width: int | None = None
    sinks: bool = False
    cap: float = 0.0
    dtype: torch.dtype = torch.bfloat16


@dataclass(frozen=True, kw_only=True)
class Kernel:
    name: str
    architecture: str
    """What the assembly says that it is for, such as "sm_90a"."""
    shared_bytes: int
    tensor_memory_columns: int


def compiled_kernels(card, cases):
    """Return the flex attention kernels of each case, under its key. A case is its `Heads` and a fault to plant."""
    requirement = "triton==" + TRITON[".".join(torch.__version__.split(".")[:2])]

    def install(folder):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-deps"]
        subprocess.run([*pip, "--target", folder, requirement], check=True)

    triton = cached("triton", (requirement, sys.version_info[:2]), install)
    with tempfile.TemporaryDirectory() as scratch:
        env = {
            "PYTHONPATH": str(triton),
            "TRITON_CACHE_DIR": str(triton / "kernels"),  # It is keyed by the source, the options and the card.
            "TORCHINDUCTOR_CACHE_DIR": scratch,
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }
        return fake_driver.in_new_process(_compile_cases, card, cases, env=env)


def default_tiles():
    """Plant the fault of leaving the tiles of wide heads to torch."""
    return patch("longrein.trainer.backends.torch_common.attention._WIDE_HEAD_OPTIONS", None)


class _Compiled(BaseException):
    """Raised in place of running what was compiled."""


class _TritonDriver:
    def __init__(self, card):
        self._card = card

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        major, minor = self._card.capability
        return GPUTarget("cuda", 10 * major + minor, 32)

    def get_current_device(self):
        return 0


def _compile_cases(card, cases):
    fake_driver.pretend_cuda(card)
    import triton
    from torch._inductor.output_code import CompiledFxGraph
    from torch._inductor.runtime import triton_helpers
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    kernels = []

    def compile_without_loading(autotuner, *_, **__):
        if not autotuner.fn.__name__.startswith("triton_tem_"):  # The others are pointwise, and use no shared memory.
            return
        for config in autotuner.configs:
            with patch.object(triton, "compile", side_effect=keep), suppress(_Compiled):
                autotuner._precompile_config(config)

    def keep(*args, **kwargs):
        binary = triton.compiler.compile(*args, **kwargs)
        kernel = Kernel(
            name=binary.name,
            architecture=binary.asm["ptx"].partition(".target ")[2].split()[0].rstrip(","),
            shared_bytes=binary.metadata.shared,
            tensor_memory_columns=binary.metadata.tmem_size or 0,
        )
        kernels.append(kernel)
        raise _Compiled

    def refuse_to_run(*_):
        raise _Compiled

    triton.runtime.driver.set_active(_TritonDriver(card))
    triton_helpers.set_driver_to_gpu = lambda: None
    CachingAutotuner.precompile = compile_without_loading
    CompiledFxGraph.__call__ = refuse_to_run
    torch._functorch.config.force_non_lazy_backward_lowering = True
    torch._functorch.config.enable_autograd_cache = False
    torch._inductor.config.fx_graph_cache = False
    vars(torch._C).setdefault("_cuda_getCurrentRawStream", lambda index: 0)  # The generated code imports it.

    results = {}
    for key, (heads, fault) in cases.items():
        torch._dynamo.reset()
        with fault():
            for length in LENGTHS:
                with suppress(_Compiled):
                    _attend(heads, length)
        results[key] = kernels.copy()
        kernels.clear()
    return results


def _attend(heads, length):
    from longrein.trainer.backends.torch_common import attention

    def states(count, width):
        """As transformers passes them, with the heads and the nodes transposed."""
        tensor = torch.empty(1, length, count, width, dtype=heads.dtype, device="cuda:0", requires_grad=True)
        return tensor.transpose(1, 2)

    with FakeTensorMode(allow_non_fake_inputs=True):
        position_ids, ends = (torch.empty(length, dtype=torch.int32, device="cuda:0") for _ in range(2))
        mask = attention.block_mask(position_ids, ends, attention.NO_WINDOW)
        query = states(heads.queries, heads.width)
        key = states(heads.keys, heads.width)
        value = states(heads.keys, heads.value_width or heads.width)
        sinks = torch.empty(heads.queries, device="cuda:0") if heads.sinks else None
    attention._flex(query, key, value, mask, heads.width**-0.5, sinks, heads.cap)
