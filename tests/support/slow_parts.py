"""Parts that take longer on purpose. They sleep, as a part does that waits for a daemon, a device or a judge."""

import asyncio
import sys
import time
from contextlib import asynccontextmanager

from longrein.engines.config import BuiltinEngine
from longrein.sandboxes.providers.bubblewrap import BubblewrapConfig, BubblewrapProvider
from longrein.trainer.algorithms.losses import DPPO

_SLOW_ENGINE = """
import time
from longrein.engines.builtin.process import main
from longrein.engines.builtin.scheduler import Scheduler

class SlowScheduler(Scheduler):
    def step(self):
        time.sleep(0.3)
        super().step()

main(SlowScheduler)
"""


class SlowSandboxes(BubblewrapConfig):
    def build(self):
        return SlowProvider(self)


class SlowProvider(BubblewrapProvider):
    @asynccontextmanager
    async def start(self, launch):
        await asyncio.sleep(1.5)
        async with super().start(launch) as handle:
            yield handle


class SlowEngine(BuiltinEngine):
    def executable(self):
        return [sys.executable, "-c", _SLOW_ENGINE]


class SlowLoss(DPPO):
    def __call__(self, logprobs, targets):
        time.sleep(0.05 * len(logprobs) * logprobs.requires_grad)
        return super().__call__(logprobs, targets)


def letters(attempt):
    time.sleep(attempt.task.metadata["seconds"])
    return sum(map(ord, attempt.replies[0])) % 100 / 100
