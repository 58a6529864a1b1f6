"""What a run relies on from any weight transport, and what the delta transport adds to that."""

import asyncio
import itertools
from contextlib import asynccontextmanager

import pytest

import longrein
from longrein.engines.config import BuiltinEngine
from longrein.engines.weight_sync.delta import DeltaWeightSync
from longrein.models.files import ModelFiles
from longrein.trainer.config import TrainerConfig
from longrein.weights.export import Bf16Export
from longrein.weights.local_checkpoint import LocalCheckpoint
from longrein.weights.publisher import SingleRank
from longrein.weights.store import WeightStore
from tests.support.engine_pool import NudgingTrainer, assert_all_hold, in_process_engines, running_pool
from tests.support.engines import named_tensors, read_weights
from tests.support.gateway import until


class SharedDisk(longrein.WeightSync):
    """The example of docs/explanation/weight-sync.md."""

    folder: longrein.ConfigPath

    def publisher(self, context):
        return longrein.StorePublisher(context)

    def receiver(self, context):
        return SharedDiskReceiver(context, self.folder)


class SharedDiskReceiver(longrein.WeightReceiver):
    def __init__(self, context, folder):
        super().__init__(context)
        self.folder = folder

    async def prepare(self, engine, update):
        file = self.folder / str(engine.number) / "model.safetensors"
        await asyncio.to_thread(self.context.store.materialize, update.version.number, file)
        return update.version

    async def activate(self, engine, version):
        await engine.announce_pause()
        await engine.client.reload(self.folder / str(engine.number), version.number, keep_kv=False)


class Cluster:
    """A trainer and two engines, joined by a transport."""

    def __init__(self, trainer, engines, receiver, pool):
        self.trainer = trainer
        self.engines = engines
        self.receiver = receiver
        self.pool = pool
        self.announced = []

    async def listen(self, states):
        self.announced.append(states)

    async def update(self):
        await self.pool.update_to(self.trainer.version, self.trainer.take_snapshot)

    async def assert_both_catch_up(self):
        await self.update()
        await until(lambda: [state.version for state in self.pool.states] == [self.trainer.version.number] * 2, 60)
        await assert_all_hold(self.pool, self.trainer.weights)


@pytest.fixture
def cluster_with(tiny_model, tmp_path):
    @asynccontextmanager
    async def start(transport):
        config = BuiltinEngine(replicas=2)
        sync = DeltaWeightSync()
        if transport == "delta by fsspec":
            config = BuiltinEngine(replicas=2, weights_url=f"file://{tmp_path}/transit")
        elif transport == "plugin":
            table = {"kind": f"{__name__}:SharedDisk", "folder": str(tmp_path / "shared")}
            sync = TrainerConfig.model_validate({"weight_sync": table}).weight_sync
            for number in "01":
                ModelFiles(tiny_model).copy_without_weights(tmp_path / "shared" / number)
        trainer = NudgingTrainer(sync, read_weights(tiny_model), tmp_path)
        engines = in_process_engines(tiny_model, tmp_path, 2)
        receiver = sync.receiver(longrein.ReceiverContext(store=trainer.store, engine=config, max_staleness=1))
        async with running_pool(config, [engine.launch for engine in engines], receiver) as pool:
            cluster = Cluster(trainer, engines, receiver, pool)
            async with pool.subscribed(cluster.listen):
                await cluster.assert_both_catch_up()
                yield cluster

    return start


@pytest.mark.parametrize("transport", ["delta", "delta by fsspec", "plugin"])
async def test_a_transport_keeps_the_contract(cluster_with, transport, tmp_path, subtests):
    async with cluster_with(transport) as cluster:
        trainer = cluster.trainer

        with subtests.test("each version arrives bit for bit"):
            for number in (1, 2):
                assert trainer.step().number == number
                await cluster.assert_both_catch_up()
            assert cluster.receiver.take_metrics(trainer.version)["weights/version"] == 2

        with subtests.test("an engine can miss versions"):
            for _ in range(3):
                trainer.step()
            await cluster.assert_both_catch_up()

        with subtests.test("an engine that starts again catches up"):
            cluster.engines[0].kill()
            await until(lambda: any(len(states) == 1 for states in cluster.announced[-1:]))
            trainer.step()
            await cluster.assert_both_catch_up()

        with subtests.test("no engine serves an older version than was served before"):
            for earlier, later in itertools.pairwise(filter(None, cluster.announced)):
                assert min(state.version for state in earlier) <= min(state.version for state in later)

        with subtests.test("the store can rebuild every version"):
            assert trainer.store.kept() == set(range(7))
            trainer.store.materialize(6, tmp_path / "model.safetensors")
            rebuilt = read_weights(tmp_path)
            assert rebuilt.keys() == trainer.weights.keys()
            assert all(rebuilt[name].equal(tensor) for name, tensor in trainer.weights.items())


@pytest.mark.parametrize("transport", ["delta", "delta by fsspec"])
async def test_deltas_pause_one_engine_at_a_time_and_a_spoiled_one_is_healed(cluster_with, transport, tmp_path):
    def repeat(path):
        path.write_bytes(trainer.store.delta(int(path.stem) - 1).read_bytes())

    def damage(path):
        path.write_bytes(path.read_bytes()[:-20] + bytes(20))

    def lose(path):
        path.unlink()

    async with cluster_with(transport) as cluster:
        trainer = cluster.trainer
        for _ in range(2):
            trainer.step()
            await cluster.assert_both_catch_up()
        assert max(sum(state.pausing for state in states) for states in cluster.announced) == 1
        assert trainer.snapshots_taken == 0
        metrics = cluster.receiver.take_metrics(trainer.version)
        assert metrics["weights/delta_bytes"] == len(trainer.store.delta(2).read_bytes())
        assert metrics["weights/pause_seconds"] > 0

        for spoil in (repeat, damage, lose):
            before = trainer.snapshots_taken
            spoil(trainer.store.delta(trainer.step().number))
            await cluster.assert_both_catch_up()
            assert trainer.snapshots_taken > before
        assert any(tmp_path.glob("transit/*/*")) == (transport == "delta by fsspec")
    assert not any(tmp_path.glob("transit/*"))


def test_a_version_is_what_the_export_transform_gives(tiny_model, tmp_path):
    class OnlyNorms(Bf16Export):
        def apply(self, tensors):
            return (tensor for tensor in tensors if "norm" in tensor.name)

    weights = read_weights(tiny_model)
    store = WeightStore(tmp_path / "weights")
    context = longrein.PublisherContext(
        store=store,
        scratch=tmp_path,
        snapshot_every=50,
        export_weights=lambda: named_tensors(weights),
        collectives=SingleRank(),
        transform=OnlyNorms(),
    )
    publisher = longrein.StorePublisher(context)
    first = publisher.start(0)
    snapshot = LocalCheckpoint(store.snapshot(0))
    assert {tensor.name for tensor in snapshot.digests()} == {name for name in weights if "norm" in name}
    assert snapshot.checksum == first.checksum

    weights["model.embed_tokens.weight"] += 1
    assert publisher.publish(1).checksum == first.checksum
    weights["model.norm.weight"] += 1
    assert publisher.publish(2).checksum != first.checksum
