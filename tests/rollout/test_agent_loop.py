import asyncio

import pytest

from longrein.rollout.agent_loop import AgentLoop
from longrein.runtime.threads import in_own_thread


@pytest.mark.parametrize("fails", [False, True])
async def test_what_an_agent_leaves_running_is_ended_without_a_search_of_the_process(fails, monkeypatch):
    ended = []
    held = []

    async def background():
        try:
            await asyncio.sleep(3600)
        finally:
            await asyncio.sleep(0)
            ended.append("task")

    async def stream():
        try:
            yield
        finally:
            await asyncio.sleep(0)
            ended.append("generator")

    async def agent():
        held.extend([asyncio.ensure_future(background()), stream()])
        await anext(held[1])
        await asyncio.to_thread(int)
        if fails:
            raise ValueError("no answer")
        return "answer"

    loop = AgentLoop()
    main = loop.create_task(agent())
    with monkeypatch.context() as patch:
        patch.delattr(asyncio.tasks, "all_tasks")
        patch.delattr(asyncio, "all_tasks")
        [result] = await asyncio.gather(in_own_thread(lambda: loop.run_and_close(main)), return_exceptions=True)
    assert str(result) == ("no answer" if fails else "answer")
    assert ended == ["task", "generator"]
    assert loop.is_closed()
