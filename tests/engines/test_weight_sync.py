"""What a run relies on from any weight transport, and how each of ours gets over a transfer that fails."""

import asyncio
import itertools
from contextlib import asynccontextmanager

import msgspec
import pytest
import torch

import longrein
from longrein.engines.builtin.receiving import BroadcastSession
from longrein.engines.config import BuiltinEngine
from longrein.engines.failed_proof import WrongWeights
from longrein.engines.vllm_path.longrein_collective import receive_bucket
from longrein.engines.weight_sync.base import TrainerLost
from longrein.engines.weight_sync.collective.config import CollectiveWeightSync
from longrein.engines.weight_sync.collective.messages import plan_buckets
from longrein.engines.weight_sync.delta import DeltaWeightSync
from longrein.engines.weight_sync.parts import RankAddress
from longrein.models.files import ModelFiles
from longrein.orchestrator.policy_config import PolicyConfig
from longrein.runtime.http import listen, url_of
from longrein.trainer.config import TrainerConfig
from longrein.weights.export import Bf16Export
from longrein.weights.local_checkpoint import LocalCheckpoint
from longrein.weights.publisher import PublisherContext, SingleRank, StorePublisher
from longrein.weights.store import WeightStore
from tests.support.engine_pool import NudgingTrainer, assert_all_hold, in_process_engines, running_pool
from tests.support.engines import named_tensors, read_weights
from tests.support.gateway import until


class SharedDisk(longrein.WeightSync):
    """The example of docs/how-to/transports.md."""

    folder: longrein.ConfigPath

    def receiver(self, context):
        return SharedDiskReceiver(context, self.folder)


class SharedDiskReceiver(longrein.WeightReceiver):
    def __init__(self, context, folder):
        super().__init__(context)
        self.folder = folder

    async def prepare(self, engine, update):
        if update.trainer is not None:
            await update.trainer.wait_until_stored()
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
        self.link = trainer
        self.engines = engines
        self.receiver = receiver
        self.pool = pool
        self.announced = []

    async def listen(self, states):
        self.announced.append(states)

    async def update(self):
        await self.pool.update_to(self.trainer.version, self.trainer.take_snapshot, self.link)

    async def assert_both_catch_up(self):
        await self.update()
        await until(lambda: [state.version for state in self.pool.states] == [self.trainer.version.number] * 2, 60)
        await assert_all_hold(self.pool, self.trainer.weights)


@pytest.fixture
def cluster_with(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    @asynccontextmanager
    async def start(transport, timeout=60):
        config = BuiltinEngine(replicas=2)
        sync = DeltaWeightSync(timeout=timeout)
        if transport == "delta by fsspec":
            config = BuiltinEngine(replicas=2, weights_url=f"file://{tmp_path}/transit")
        elif transport == "collective":
            sync = CollectiveWeightSync(timeout=timeout, bucket_megabytes=0.05)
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


@pytest.mark.parametrize("transport", ["delta", "delta by fsspec", "collective", "plugin"])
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
        cluster.link = None  # So the store is the only source.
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


async def test_deltas_come_from_the_ranks_and_from_the_store_if_those_fail(cluster_with, subtests):
    async with cluster_with("delta", timeout=0.5) as cluster:
        trainer = cluster.trainer
        [address] = trainer.addresses

        async def count_resyncs():
            await cluster.assert_both_catch_up()
            assert trainer.snapshots_taken == 0
            return cluster.receiver.take_metrics(trainer.version)["weights/resyncs"]

        with subtests.test("the store is not read, even by an engine that has missed a version"):
            deltas = [trainer.store.delta(trainer.step().number) for _ in range(2)]
            for path in deltas:
                path.write_bytes(b"")
            assert await count_resyncs() == 0

        with subtests.test("a damaged part"):
            trainer.sender.offer(trainer.step().number, b"damaged")
            assert await count_resyncs() == 2

        with subtests.test("one failure is forgiven"):
            trainer.step()
            assert await count_resyncs() == 0

        with subtests.test("a rank gives nothing for a wrong key"):
            rank = msgspec.json.decode(address, type=RankAddress)
            trainer.addresses = [msgspec.json.encode(RankAddress(url=rank.url, key="wrong"))]
            trainer.step()
            assert await count_resyncs() == 2

        with subtests.test("one of two ranks never answers"), listen("127.0.0.1", 0) as silent:
            trainer.addresses = [address, msgspec.json.encode(RankAddress(url=url_of(silent), key=""))]
            trainer.step()
            assert await count_resyncs() == 2

        with subtests.test("after two failures in a row, the ranks are not tried again"):
            trainer.addresses = [address]
            trainer.step()
            assert await count_resyncs() == 2

        with subtests.test("engines wait for the next trainer if theirs is lost"):
            asked = []

            async def wait_for_lost_trainer():
                asked.append(trainer.version)
                raise TrainerLost("The trainer has ended.")

            trainer.wait_until_stored = wait_for_lost_trainer
            trainer.step()
            await cluster.update()
            await until(lambda: len(asked) == 2)
            del trainer.wait_until_stored
            await cluster.assert_both_catch_up()
        assert cluster.pool.take_metrics()["engine/restarts"] == 0


async def test_a_broadcast_that_one_engine_never_takes_times_out_and_spares_the_other(cluster_with, monkeypatch):
    receive = BroadcastSession.receive
    calls = itertools.count()

    def fail_once_half_way(session, group, bucket):
        if "model.layers.1.mlp.up_proj.weight" in bucket["names"] and next(calls) == 0:
            cluster.kept_open = group  # So that the rank sees no closed connection.
            raise RuntimeError("out of memory")
        receive(session, group, bucket)

    async with cluster_with("collective", timeout=2) as cluster:
        monkeypatch.setattr(BroadcastSession, "receive", fail_once_half_way)
        cluster.trainer.step()
        await cluster.assert_both_catch_up()
        assert cluster.pool.take_metrics()["engine/restarts"] == 1


def test_tensors_that_sglang_fuses_only_within_one_call_share_a_broadcast():
    modules = ["0.self_attn.q_a_proj", "0.input_layernorm", "0.self_attn.kv_a_proj_with_mqa", "0.mlp.up_proj"]
    names = [f"model.layers.{module}.weight" for module in [*modules, "1.self_attn.q_a_proj"]]
    tensors = named_tensors({name: torch.zeros(4, dtype=torch.bfloat16) for name in names})
    assert [bucket.names for bucket in plan_buckets(tensors, 8)] == [names[:3], names[3:4], names[4:]]


async def test_an_engine_that_ignores_a_broadcast_stops_the_run(cluster_with, monkeypatch):
    def ignore(session, group, bucket):
        receive_bucket(group, bucket, "cpu")

    with pytest.raises(ExceptionGroup) as failure:
        async with cluster_with("collective") as cluster:
            monkeypatch.setattr(BroadcastSession, "receive", ignore)
            monkeypatch.setattr(BroadcastSession, "check_whole", lambda _: None)
            cluster.trainer.step()
            await cluster.assert_both_catch_up()
    assert failure.group_contains(WrongWeights, match="did not take version 1")


@pytest.mark.parametrize(
    ("engine", "trainer", "cause"),
    [
        ({"colocate": True}, {"weight_sync": "collective"}, "engine.colocate"),
        ({"url": "http://127.0.0.1:1"}, {"weight_sync": "collective"}, "engine.url"),
        ({"kind": "sglang", "args": ["--quantization=fp8"]}, {"weight_sync": "collective"}, "--quantization"),
        ({}, {"weight_sync": "collective", "lora": {"rank": 4}}, "trainer.lora"),
        ({}, {"weight_sync": "collective", "quantization": "fp8"}, "trainer.quantization"),
        ({"draft_tokens": 2}, {"weight_sync": "collective"}, "engine.draft_tokens"),
        ({"weights_url": "file:///transit"}, {"weight_sync": "mooncake"}, "engine.weights_url"),
    ],
)
def test_a_transport_refuses_engines_that_it_cannot_serve(engine, trainer, cause):
    with pytest.raises(ValueError, match=f'{cause}.*"delta"'):
        PolicyConfig.model_validate({"model": "any", "engine": engine, "trainer": trainer})


def test_a_version_is_what_the_export_transform_gives(tiny_model, tmp_path):
    class OnlyNorms(Bf16Export):
        def apply(self, tensors):
            return (tensor for tensor in tensors if "norm" in tensor.name)

    weights = read_weights(tiny_model)
    store = WeightStore(tmp_path / "weights")
    context = PublisherContext(
        store=store,
        scratch=tmp_path,
        snapshot_every=50,
        export_weights=lambda: named_tensors(weights),
        collectives=SingleRank(),
        transform=OnlyNorms(),
    )
    publisher = StorePublisher(context)
    first = publisher.start(0)
    snapshot = LocalCheckpoint(store.snapshot(0))
    assert {tensor.name for tensor in snapshot.digests()} == {name for name in weights if "norm" in name}
    assert snapshot.checksum == first.checksum

    weights["model.embed_tokens.weight"] += 1
    assert publisher.publish(1).checksum == first.checksum
    weights["model.norm.weight"] += 1
    assert publisher.publish(2).checksum != first.checksum
