"""How the judge and a worker pass tensors: in memory files, over a socket, and never by pickle."""

import json
import mmap
import os
import socket
from typing import Any

import torch

_ALIGN = 64
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


def write(values: list[Any]) -> tuple[int, list[Any]]:
    """A new memory file with the tensors, and a description of all the values."""
    file, offset, described = os.memfd_create("tensors", os.MFD_ALLOW_SEALING), 0, list[Any]()
    for value in values:
        if not isinstance(value, torch.Tensor):
            described.append({"value": value})
            continue
        data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
        described.append({"dtype": str(value.dtype), "shape": list(value.shape), "offset": offset})
        done = 0
        while done < len(data):
            done += os.pwrite(file, data[done:], offset + done)
        offset += -(-len(data) // _ALIGN) * _ALIGN
    os.ftruncate(file, offset + _ALIGN)
    return file, described


def read(file: int, described: list[Any], *, shared: bool) -> list[Any]:
    """With `shared`, a change to a tensor reaches the file."""
    memory = torch.frombuffer(mmap.mmap(file, 0, mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE), dtype=torch.uint8)

    def tensor(dtype: str, shape: list[int], offset: int) -> torch.Tensor:
        kind = _DTYPES[dtype]
        return memory[offset : offset + torch.Size(shape).numel() * kind.itemsize].view(kind).reshape(shape)

    return [each["value"] if "value" in each else tensor(**each) for each in described]


def send(channel: socket.socket, message: Any, file: int | None = None) -> None:
    socket.send_fds(channel, [json.dumps(message).encode()], [] if file is None else [file])


def receive(channel: socket.socket) -> tuple[Any, int | None]:
    data, files, _, _ = socket.recv_fds(channel, 2**16, 1)
    return json.loads(data or b'{"problem": "it exited"}'), files[0] if files else None


def load(code: str) -> dict[str, Any]:
    names: dict[str, Any] = {"__name__": "problem"}
    exec(code, names)
    return names


def run(model: Any, inputs: list[Any], device: str) -> list[Any]:
    with torch.no_grad():
        output = model(*(each.to(device) if isinstance(each, torch.Tensor) else each for each in inputs))
    return list(output) if isinstance(output, tuple | list) else [output]
