"""What the owner of a rank is told when the rank's socket closes."""

import asyncio

import pytest

from longrein.trainer import worker_group
from longrein.types.errors import ProcessLost, first_cause

HANGS_UP = """
import os, sys, time

print("Its last words.", flush=True)
os.close(int(sys.argv[1]))
time.sleep({lifetime})
"""


@pytest.mark.parametrize(
    ("lifetime", "exit_seconds", "message"),
    [(600, 0.1, "hung up, and has not exited"), (0, 60, "Its last words.")],
    ids=["stays-alive", "exits"],
)
async def test_a_rank_that_closes_its_socket_fails_its_block(tmp_path, monkeypatch, lifetime, exit_seconds, message):
    monkeypatch.setattr(worker_group, "EXIT_SECONDS", exit_seconds)
    (tmp_path / "hangs_up.py").write_text(HANGS_UP.format(lifetime=lifetime))
    rank = worker_group.rank_process("hangs_up", tmp_path / "rank.log", {"PYTHONPATH": str(tmp_path)})
    with pytest.raises((ProcessLost, ExceptionGroup)) as failure:
        async with asyncio.timeout(20), rank as transport:
            await transport.send(b"")
    cause = first_cause(failure.value)
    assert isinstance(cause, ProcessLost)
    assert message in str(cause)
