"""Importing this makes megatron-core, which takes CUDA for granted, run on the CPU over gloo."""

import contextlib
import functools
import os
from typing import Any

import torch

cuda: Any = torch.cuda
tensor: Any = torch.Tensor
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Its fused operations would each be compiled.


class _Stream:
    """There is nothing to wait for."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, _: str) -> Any:
        return _Stream


cuda.current_device = lambda: "cpu"
cuda.synchronize = tensor.record_stream = lambda *_, **__: None
cuda.Stream = cuda.current_stream = cuda.default_stream = _Stream
cuda.stream = contextlib.nullcontext
tensor.cuda = lambda self, *_, **__: self
_type = tensor.type
tensor.type = lambda self, *args: _type(self, *args) if args else _type(self).replace("torch.", "torch.cuda.")


def _on_cpu(factory: Any) -> Any:
    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> Any:
        return factory(*args, **kwargs | {"device": "cpu"} if kwargs.get("device") == "cuda" else kwargs)

    return make


for _name in ("tensor", "zeros", "ones", "empty"):
    setattr(torch, _name, _on_cpu(getattr(torch, _name)))


def _all_to_all(output: Any, input: Any, *, group: Any, async_op: bool = False, **sizes: Any) -> Any:
    listed = {name: None if each is None else list(map(int, each)) for name, each in sizes.items()}
    return _exchange(output, input, group=group, async_op=async_op, **listed)


_exchange, torch.distributed.all_to_all_single = torch.distributed.all_to_all_single, _all_to_all  # type: ignore[assignment]

from megatron.core import tensor_parallel  # noqa: E402

# Random states matter only to dropout, which is off.
tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
tensor_parallel.model_parallel_cuda_manual_seed = lambda _: None
