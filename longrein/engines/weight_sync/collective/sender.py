"""The trainer's half of the collective transport."""

import hashlib
import itertools
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import msgspec
import numpy as np
import torch
import torch.distributed as dist
from typing_extensions import override

from longrein.engines.vllm_path.longrein_collective import open_group
from longrein.engines.weight_sync.base import SenderContext, WeightSender
from longrein.engines.weight_sync.collective.messages import (
    BroadcastRequest,
    EngineGroup,
    Rendezvous,
    TensorHashes,
    plan_buckets,
)
from longrein.runtime.accelerator import default_device
from longrein.runtime.http import listen
from longrein.runtime.threads import start_in_own_thread
from longrein.types.errors import LongreinError
from longrein.types.turns import hash_arrays
from longrein.weights.local_checkpoint import NamedTensor


class CollectiveSender(WeightSender):
    """One rank's part in broadcasting the whole model.

    Every rank gathers each tensor anyway, so the engines are dealt out among them, and all their network cards send.
    Each engine has a group of its own. One that is lost half-way is dropped, and the others get the rest.
    """

    def __init__(self, context: SenderContext, *, bucket_bytes: int, timeout: float) -> None:
        self._context = context
        self._timeout = timeout
        self._device = default_device()
        if self._device.type not in ("cpu", "cuda"):
            raise LongreinError(f'The collective transport has no backend for {self._device.type}. Use "delta".')
        self._backend: Literal["nccl", "gloo"] = "gloo"
        if self._device.type == "cuda":
            self._backend = "nccl"
            self._device = torch.device("cuda", torch.accelerator.current_device_index())  # Other threads use it.
        self._buckets = plan_buckets(context.tensors(), bucket_bytes)
        listener = listen(context.host, 0)  # Left to itself, the store would listen on every interface.
        self._store: Any = dist.TCPStore(  # type: ignore[attr-defined]
            context.host,
            listener.getsockname()[1],
            is_master=True,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        self._channels: dict[int, _Channel] = {}
        """The channel to each of this rank's engines, by the engine's number."""

    @override
    def address(self) -> bytes:
        buckets = self._buckets if self._context.rank == 0 else []
        rendezvous = Rendezvous(host=self._context.host, port=self._store.port, backend=self._backend, buckets=buckets)
        return msgspec.json.encode(rendezvous)

    @override
    def handle(self, message: bytes) -> bytes:
        request = msgspec.json.decode(message, type=BroadcastRequest)
        channels = [self._channel_to(group) for group in request.groups if group.sender == self._context.rank]
        hashes: dict[str, TensorHashes] = {}
        for tensors in self._in_buckets(self._context.tensors()):
            if self._context.rank == 0:
                hashes |= _watched_hashes(tensors, request)
            if not any(channel.is_open for channel in channels):
                continue
            data = torch.from_numpy(np.concatenate([tensor.bits.view(np.uint8) for tensor in tensors]))
            data = data.to(self._device)
            # The last bucket was on its way while this one was gathered.
            for channel in channels:
                channel.finish()
                channel.start(data)
        for channel in channels:
            channel.finish()
        return msgspec.json.encode(hashes)

    def _channel_to(self, group: EngineGroup) -> "_Channel":
        channel = self._channels.get(group.engine)
        if channel is not None and channel.group == group:
            return channel
        if channel is not None:
            channel.close()
        # A store's client serves one call at a time, so one that waits for a lost engine must not be shared.
        store = self._store.clone()
        self._channels[group.engine] = _Channel(group, store, self._backend, self._timeout)
        return self._channels[group.engine]

    def _in_buckets(self, tensors: Iterable[NamedTensor]) -> Iterator[list[NamedTensor]]:
        remaining = iter(tensors)
        for bucket in self._buckets:
            in_bucket = list(itertools.islice(remaining, len(bucket.names)))
            if [tensor.name for tensor in in_bucket] != bucket.names:
                raise LongreinError("The backend exports its tensors in another order than it did at the start.")
            yield in_bucket
        for tensor in remaining:
            raise LongreinError(f"The backend exports {tensor.name}, which it did not at the start.")


class _Channel:
    """The broadcasts to one engine. Each runs on a thread, so that no backend can hold the rank past the time-out."""

    def __init__(self, group: EngineGroup, store: Any, backend: str, timeout: float) -> None:
        self.group = group
        self.is_open = True
        self._timeout = timeout
        self._join = partial(
            open_group,
            store,
            group.name,
            rank=0,
            size=1 + group.workers,
            backend=backend,
            timeout=timedelta(seconds=timeout),
        )
        self._process_group: Any = None
        self._sending: Future[None] | None = None
        self._deadline = 0.0

    def start(self, data: torch.Tensor) -> None:
        """Begin to broadcast a bucket, unless the engine has been lost."""
        if self.is_open:
            self._deadline = time.monotonic() + self._timeout
            self._sending = start_in_own_thread(partial(self._send, data))

    def finish(self) -> None:
        """Wait for the broadcast that is under way. If it fails, the engine finds out when its group is closed."""
        if self._sending is None:
            return
        try:
            self._sending.result(max(0, self._deadline - time.monotonic()))
        except (RuntimeError, TimeoutError) as error:  # torch raises the first for every fault of a network.
            print(f"The broadcast to engine {self.group.engine} failed: {error!r}", file=sys.stderr, flush=True)
            self.close()
        self._sending = None

    def close(self) -> None:
        """Give up the group, on a thread, since that too may wait for the engine."""
        self.is_open = False
        start_in_own_thread(self._abort)

    def _send(self, data: torch.Tensor) -> None:
        if self._process_group is None:
            self._process_group = self._join()
        self._process_group.broadcast(data, 0).wait()

    def _abort(self) -> None:
        if self._process_group is not None:
            self._process_group.abort()
            self._process_group = None


def _watched_hashes(tensors: list[NamedTensor], request: BroadcastRequest) -> dict[str, TensorHashes]:
    hashes = {}
    for tensor in tensors:
        if tensor.name not in request.watched:
            continue
        as_engine = []
        if tensor.name in request.exact and tensor.dtype == "BF16":
            as_float32 = tensor.bits.astype("<u4") << 16
            as_engine = [hashlib.sha256(values.data).hexdigest() for values in (tensor.bits, as_float32)]
        hashes[tensor.name] = TensorHashes(quick=hash_arrays(tensor.bits), as_engine=as_engine)
    return hashes
