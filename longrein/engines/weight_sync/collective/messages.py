"""What the two halves of the collective transport tell each other, and how a model is cut into broadcasts."""

import math
import re
from collections.abc import Iterable
from typing import Literal

import msgspec

from longrein.weights.local_checkpoint import NamedTensor

_TORCH_DTYPES = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "I64": ("int64", 8),
    "I32": ("int32", 4),
    "I8": ("int8", 1),
    "U8": ("uint8", 1),
    "BOOL": ("bool", 1),
}
"""Each of safetensors' dtypes, with its name in torch and the bytes of an element."""


class Bucket(msgspec.Struct, kw_only=True):
    """The tensors of one broadcast, in which their bytes lie end to end. The fields have SGLang's names."""

    names: list[str] = []
    dtypes: list[str] = []
    shapes: list[tuple[int, ...]] = []


class Rendezvous(msgspec.Struct, frozen=True, kw_only=True):
    """Where engines meet one rank, and what they will get from it."""

    host: str
    port: int
    backend: Literal["nccl", "gloo"]
    buckets: list[Bucket]
    """The whole model, in the order in which it is sent. Only rank 0 gives it."""


class EngineGroup(msgspec.Struct, frozen=True, kw_only=True):
    """The process group of one engine's workers and the rank that sends to them."""

    engine: int
    """The engine's number."""
    sender: int
    """The number of the trainer's rank."""
    name: str
    """It is another whenever the engine or the trainer has been started again."""
    workers: int


class BroadcastRequest(msgspec.Struct, frozen=True, kw_only=True):
    """A request to the ranks to send the present weights. The answer is `TensorHashes` by name."""

    groups: list[EngineGroup]
    watched: list[str]
    """The tensors to hash, for the proof."""
    exact: list[str]
    """Those of them to hash as an engine does, too."""


class TensorHashes(msgspec.Struct, frozen=True, kw_only=True):
    """The hashes of a tensor that was sent."""

    quick: str
    as_engine: list[str]
    """The SHA-256 of its values in each dtype that an engine may hold them in, if that was asked for."""


def plan_buckets(tensors: Iterable[NamedTensor], limit_bytes: int) -> list[Bucket]:
    """Cut the tensors, in order, into buckets. Only a large tensor or attention module takes one over the limit.

    An attention module is never cut. Some of SGLang's loaders fuse two of its tensors only if they come in one call,
    and otherwise drop both without an error.
    """
    forms = [(tensor.name, tensor.dtype, tensor.shape) for tensor in tensors]
    last_of_module = {_attention_module(name): index for index, (name, _, _) in enumerate(forms)}
    buckets: list[Bucket] = []
    used_bytes = 0
    uncut_until = -1
    for index, (name, stored_dtype, shape) in enumerate(forms):
        dtype, width = _TORCH_DTYPES[stored_dtype]
        size = math.prod(shape) * width
        is_full = used_bytes + size > limit_bytes and index > uncut_until
        is_aligned = used_bytes % width == 0
        if not buckets or is_full or not is_aligned:
            buckets.append(Bucket())
            used_bytes = 0
        buckets[-1].names.append(name)
        buckets[-1].dtypes.append(dtype)
        buckets[-1].shapes.append(shape)
        used_bytes += size
        uncut_until = max(uncut_until, last_of_module[_attention_module(name)])
    return buckets


def _attention_module(name: str) -> str:
    """Return the name of the attention module that a tensor is in, or else the tensor's own name."""
    match = re.match(r".*(attn|attention)\.", name)
    return match[0] if match else name
