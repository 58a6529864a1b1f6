import asyncio

import pytest

from longrein.runtime.supervise import RestartPolicy, supervise
from longrein.types.errors import Fault, LongreinError, ProcessLost


class Work:
    """Each start takes the next letter: "h" is healthy and then fails, "f" only fails, and "." returns."""

    def __init__(self, script, error=ProcessLost):
        self.script = script
        self.error = error
        self.starts = 0
        self.causes = []

    async def start(self, mark_healthy):
        letter = self.script[self.starts]
        self.starts += 1
        if letter == "h":
            mark_healthy()
        if letter != ".":
            raise self.error(f"start {self.starts}")

    async def on_restart(self, cause):
        self.causes.append(str(cause))

    def run(self, **policy):
        return supervise(self.start, RestartPolicy(**policy), on_restart=self.on_restart)


async def test_three_restarts_in_a_row_are_the_limit_and_health_resets_the_count():
    work = Work("hffhfff.")
    with pytest.raises(ProcessLost, match="start 7"):
        await work.run()
    assert work.causes == [f"start {number}" for number in range(1, 7)]


async def test_work_that_never_was_healthy_is_restarted_only_if_the_policy_says_so():
    with pytest.raises(ProcessLost, match="start 1"):
        await Work("f.").run()
    work = Work("ffffff.")
    await work.run(must_start_once=False, max_restarts=None)
    assert work.starts == 7


@pytest.mark.parametrize(
    ("error", "policy"),
    [(LongreinError, {"restart_on": (Fault,)}), (ProcessLost, {"fatal": (ProcessLost,)}), (ZeroDivisionError, {})],
)
async def test_an_error_that_a_restart_cannot_cure_is_raised(error, policy):
    work = Work("h.", error)
    with pytest.raises(error):
        await work.run(**policy)
    assert work.starts == 1


async def test_work_that_fails_as_it_is_cancelled_is_not_restarted():
    running = asyncio.Event()
    work = Work("")

    async def start(mark_healthy):
        mark_healthy()
        running.set()
        try:
            await asyncio.Future()
        finally:
            raise ProcessLost("It was killed.")

    supervising = asyncio.create_task(supervise(start, RestartPolicy(), on_restart=work.on_restart))
    await running.wait()
    supervising.cancel()
    await asyncio.wait([supervising])
    assert supervising.cancelled()
    assert work.causes == []
