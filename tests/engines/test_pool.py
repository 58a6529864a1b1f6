"""A pool keeps its engines alive, and lets none serve below the version floor."""

import asyncio
import os
from contextlib import asynccontextmanager

import psutil
import pytest

from longrein.engines.clients.base import engine_session
from longrein.engines.config import BuiltinEngine, Engine
from longrein.engines.sidecar import hosting
from longrein.engines.sidecar_client import SidecarClient
from longrein.engines.weight_sync.base import ReceiverContext
from longrein.engines.weight_sync.delta import DeltaReceiver, DeltaWeightSync
from longrein.models.files import ModelFiles
from longrein.runtime.http import listen, url_of
from tests.support.engine_pool import KEY, NudgingTrainer, assert_all_hold, in_process_engines, running_pool
from tests.support.engines import read_weights
from tests.support.gateway import until


async def test_a_killed_engine_holds_nothing_up_and_serves_again_only_above_the_floor(tiny_model, tmp_path):
    config = BuiltinEngine(replicas=2)
    trainer = NudgingTrainer(DeltaWeightSync(), read_weights(tiny_model), tmp_path)
    steady, killed = in_process_engines(tiny_model, tmp_path, 2)
    may_start = asyncio.Event()
    may_start.set()
    announced = []

    @asynccontextmanager
    async def launch_when_allowed():
        await may_start.wait()
        async with killed.launch() as sidecars:
            yield sidecars

    async def listen_to(states):
        announced.append([state.version for state in states])

    receiver = DeltaReceiver(ReceiverContext(store=trainer.store, engine=config))
    async with running_pool(config, [steady.launch, launch_when_allowed], receiver) as pool:
        await pool.update_to(trainer.version, trainer.take_snapshot)
        await pool.wait_for(trainer.version, everyone=True)
        may_start.clear()
        killed.kill()
        await until(lambda: len(pool.states) == 1)
        for _ in range(2):
            await pool.update_to(trainer.step(), trainer.take_snapshot)
            await pool.wait_for(trainer.version)
        async with pool.subscribed(listen_to):
            may_start.set()
            await until(lambda: len(pool.states) == 2, 60)
        assert announced == [[2], [2, 2]]
        await assert_all_hold(pool, trainer.weights)
        assert pool.take_metrics()["engine/restarts"] == 1


@pytest.mark.slow
async def test_an_engine_whose_process_is_killed_is_started_again_and_catches_up(tiny_model, tmp_path):
    config = BuiltinEngine(env={"CUDA_VISIBLE_DEVICES": ""})
    trainer = NudgingTrainer(DeltaWeightSync(), read_weights(tiny_model), tmp_path)
    paths = {"scratch": tmp_path / "copy", "log": tmp_path / "log"}

    @asynccontextmanager
    async def launch():
        with listen("127.0.0.1", 0) as listener:
            async with engine_session() as session, hosting(config, ModelFiles(tiny_model), listener, key=KEY, **paths):
                yield [SidecarClient(session, url_of(listener), KEY)]

    receiver = DeltaReceiver(ReceiverContext(store=trainer.store, engine=config))
    async with running_pool(config, [launch], receiver) as pool:
        await pool.update_to(trainer.step(), trainer.take_snapshot)
        await pool.wait_for(trainer.version)
        next(child for child in psutil.Process().children() if "longrein.engines.builtin" in child.cmdline()).kill()
        await until(lambda: not pool.states)
        await pool.wait_for(trainer.version)
        await assert_all_hold(pool, trainer.weights)
        assert pool.take_metrics()["engine/restarts"] == 1


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"replicas": 2, "tensor_parallel": 2, "env": {"CUDA_VISIBLE_DEVICES": "0,1"}}, "must list 4 GPUs"),
        ({"tensor_parallel": 8, "data_parallel": 2, "nodes": 2}, "no data_parallel on several nodes"),
        ({"kind": "vllm", "tensor_parallel": 4, "nodes": 3}, "nodes must divide"),
        ({"replicas": 2, "dedicated_replicas": 1}, "needs colocate = true"),
        ({"replicas": 2, "dedicated_replicas": 2, "colocate": True}, "must be fewer than replicas"),
    ],
)
def test_a_layout_that_the_engine_would_refuse_is_refused_first(table, words):
    with pytest.raises(ValueError, match=words):
        Engine.model_validate({"kind": "sglang"} | table)


@pytest.mark.parametrize("kind", ["sglang", "vllm"])
def test_an_engine_finds_the_programs_of_its_own_environment_first(tmp_path, kind):
    program = tmp_path / "env/bin" / kind
    program.parent.mkdir(parents=True)
    program.touch(0o755)
    (tmp_path / kind).symlink_to(program)
    engine = Engine.model_validate({"kind": kind, "program": str(tmp_path / kind)})
    _, env = engine.launch(tmp_path, "127.0.0.1", 1, "key", 0)
    assert env["PATH"] == f"{program.parent}:{os.environ['PATH']}"
