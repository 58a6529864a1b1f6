"""What the judge and a worker tell each other: JSON messages, and where in the worker's memory a tensor lies."""

import ctypes
import functools
import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

_MESSAGE_BYTES = 2**17
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1


def send(channel: socket.socket, message: Any) -> None:
    """Send one JSON message."""
    channel.send(json.dumps(message).encode())


def receive(channel: socket.socket) -> Any:
    """Receive one JSON message."""
    return json.loads(channel.recv(_MESSAGE_BYTES))


@dataclass(frozen=True, kw_only=True)
class TensorLayout:
    """A tensor's type, shape and strides, without its values."""

    dtype: torch.dtype
    shape: list[int]
    strides: list[int]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorLayout":
        """Return a tensor's layout."""
        return cls(dtype=tensor.dtype, shape=list(tensor.shape), strides=list(tensor.stride()))

    @classmethod
    def from_json(cls, described: dict[str, Any]) -> "TensorLayout":
        """Read what `to_json` wrote."""
        return cls(dtype=_DTYPES[described["dtype"]], shape=described["shape"], strides=described["strides"])

    def to_json(self) -> dict[str, Any]:
        """Return the layout as a JSON object."""
        return {"dtype": str(self.dtype), "shape": self.shape, "strides": self.strides}

    @property
    def elements(self) -> int:
        """The number of elements."""
        return torch.Size(self.shape).numel()

    @property
    def span(self) -> int:
        """The room from the first element to the last, in elements and with any gaps."""
        if self.elements == 0:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


def locate(tensor: torch.Tensor) -> dict[str, Any]:
    """Describe a worker's tensor so that the judge can open it as a `RemoteTensor`. Nothing is copied."""
    place = TensorLayout.of(tensor).to_json()
    if not tensor.is_cuda or tensor.numel() == 0:
        return place | {"address": tensor.data_ptr()}
    base = ctypes.c_uint64()
    size = ctypes.c_size_t()
    handle = _IpcHandle()
    _cuda("cuMemGetAddressRange_v2", ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(tensor.data_ptr()))
    _cuda("cuIpcGetMemHandle", ctypes.byref(handle), base)
    return place | {"allocation": bytes(handle).hex(), "address": tensor.data_ptr() - base.value}


class RemoteTensor:
    """A tensor in a worker's memory, which the judge reads and writes while the worker is frozen."""

    def __init__(self, layout: TensorLayout, address: int) -> None:
        self.layout = layout
        self.address = address

    def read(self, start: int, count: int) -> torch.Tensor:
        """Return a part of its span as a flat tensor."""
        raise NotImplementedError

    def write(self, flat: torch.Tensor) -> None:
        """Fill its span from a flat tensor."""
        raise NotImplementedError

    def whole(self) -> torch.Tensor:
        """Return a copy of the tensor."""
        return self.read(0, self.layout.span).as_strided(self.layout.shape, self.layout.strides)


@contextmanager
def opened(place: dict[str, Any], process_memory: int) -> Iterator[RemoteTensor]:
    """Open a tensor that `locate` described. `process_memory` is the worker's /proc/PID/mem."""
    layout = TensorLayout.from_json(place)
    if "allocation" not in place:
        yield _HostTensor(layout, place["address"], process_memory)
        return
    base = ctypes.c_uint64()
    handle = _IpcHandle.from_buffer_copy(bytes.fromhex(place["allocation"]))
    torch.cuda.synchronize()  # The driver's calls need the context that this makes current.
    _cuda("cuIpcOpenMemHandle_v2", ctypes.byref(base), handle, _CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
    try:
        yield _DeviceTensor(layout, base.value + place["address"])
    finally:
        torch.cuda.synchronize()
        _cuda("cuIpcCloseMemHandle", base)


class _HostTensor(RemoteTensor):
    def __init__(self, layout: TensorLayout, address: int, process_memory: int) -> None:
        super().__init__(layout, address)
        self.process_memory = process_memory

    def read(self, start: int, count: int) -> torch.Tensor:
        flat = torch.empty(count, dtype=self.layout.dtype)
        self._transfer(os.preadv, flat, self.address + start * flat.element_size())
        return flat

    def write(self, flat: torch.Tensor) -> None:
        self._transfer(os.pwritev, flat, self.address)

    def _transfer(self, system_call: Any, flat: torch.Tensor, address: int) -> None:
        size = flat.numel() * flat.element_size()
        buffer = memoryview((ctypes.c_char * size).from_address(flat.data_ptr()))
        done = 0
        while done < size:
            moved = system_call(self.process_memory, [buffer[done:]], address + done)
            if moved == 0:
                raise OSError("A worker's memory has gone.")
            done += moved


class _DeviceTensor(RemoteTensor):
    """Its copies run on the default stream, which is torch's too, so they keep their order with torch's work."""

    def read(self, start: int, count: int) -> torch.Tensor:
        flat = torch.empty(count, dtype=self.layout.dtype, device="cuda")
        self._copy(flat.data_ptr(), self.address + start * flat.element_size(), count)
        return flat

    def write(self, flat: torch.Tensor) -> None:
        self._copy(self.address, flat.data_ptr(), flat.numel())

    def _copy(self, target: int, source: int, count: int) -> None:
        size = ctypes.c_size_t(count * self.layout.dtype.itemsize)
        _cuda("cuMemcpyDtoD_v2", ctypes.c_uint64(target), ctypes.c_uint64(source), size)


class _IpcHandle(ctypes.Structure):
    """CUipcMemHandle. torch's own way to share a tensor needs pickle, which the judge cannot take from an answer."""

    _fields_ = [("reserved", ctypes.c_ubyte * 64)]


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _cuda(function: str, *arguments: Any) -> None:
    status = getattr(_driver(), function)(*arguments)
    if status:
        raise OSError(f"{function} failed with CUDA error {status}.")
