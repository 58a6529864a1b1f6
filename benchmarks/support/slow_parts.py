"""Parts that take longer on purpose. They sleep, as a part does that waits for a daemon, a device or a judge."""

import asyncio
import time
from contextlib import asynccontextmanager

from longrein.engines.config import BuiltinEngine
from longrein.sandboxes.providers.bubblewrap import BubblewrapSandboxes
from longrein.trainer.algorithms.losses import DPPO

_SLOW_ENGINE = """
import runpy, time
from longrein.engines.builtin.scheduler import Scheduler
step = Scheduler.step
Scheduler.step = lambda self: (time.sleep(0.3), step(self))[1]
runpy.run_module("longrein.engines.builtin", run_name="__main__")
"""


class SlowSandboxes(BubblewrapSandboxes):
    @asynccontextmanager
    async def start(self, box):
        await asyncio.sleep(1.5)
        async with super().start(box) as running:
            yield running


class SlowEngine(BuiltinEngine):
    def launch(self, *arguments):
        (python, _, _, *rest), env = super().launch(*arguments)
        return [python, "-c", _SLOW_ENGINE, *rest], env


class SlowLoss(DPPO):
    def __call__(self, logprobs, targets):
        time.sleep(0.05 * len(logprobs) * logprobs.requires_grad)
        return super().__call__(logprobs, targets)


def letters(attempt):
    time.sleep(attempt.task.metadata["seconds"])
    return sum(map(ord, attempt.replies[0])) % 100 / 100
