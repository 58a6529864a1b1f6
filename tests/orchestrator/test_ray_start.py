"""What keeps a start on Ray from standing still in silence. These tests start no cluster."""

import asyncio
from types import SimpleNamespace

import pytest
import structlog

from longrein.orchestrator.launchers.ray import waiting
from longrein.orchestrator.launchers.ray.rank import OrderedSender
from tests.trainer.ranks import on_ranks


async def test_a_request_that_overtook_another_reaches_the_rank_after_it():
    sent = []

    def send(request):
        sent.append(request)
        return asyncio.Future() if request == b"save" else asyncio.sleep(0, request.upper())

    sender = OrderedSender(SimpleNamespace(send=send))
    publish, step, save = (
        asyncio.create_task(sender.send(number, request))
        for number, request in [(2, b"publish"), (1, b"step"), (0, b"save")]
    )
    assert await asyncio.gather(step, publish) == [b"STEP", b"PUBLISH"]
    assert sent == [b"save", b"step", b"publish"] and save.cancel()


async def test_a_long_wait_says_what_it_is_for_ever_more_rarely(monkeypatch):
    monkeypatch.setattr(waiting, "FIRST_REPORT_SECONDS", 0.01)
    with structlog.testing.capture_logs() as lines:
        async with waiting.waiting_for("the ranks"):
            while len(lines) < 3:
                await asyncio.sleep(0.001)
    expected = [f"After {seconds} s, the run still waits for the ranks." for seconds in (0.01, 0.02, 0.04)]
    assert [line["event"] for line in lines[:3]] == expected


def group_timeouts(runtime, layout):
    groups = [runtime.dims.data.get_group(), runtime.dims.shards.get_group(), runtime.dims.checkpoint_group]
    return [group._get_backend(runtime.dims.device).options._timeout.total_seconds() for group in groups]


@pytest.mark.slow
def test_every_group_of_ranks_has_the_collective_timeout():
    assert on_ranks({"collective_timeout": 77}, [(group_timeouts,)]) == [[77] * 3]
