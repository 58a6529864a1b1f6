"""The delta transport with its parts moved by Mooncake's transfer engine: by RDMA, or by TCP where there is no card.

Mooncake listens on every interface, has no keys, and lets any peer read and write the memory that is registered with
it. So that memory only ever holds a part that is encrypted and authenticated, with a key of its own. The key goes by
the rank's HTTP server, which has a key itself.
"""

import ctypes
import functools
import mmap
import os
import secrets
import threading
from typing import Any

import msgspec
from typing_extensions import override

from longrein.engines.config import Engine
from longrein.engines.weight_sync.base import SenderContext, WeightSender
from longrein.engines.weight_sync.delta import DeltaWeightSync
from longrein.engines.weight_sync.part_server import PartServer
from longrein.engines.weight_sync.parts import PARTS_KEPT, TransferFailed
from longrein.runtime.extras import require
from longrein.runtime.threads import in_own_thread
from longrein.types.errors import LongreinError

_PURPOSE = 'trainer.weight_sync = "mooncake"'
_NONCE = bytes(12)
"""It can be constant, because no key is used twice."""
_STARTING = threading.Lock()
_abandoned: list["_RegisteredMemory"] = []
"""The memory of failed reads. Mooncake cannot cancel one, and may still write there."""


class MooncakeWeightSync(DeltaWeightSync):
    """Engine hosts read each version's changes from the ranks' memory, by RDMA. It needs the `mooncake` extra."""

    @override
    def sender(self, context: SenderContext) -> WeightSender:
        return MooncakeSender(context.host)

    @override
    def check_engine(self, engine: Engine, *, lora: bool, quantized: bool) -> None:
        if engine.url or engine.weights_url:
            setting = "engine.url" if engine.url else "engine.weights_url"
            raise ValueError(f'with {setting}, weights come from the store: use trainer.weight_sync = "delta"')

    @override
    def check_installed(self) -> None:
        _transfer_engine_class()


class MooncakeBuffer(msgspec.Struct, frozen=True, kw_only=True):
    """Where a sealed part lies in a rank's memory, and the key that opens it."""

    segment: str
    """The host and port of the rank's transfer engine."""
    pointer: int
    size: int
    key: bytes


class MooncakeSender(PartServer):
    """The sender that puts one rank's parts in registered memory, and serves only their places and keys by HTTP.

    The buffers are used in turn, since registering memory is slow, and readers remember what is registered. A reader
    so slow that its buffer is used again finds that its key does not open what it has read.
    """

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._address = msgspec.structs.replace(self._address, by_mooncake=True)
        self._engine = _transfer_engine(host)
        self._segment = f"[{host}]" if ":" in host else host
        self._segment += f":{self._engine.get_rpc_port()}"
        self._buffers: dict[int, _RegisteredMemory] = {}
        self._offers = 0

    @override
    def offer(self, number: int, part: bytes) -> None:
        key = secrets.token_bytes(32)
        sealed = _cipher(key).encrypt(_NONCE, part, None)
        buffer = self._next_buffer(len(sealed))
        buffer.memory[: len(sealed)] = sealed
        place = MooncakeBuffer(segment=self._segment, pointer=buffer.pointer, size=len(sealed), key=key)
        super().offer(number, msgspec.json.encode(place))

    def _next_buffer(self, size: int) -> "_RegisteredMemory":
        turn = self._offers % (PARTS_KEPT + 1)
        self._offers += 1
        old = self._buffers.get(turn)
        if old is None or len(old.memory) < size:
            self._buffers[turn] = _RegisteredMemory(self._engine, 2 * size)  # With room for the larger ones to come.
            if old is not None:
                old.unregister()
        return self._buffers[turn]


async def read_part(place: bytes, host: str) -> bytes:
    """Read the part that an encoded `MooncakeBuffer` points to. `host` is this machine's address."""
    return await in_own_thread(functools.partial(_read, msgspec.json.decode(place, type=MooncakeBuffer), host))


def _read(place: MooncakeBuffer, host: str) -> bytes:
    engine = _transfer_engine(host)
    from cryptography.exceptions import InvalidTag

    buffer = _RegisteredMemory(engine, place.size)
    status = engine.transfer_sync_read(place.segment, buffer.pointer, place.pointer, place.size)
    buffer.unregister()
    if status != 0:
        _abandoned.append(buffer)
        buffer.memory.madvise(mmap.MADV_DONTNEED)
        raise TransferFailed(f"Mooncake could not read {place.size:,} bytes from {place.segment}.")
    try:
        part: bytes = _cipher(place.key).decrypt(_NONCE, buffer.memory[:], None)
    except InvalidTag:
        raise TransferFailed(f"What Mooncake read from {place.segment} is not what the rank put there.") from None
    return part


class _RegisteredMemory:
    """Pages that a transfer engine, and so its peers, may read and write."""

    def __init__(self, engine: Any, size: int) -> None:
        self._engine = engine
        self.memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self.pointer = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        if engine.register_memory(self.pointer, size) != 0:
            raise TransferFailed(f"Mooncake could not register {size:,} bytes. Raise the limit of `ulimit -l`.")

    def unregister(self) -> None:
        self._engine.unregister_memory(self.pointer)


def _cipher(key: bytes) -> Any:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    return AESGCM(key)


def _transfer_engine(host: str) -> Any:
    """Return this process's transfer engine, which the first call starts."""
    with _STARTING:
        return _start_transfer_engine(host)


@functools.cache
def _start_transfer_engine(host: str) -> Any:
    engine = _transfer_engine_class()()
    # Peers tell each other of their memory, so there is no metadata server. It falls back to TCP if it finds no card.
    if engine.initialize(host, "P2PHANDSHAKE", "rdma", "") != 0:
        raise LongreinError(f"Mooncake could not start on {host}. Set MC_LOG_LEVEL=INFO to see why.")
    return engine


def _transfer_engine_class() -> Any:
    require("mooncake", "mooncake", _PURPOSE)
    require("cryptography", "mooncake", _PURPOSE)
    os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
    try:
        from mooncake.engine import TransferEngine
    except ImportError as error:
        raise LongreinError(
            f"{_PURPOSE} cannot load Mooncake: {error}. On Debian, run `apt-get install libibverbs1 libcurl4 libnuma1`."
        ) from error
    return TransferEngine
