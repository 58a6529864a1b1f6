"""A pool of built-in engines inside the test's process, and a trainer with no model to feed it."""

import asyncio
from contextlib import asynccontextmanager

import msgspec

from longrein.engines.clients.base import engine_session
from longrein.engines.clients.sglang import SGLangClient
from longrein.engines.pool import EnginePool
from longrein.engines.weight_sync.base import SenderContext
from longrein.runtime.processes import background_task
from longrein.testing.in_process_engine import InProcessEngine
from longrein.weights.background import BackgroundPublisher
from longrein.weights.publisher import PublisherContext, SingleRank
from longrein.weights.store import WeightStore
from tests.support.engines import assert_engine_holds, named_tensors, nudged

KEY = "key"


class NudgingTrainer:
    """Publishes `weights` as one rank does, and is its own `TrainerLink`. Each step changes a twentieth of them."""

    def __init__(self, sync, weights, folder, policy="policy", adapter=None):
        self.weights = weights
        self.store = WeightStore(folder / "weights", policy)
        self.snapshots_taken = 0
        context = PublisherContext(
            store=self.store,
            scratch=folder,
            snapshot_every=50,
            export_weights=lambda: named_tensors(self.weights),
            collectives=SingleRank(),
        )
        self.sender = sync.sender(SenderContext(rank=0, ranks=1, host="127.0.0.1", tensors=context.tensors))
        self.addresses = [self.sender.address()]
        self.publisher = BackgroundPublisher(context, on_delta=self._offer)
        self.publisher.start(0, adapter)

    def _offer(self, number, part):
        self.sender.offer(number, msgspec.msgpack.encode(part))

    async def wait_until_stored(self):
        pass

    @asynccontextmanager
    async def between_steps(self):
        yield self.version

    async def call_senders(self, message):
        return await asyncio.to_thread(self.sender.handle, message)

    @property
    def version(self):
        return self.publisher.version

    def step(self, change=nudged):
        step = self.version.step + 1
        self.weights = change(self.weights, step)
        return self.publisher.publish(step)

    async def take_snapshot(self):
        self.snapshots_taken += 1
        self.publisher.snapshot()
        return self.version


def in_process_engines(model, folder, count):
    return [InProcessEngine(model, folder / f"engine-{number}", key=KEY) for number in range(count)]


@asynccontextmanager
async def running_pool(config, launches, receiver):
    pool = EnginePool(config, KEY, launches, receiver, poll_seconds=0.05)
    try:
        async with asyncio.timeout(200), background_task(pool.run()):
            yield pool
    finally:
        if receiver is not None:
            await receiver.close()


async def assert_all_hold(pool, weights):
    """Compare each serving engine's own hashes of its parameters with those of `weights`."""
    assert pool.states
    async with engine_session() as session:
        for state in pool.states:
            engine = SGLangClient(session, state.url, pool.key)
            assert_engine_holds(await engine.call("POST", "/weights_checker", {"action": "raw_checksum"}), weights)
