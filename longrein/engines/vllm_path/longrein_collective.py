"""The process group that joins a trainer's rank to an engine's workers, and what vLLM's workers do in it.

It is the group that SGLang's `/init_weights_update_group` makes, so one sender serves every engine. vLLM imports this
file in its own environment, so it may import nothing but torch.
"""

import json
import math
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"
_CHANGING_ENVIRONMENT = threading.Lock()


def open_group(store: Any, name: str, *, rank: int, size: int, backend: str, timeout: timedelta) -> Any:
    """Join a group that has nothing to do with this process's other groups. The sender is its rank 0."""
    device_type = "cuda" if backend == "nccl" else "cpu"
    for prefix in (name, f"{name}/", f"{device_type}/"):  # SGLang and torch put these before a group's keys.
        store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
    if backend == "gloo":
        return dist.ProcessGroupGloo(store, rank, size, timeout)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    with _without_watchdog():
        return dist.ProcessGroupNCCL(store, rank, size, options)


@contextmanager
def _without_watchdog() -> Iterator[None]:
    """Make the NCCL groups of the block raise when a peer is lost. Their watchdog would end the whole process."""
    with _CHANGING_ENVIRONMENT:
        before = os.environ.get(_BLOCKING_WAIT)
        os.environ[_BLOCKING_WAIT] = "1"
        try:
            yield
        finally:
            if before is None:
                del os.environ[_BLOCKING_WAIT]
            else:
                os.environ[_BLOCKING_WAIT] = before


def join_sender(request: dict[str, Any], worker: int) -> Any:
    """Join the group that the body of `/init_weights_update_group` names, as this one of the engine's workers."""
    timeout = timedelta(seconds=request["timeout"])
    address = (request["master_address"], request["master_port"])
    store = dist.TCPStore(*address, is_master=False, timeout=timeout)  # type: ignore[attr-defined]
    return open_group(
        store,
        request["group_name"],
        rank=request["rank_offset"] + worker,
        size=request["world_size"],
        backend=request["backend"],
        timeout=timeout,
    )


def receive_bucket(
    group: Any, bucket: dict[str, Sequence[Any]], device: torch.device
) -> list[tuple[str, torch.Tensor]]:
    """Receive one broadcast, and cut it into the tensors that the bucket's `names`, `dtypes` and `shapes` describe."""
    dtypes = [getattr(torch, dtype) for dtype in bucket["dtypes"]]
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(bucket["shapes"], dtypes, strict=True)]
    data = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
    group.broadcast(data, 0).wait()
    described = zip(bucket["names"], data.split(sizes), dtypes, bucket["shapes"], strict=True)
    return [(name, piece.view(dtype).view(shape)) for name, piece, dtype, shape in described]


class WorkerExtension:
    """Methods that `--worker-extension-cls` adds to each of vLLM's workers. `/collective_rpc` passes only strings."""

    rank: int
    device: torch.device
    reload_weights: Any

    def longrein_join_group(self, request: str) -> None:
        """Join a sender's group, in place of any earlier one."""
        self.longrein_group = join_sender(json.loads(request), self.rank)

    def longrein_receive_weights(self, buckets: str) -> None:
        """Reload the model from the sender's broadcasts, through vLLM's own loader."""

        def tensors() -> Iterator[tuple[str, torch.Tensor]]:
            for bucket in json.loads(buckets):
                yield from receive_bucket(self.longrein_group, bucket, self.device)

        self.reload_weights(weights_iterator=tensors())
