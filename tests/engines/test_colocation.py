"""Colocated engines sleep through the trainer's turn, and dedicated ones go on serving."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from longrein.engines.clients.sglang import SGLangClient
from longrein.engines.config import BuiltinEngine
from longrein.engines.weight_sync.base import ReceiverContext
from longrein.engines.weight_sync.delta import DeltaReceiver, DeltaWeightSync
from longrein.types.errors import Fault
from longrein.weights.store import WeightStore
from tests.support.engine_pool import NudgingTrainer, assert_all_hold, in_process_engines, running_pool
from tests.support.engines import read_weights
from tests.support.gateway import until


@pytest.fixture
def routes(monkeypatch):
    """The routes that have been called on each engine, by its URL."""
    called = {}
    call = SGLangClient.call

    async def record(client, method, route, body=None):
        called.setdefault(client.url, []).append(route)
        return await call(client, method, route, body)

    monkeypatch.setattr(SGLangClient, "call", record)
    return called


async def test_a_dedicated_engine_takes_new_weights_while_a_colocated_one_sleeps(tiny_model, tmp_path, routes):
    config = BuiltinEngine(replicas=2, dedicated_replicas=1, colocate=True)
    trainer = NudgingTrainer(DeltaWeightSync(), read_weights(tiny_model), tmp_path)
    receiver = DeltaReceiver(ReceiverContext(store=trainer.store, engine=config, max_staleness=1))
    launches = [engine.launch for engine in in_process_engines(tiny_model, tmp_path, 2)]
    announced = []

    async def listen_to(states):
        announced.append([state.version for state in states])

    async with running_pool(config, launches, receiver) as pool:
        await pool.update_to(trainer.version, trainer.take_snapshot)
        await pool.wait_for(trainer.version, everyone=True)
        await pool.turns.sleep()
        [dedicated] = pool.states
        [colocated] = routes.keys() - {dedicated.url}
        await pool.update_to(trainer.step(), trainer.take_snapshot)
        await pool.wait_for(trainer.version)
        await asyncio.sleep(0.2)
        assert routes[colocated][-2:] == ["/pause_generation", "/release_memory_occupation"]
        assert "/release_memory_occupation" not in routes[dedicated.url]

        async with pool.subscribed(listen_to):
            await pool.turns.wake()
            await until(lambda: len(pool.states) == 2)
        assert announced[-1] == [1, 1] and not any(0 in versions for versions in announced)
        await assert_all_hold(pool, trainer.weights)
        assert pool.take_metrics()["engine/restarts"] == 0


async def test_the_trainer_waits_for_an_engine_that_is_starting(tiny_model, tmp_path, routes):
    [engine] = in_process_engines(tiny_model, tmp_path, 1)
    may_load = asyncio.Event()

    @asynccontextmanager
    async def launch_slowly():
        await may_load.wait()
        async with engine.launch() as sidecars:
            yield sidecars

    async with running_pool(BuiltinEngine(colocate=True), [launch_slowly], None) as pool:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.2):
                await pool.turns.sleep()
        may_load.set()
        await pool.turns.sleep()
        [called] = routes.values()
        assert called.count("/release_memory_occupation") == 1 and not pool.states
        await pool.turns.wake()
        await pool.wait_for(None)


@pytest.mark.parametrize("failure", ["dies", "refuses to sleep"])
async def test_an_engine_that_fails_comes_back_only_after_the_trainers_turn(tiny_model, tmp_path, monkeypatch, failure):
    [engine] = in_process_engines(tiny_model, tmp_path, 1)
    launches = []

    def launch():
        launches.append(engine.launch())
        return launches[-1]

    async def refuse(_):
        raise Fault("Memory was not released.")

    async with running_pool(
        BuiltinEngine(colocate=True).model_copy(update={"start_timeout": 0.1}), [launch], None
    ) as pool:
        await pool.wait_for(None)
        if failure == "dies":
            engine.kill()
        else:
            monkeypatch.setattr(SGLangClient, "offload", refuse)
        await pool.turns.sleep()
        assert not engine.running
        await asyncio.sleep(0.25)  # Five times the pause before a restart.
        assert len(launches) == 1  # The run has not given it up, though that is past its start_timeout.
        pool.config = BuiltinEngine(colocate=True)
        await pool.turns.wake()
        await until(lambda: pool.states, 60)
        assert pool.take_metrics()["engine/restarts"] == 1


async def test_with_no_staleness_every_engine_reloads_at_once(tmp_path):
    all_loading = asyncio.Barrier(4)

    async def load(version, *, keep_kv):
        await all_loading.wait()
        return 0.0

    receiver = DeltaReceiver(ReceiverContext(store=WeightStore(tmp_path), engine=BuiltinEngine(replicas=4)))
    engine = SimpleNamespace(sidecars=[SimpleNamespace(load=load)], announce_pause=lambda: asyncio.sleep(0))
    async with asyncio.timeout(5):
        assert await asyncio.gather(*(receiver.activate(engine, None) for _ in range(4))) == [None] * 4
