"""What Mooncake's open ports and shared memory must not be able to do to a delta."""

import sys

import msgspec
import pytest

from longrein.engines.weight_sync import mooncake
from longrein.engines.weight_sync.mooncake import MooncakeBuffer, MooncakeSender, MooncakeWeightSync, read_part
from longrein.engines.weight_sync.parts import TransferFailed
from longrein.runtime.http import listen
from longrein.types.errors import LongreinError

HOST = "127.0.0.1"


@pytest.mark.real(area="transports")
async def test_a_part_is_sealed_in_memory_and_a_failed_read_is_an_error(offline):
    offline()
    mooncake._start_transfer_engine.cache_clear()
    sender = MooncakeSender(HOST)
    for number in range(12):  # Every buffer is used again, and has to grow.
        part = b"weights" * 3**number
        sender.offer(number, part)
        place = sender._parts[number]
        assert await read_part(place, HOST) == part
    assert not any(b"weights" in buffer.memory[:] for buffer in sender._buffers.values())

    with listen(HOST, 0) as listener:
        closed = f"{HOST}:{listener.getsockname()[1]}"
    lost_rank = msgspec.structs.replace(msgspec.json.decode(place, type=MooncakeBuffer), segment=closed)
    with pytest.raises(TransferFailed, match="could not read"):
        await read_part(msgspec.json.encode(lost_rank), HOST)

    for buffer in sender._buffers.values():
        buffer.memory[100] ^= 1
    with pytest.raises(TransferFailed, match="not what the rank put there"):
        await read_part(place, HOST)


def test_a_missing_mooncake_is_named(monkeypatch):
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.delitem(sys.modules, "mooncake", raising=False)
    monkeypatch.setattr("longrein.runtime.extras.install_command", lambda extra: f"install {extra}")
    with pytest.raises(LongreinError, match="needs mooncake, of the `mooncake` extra"):
        MooncakeWeightSync().check_installed()
