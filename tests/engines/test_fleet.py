"""Real engine processes are kept at the trainer's version, whatever happens to them or to the deltas."""

import asyncio
import itertools
from contextlib import AsyncExitStack
from functools import partial

import psutil
import pytest

from longrein.engines.clients.base import engine_session
from longrein.engines.clients.sglang import SGLangClient
from longrein.engines.config import BuiltinEngine, Engine
from longrein.engines.weight_sync import WeightSync
from longrein.models.files import ModelFiles
from longrein.orchestrator.parts import local_launches, start_fleet
from longrein.runtime.run_folder import RunFolder
from longrein.weights.publisher import Publisher
from longrein.weights.store import WeightStore
from tests.support.engines import assert_engine_holds, named_tensors, nudged, read_weights
from tests.support.gateway import until


class Trial:
    def __init__(self, model, folder, url):
        self.weights, self.store, self.told, self.snapshots = read_weights(model), WeightStore(folder / "w"), [], 0
        self.publisher = Publisher(self.store, folder, 50, lambda: named_tensors(self.weights))
        self.supply = WeightSync(self.store, url)
        self.supply.trained_by(self.snapshot)
        self.publisher.start(0)

    async def snapshot(self):
        self.snapshots += 1
        self.publisher.snapshot()
        return self.publisher.version

    async def listen(self, states):
        self.told.append(states)

    def publish(self):
        self.weights = nudged(self.weights, step := self.publisher.version.step + 1)
        return self.publisher.publish(step)

    async def assert_both_reach(self, version):
        await self.fleet.want(version)
        await until(lambda: [state.version for state in self.fleet.states] == [version.number] * 2, 120)
        for state in self.fleet.states:
            engine = SGLangClient(self.session, state.url, self.fleet.key)
            assert_engine_holds(await engine.call("POST", "/weights_checker", {"action": "raw_checksum"}), self.weights)

    async def engines_update_in_turn(self):
        for _ in range(3):
            await self.assert_both_reach(self.publish())
        assert max(sum(state.pausing for state in states) for states in self.told) == 1 and not self.snapshots

    async def a_damaged_a_lost_and_a_repeated_delta_are_healed_from_a_snapshot(self):
        def damage(path):
            path.write_bytes(path.read_bytes()[:-20] + bytes(20))

        def repeat(path):
            path.write_bytes(self.store.delta(int(path.stem) - 1).read_bytes())

        for spoil in (repeat, damage, lambda path: path.unlink()):
            before, version = self.snapshots, self.publish()
            spoil(self.store.delta(version.number))
            await self.assert_both_reach(version)
            assert self.snapshots > before

    async def a_killed_engine_holds_nothing_up_and_catches_up_by_itself(self):
        next(each for each in psutil.Process().children() if "longrein.engines.builtin" in each.cmdline()).kill()
        await until(lambda: len(self.fleet.states) == 1)
        for _ in range(2):
            await self.fleet.want(version := self.publish())
            await self.fleet.reached(version)
        assert len(self.fleet.states) == 1
        await self.assert_both_reach(version)
        assert self.fleet.take_metrics()["engine/restarts"] == 1
        for earlier, later in itertools.pairwise(filter(None, self.told)):
            assert min(state.version for state in earlier) <= min(state.version for state in later)


@pytest.mark.parametrize("by", ["http", "fsspec"])
async def test_a_fleet_follows_the_trainer(by, tiny_model, tmp_path, subtests):
    config = BuiltinEngine(replicas=2, env={"CUDA_VISIBLE_DEVICES": ""})
    trial = Trial(tiny_model, tmp_path, f"file://{tmp_path}/transit" if by == "fsspec" else None)
    async with AsyncExitStack() as stack:
        launches = partial(local_launches, stack, config, ModelFiles(tiny_model), RunFolder(tmp_path), seed=0, env={})
        trial.fleet = await start_fleet(stack, config, launches, trial.supply)
        trial.session = await stack.enter_async_context(engine_session())
        await stack.enter_async_context(trial.fleet.telling(trial.listen))
        await trial.assert_both_reach(trial.publisher.version)
        clauses = [trial.engines_update_in_turn, trial.a_damaged_a_lost_and_a_repeated_delta_are_healed_from_a_snapshot]
        for clause in clauses + [trial.a_killed_engine_holds_nothing_up_and_catches_up_by_itself] * (by == "http"):
            with subtests.test(clause.__name__):
                async with asyncio.timeout(200):
                    await clause()
    assert any(tmp_path.glob("transit/*/*")) == (by == "fsspec")
    await trial.supply.close()
    assert not any(tmp_path.glob("transit/*"))


async def test_a_colocated_engine_that_dies_comes_back_only_once_the_trainer_has_ended(tiny_model, tmp_path):
    def engines():
        return [each for each in psutil.Process().children() if "longrein.engines.builtin" in each.cmdline()]

    config = BuiltinEngine(colocate=True, env={"CUDA_VISIBLE_DEVICES": ""})
    async with AsyncExitStack() as stack:
        launches = partial(local_launches, stack, config, ModelFiles(tiny_model), RunFolder(tmp_path), seed=0, env={})
        fleet = await start_fleet(stack, config, launches, None)
        await fleet.reached(None)
        engines()[0].kill()
        async with fleet.making_room():
            await asyncio.sleep(4)
            assert not fleet.states and not engines()
        await until(lambda: fleet.states, 120)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"replicas": 2, "tensor_parallel": 2, "env": {"CUDA_VISIBLE_DEVICES": "0,1"}}, "must list 4 GPUs"),
        ({"tensor_parallel": 8, "data_parallel": 2, "nodes": 2}, "no data_parallel on several nodes"),
        ({"kind": "vllm", "tensor_parallel": 4, "nodes": 3}, "nodes must divide"),
    ],
)
def test_a_layout_that_the_engine_would_refuse_is_refused_first(table, words):
    with pytest.raises(ValueError, match=words):
        Engine.model_validate({"kind": "sglang"} | table)
