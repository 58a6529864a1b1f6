"""Every patch that the training backends make to another library.

Nothing here runs on import. Each patch names the versions of its library that it was written for, and refuses any
other, since a patch that no longer fits may fail without a sign.
"""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta
from importlib.metadata import version
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from torch.utils._device import _device_constructors

from longrein.trainer.backends.torch_common.collectives import TorchCollectives
from longrein.types.errors import LongreinError

P = ParamSpec("P")
T = TypeVar("T")

PATCHED_VERSIONS = {"torch": ">=2.11,<3", "megatron-core": ">=0.16,<0.22"}


def _patches(library: str, versions: str | None = None) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Guard a patch, so that it applies only to these versions of `library`, or else those in `PATCHED_VERSIONS`."""

    def guard(patch: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(patch)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
            installed = version(library)
            wanted = versions or PATCHED_VERSIONS[library]
            # NVIDIA's images have pre-releases, which count as the release that they lead to.
            if Version(installed).base_version not in SpecifierSet(wanted):
                raise LongreinError(
                    f"The trainer patches {library} ({patch.__name__}), and does not know its version {installed}. "
                    f"Install '{library}{wanted}'."
                )
            return patch(*args, **kwargs)

        return guarded

    return guard


@_patches("torch")
def keep_compiled_graphs_in_order() -> None:
    """Stop dynamo from reordering its cache of graphs (pytorch#166926).

    A pipeline computes a layer again after later passes, and must then get the graph that it had the first time.
    """
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]  # noqa: FBT003


@_patches("torch", ">=2.11,<3")
def set_collective_timeout(seconds: float) -> None:
    """Give every process group this time-out, unless it is made with its own.

    A device mesh takes no time-out, and its groups would have torch's default and not that of the first group.
    """
    defaults: Any = dist.distributed_c10d
    defaults.default_pg_timeout = defaults.default_pg_nccl_timeout = timedelta(seconds=seconds)


@_patches("megatron-core")
def silence_megatron() -> None:
    """Hide Megatron's long warnings about optional libraries, and torch's about the old collectives that it calls."""
    warnings.filterwarnings("ignore", module="megatron")
    warnings.filterwarnings("ignore", "`torch.distributed.*` is deprecated")


@_patches("megatron-core")
@contextlib.contextmanager
def optimizer_setup_without_pickle() -> Iterator[None]:
    """In the block, send the keys of Megatron's parameter groups as MessagePack. It would send them as pickles."""

    def gather_keys(everyone: list[Any], keys: list[Any], group: Any = None) -> None:
        # As a dict's keys, they come back as tuples.
        gathered = TorchCollectives(group).gather_everywhere(dict.fromkeys(keys), dict[Any, None])
        everyone[:] = map(list, gathered)

    names = vars(dist)
    original = names["all_gather_object"]
    names["all_gather_object"] = gather_keys
    try:
        yield
    finally:
        names["all_gather_object"] = original


@_patches("megatron-core")
def enable_cpu_emulation() -> None:
    """Make megatron-core, which takes CUDA for granted, run on the CPU over gloo. Call this before importing it.

    It replaces parts of torch for the rest of the process's life, so it is only for trying a config without a GPU.
    """
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Megatron's fused operations would each be compiled.
    _emulate_cuda_streams()
    _emulate_cuda_tensors()

    exchange = dist.all_to_all_single

    def all_to_all_single(
        output: Any, input: Any, output_split_sizes: Any = None, input_split_sizes: Any = None, **options: Any
    ) -> Any:
        # Megatron gives the sizes as arrays, and gloo takes only lists.
        sizes: Any = [
            None if array is None else list(map(int, array)) for array in (output_split_sizes, input_split_sizes)
        ]
        return exchange(output, input, *sizes, **options)

    vars(dist)["all_to_all_single"] = all_to_all_single

    from megatron.core import tensor_parallel

    # Random states matter only to dropout, which is off.
    tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    tensor_parallel.model_parallel_cuda_manual_seed = lambda _: None


class _EmulatedStream:
    """A CUDA stream on which there is never anything to wait for."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, _: str) -> Any:
        return _EmulatedStream


def _emulate_cuda_streams() -> None:
    cuda: Any = torch.cuda  # noqa: TID251
    cuda.current_device = lambda: "cpu"
    cuda.synchronize = lambda *_, **__: None
    cuda.stream = contextlib.nullcontext
    for name in ("Stream", "current_stream", "default_stream"):
        setattr(cuda, name, _EmulatedStream)


def _emulate_cuda_tensors() -> None:
    tensor: Any = torch.Tensor
    plain_type = tensor.type

    def cuda_type(self: Any, *args: Any) -> Any:
        return plain_type(self, *args) if args else plain_type(self).replace("torch.", "torch.cuda.")

    tensor.type = cuda_type
    tensor.cuda = lambda self, *_, **__: self
    tensor.record_stream = lambda *_, **__: None
    # `with torch.device(...)` lists the functions that it applies to once, and must find the plain ones.
    _device_constructors()
    for name in ("tensor", "zeros", "ones", "empty"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))


def _on_cpu(factory: Any) -> Any:
    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make
