"""The messages that carry a call to a trainer rank and its reply, whatever the rank's work is.

A rank is a process with one socket to its owner. Each message on it is a header and a MessagePack body. Requests and
results are typed records, which may hold paths and NumPy arrays. Nothing is pickled.
"""

import enum
import struct
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

JobT = TypeVar("JobT")

FRAME_HEADER = struct.Struct("<QQ")
"""The id of the call, and the length of the body that follows."""


class StartRequest(msgspec.Struct, Generic[JobT], frozen=True, kw_only=True):
    """The first request to every rank, on which it joins the other ranks and loads its model."""

    job: JobT
    """What the rank is started for, such as a `TrainJob`."""
    config: str
    """The `[trainer]` table, as JSON."""
    rank: int
    rendezvous: str
    """The file:// or tcp:// URL at which the ranks find each other."""
    gpu: int
    """The index of the rank's GPU among those that its process sees."""


class CallErrorKind(enum.Enum):
    """How far a failed call reaches."""

    REFUSED = "refused"
    """The request was at fault. The caller gets a `RequestError`, and the rank goes on."""
    FAULT = "fault"
    """The rank could not do it. The caller gets a `Fault`, and the rank goes on."""
    FATAL = "fatal"
    """The rank answers no more calls, and the block that started it fails."""


class CallError(msgspec.Struct, frozen=True, kw_only=True):
    """Why a call failed, in words for the user."""

    kind: CallErrorKind
    message: str


class WorkerReply(msgspec.Struct, frozen=True, kw_only=True):
    """One rank's answer to one call."""

    result: bytes = b""
    """The encoded result, whose type the caller knows."""
    warnings: list[str] = []
    error: CallError | None = None


def encode(value: object) -> bytes:
    """Encode a request or a result."""
    return msgspec.msgpack.encode(value, enc_hook=_encode_custom)


def decode(data: bytes, value_type: Any) -> Any:
    """Decode a request or a result, and check it against its type."""
    return msgspec.msgpack.decode(data, type=value_type, dec_hook=_decode_custom)


def frame(call_id: int, body: bytes) -> bytes:
    """Put the header in front of a message's body."""
    return FRAME_HEADER.pack(call_id, len(body)) + body


def _encode_custom(value: object) -> object:
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, np.ndarray):
        return [value.dtype.str, value.shape, value.tobytes()]
    raise NotImplementedError(f"A {type(value).__name__} cannot be sent to or from a trainer rank.")


def _decode_custom(value_type: Any, value: Any) -> object:
    if value_type is Path:
        return Path(value)
    dtype, shape, data = value
    return np.frombuffer(data, dtype).reshape(shape).copy()  # The copy is writable, which torch asks for.
