"""Every transport, from a trainer of two ranks to engines in processes of their own, one of which is killed."""

import asyncio
import json
import signal
from contextlib import asynccontextmanager
from functools import partial
from unittest.mock import AsyncMock

import numpy as np
import psutil
import pytest
import torch

from longrein.engines import sidecar_copy
from longrein.engines.config import Engine
from longrein.engines.weight_sync import mooncake, pull
from longrein.engines.weight_sync.base import ReceiverContext
from longrein.engines.weight_sync.collective.routes import BroadcastRoutes
from longrein.models.files import ModelFiles
from longrein.orchestrator.engines import engine_pool, local_engines
from longrein.orchestrator.policy_runtime import PolicyRuntime, PolicyRuntimes
from longrein.runtime.processes import torch_environment
from longrein.sandboxes.bundles import RUNTIME
from longrein.trainer.client import start_trainer
from longrein.trainer.config import TrainerConfig
from longrein.trainer.protocol import ExampleBranch, TrainJob
from longrein.weights.store import WeightStore
from tests.support import dumping_objective
from tests.support.cluster import ray_cluster
from tests.support.commands import LONGREIN, longrein, read_lines
from tests.support.engines import assert_engine_holds, read_weights, request_for
from tests.support.gateway import until
from tests.support.tiny_run import write_config

UPDATES = 100
KILLED_AT = 40
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}
UNWATCHED = "model.layers.1.mlp.up_proj.weight"
"""A tensor that the engines' proof does not look at."""


class Training:
    def __init__(self, policies, job, pool):
        self.policies = policies
        self.job = job
        self.pool = pool
        self.trainer = policies[job.policy].trainer
        self.step = 0

    async def take_step(self):
        self.step += 1
        tokens = np.random.default_rng(self.step).integers(3, 200, (2, 8), dtype="<i4")
        examples = [[ExampleBranch(ids=ids.tobytes(), spans=[(1, 8)])] for ids in tokens]
        await self.policies.train(self.step, examples, AsyncMock())
        await self.policies.wait_for_engines(await self.policies.published())

    async def weights(self):
        await self.trainer.evaluate([])
        with np.load(self.job.folder.scratch / "weights.npz") as arrays:
            return {name: torch.from_numpy(bits).view(torch.bfloat16) for name, bits in arrays.items()}

    async def assert_engines_hold_its_weights(self):
        weights = await self.weights()
        assert self.pool.states
        for engine in self.pool._serving.values():
            reply = await engine.client.generate(request_for([5, 6, 7], 1))
            assert reply.versions == [self.step]
            [checksums] = await engine.client.checksums(None)
            assert_engine_holds({"ranks": [{"checksums": checksums}]}, weights, getattr(torch, engine.state.dtype))


@asynccontextmanager
async def running(model, folder, transport, engine_table):
    weight_sync = {"kind": transport, "timeout": 20}
    if transport == "collective":
        weight_sync["bucket_megabytes"] = 0.05
    config = TrainerConfig.model_validate(
        {"ranks": 2, "learning_rate": 1e-4, "weight_sync": weight_sync, "env": ON_CPU}
    )
    engine = config.weight_sync.for_engine(Engine.model_validate(engine_table))
    objective = f"{dumping_objective.__file__}:DumpingSFT"
    job = TrainJob(run_dir=str(folder), model=str(model), objective=objective, steps=1000, sender_host="127.0.0.1")
    job.folder.logs.mkdir(parents=True)
    receiver = config.weight_sync.receiver(ReceiverContext(store=WeightStore.of(job.folder), engine=engine))
    env = torch_environment(4)
    place = partial(local_engines, engine, ModelFiles(model), job.folder, seed=0, env=env)
    async with engine_pool(engine, place, receiver) as pool, start_trainer(config, job, env) as trainer:
        policies = PolicyRuntimes([PolicyRuntime(folder=job.folder, pool=pool, trainer=trainer, receiver=receiver)])
        await policies.load_engines()
        async with policies.publishing():
            yield Training(policies, job, pool), receiver
    await receiver.close()


def kill_engine(url):
    port = url.rpartition(":")[2]
    engines = [child for child in psutil.Process().children(recursive=True) if port in child.cmdline()]
    assert engines
    for process in {*engines, *engines[0].children(recursive=True)}:
        process.send_signal(signal.SIGKILL)


def kill_in_next_transfer(patch, url):
    """Kill an engine when it has loaded some of a broadcast's buckets, or when a host has one rank's part."""
    killed = []

    def kill_once():
        if not killed:
            killed.append(url)
            kill_engine(url)

    async def post(routes, route, body, **options):
        if routes._client.url == url and UNWATCHED in body.get("names", ()):
            kill_once()
        await real_post(routes, route, body, **options)

    async def pull_part(session, rank, request, host):
        if rank != request.ranks[0]:
            await until(lambda: killed)
        part = await real_pull_part(session, rank, request, host)
        kill_once()
        return part

    real_post = BroadcastRoutes._post
    real_pull_part = pull._pull_part
    patch.setattr(BroadcastRoutes, "_post", post)
    patch.setattr(pull, "_pull_part", pull_part)
    return killed


def plant_fault(patch):
    """Make the last hop get one tensor wrong: a patch leaves it out, and a broadcast gives it its neighbor's values."""

    def write_patch(file, changes, tensors):
        real_write_patch(file, [change for change in changes if change.name != UNWATCHED], tensors)

    async def receive(routes, group, buckets, version, **options):
        neighbor = UNWATCHED.replace("up_proj", "gate_proj")
        swapped = {UNWATCHED: neighbor, neighbor: UNWATCHED}
        for bucket in buckets:
            bucket.names = [swapped.get(name, name) for name in bucket.names]
        await real_receive[type(routes)](routes, group, buckets, version, **options)

    real_write_patch = sidecar_copy.write_patch
    real_receive = {routes: routes.receive for routes in BroadcastRoutes.__subclasses__()}
    patch.setattr(sidecar_copy, "write_patch", write_patch)
    for routes in real_receive:
        patch.setattr(routes, "receive", receive)


async def update_a_hundred_times(model, folder, transport, engine_table):
    async with asyncio.timeout(1500), running(model, folder, transport, engine_table) as (training, receiver):
        pool = training.pool
        while training.step < UPDATES:
            if training.step + 1 == KILLED_AT:
                with pytest.MonkeyPatch.context() as patch:
                    killed = kill_in_next_transfer(patch, pool.states[0].url)
                    await training.take_step()
                assert killed
                await until(lambda url=killed[0]: url not in [state.url for state in pool.states], 60)
            else:
                await training.take_step()
            if training.step == KILLED_AT + 10:
                versions = [training.step] * pool.config.replicas
                await until(lambda versions=versions: [state.version for state in pool.states] == versions, 600)
            if training.step % 10 == 0 and pool.states:
                await training.assert_engines_hold_its_weights()

        assert pool.take_metrics() == {"engine/restarts": 1, "engine/serving": pool.config.replicas}
        assert not receiver.take_metrics(training.trainer.version).get("weights/resyncs")
        store = WeightStore.of(training.job.folder)
        assert store.kept() == set(range(UPDATES + 1))
        assert len({store.version(number).checksum for number in store.numbers()}) == UPDATES + 1
        store.materialize(UPDATES, folder / "model.safetensors")
        torch.testing.assert_close(read_weights(folder), await training.weights(), rtol=0, atol=0)

        with pytest.MonkeyPatch.context() as patch:
            plant_fault(patch)
            await training.take_step()
        with pytest.raises(AssertionError, match=r"layers\.1\.mlp"):
            await training.assert_engines_hold_its_weights()


@pytest.fixture
def own_network(offline):
    """Mooncake listens on every interface. Its engine in this process belongs to the network that it started in."""
    mooncake._start_transfer_engine.cache_clear()
    return offline


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["delta", "collective"])
async def test_builtin_engines_hold_the_trainers_weights_after_100_updates(tiny_model, tmp_path, transport):
    await update_a_hundred_times(tiny_model, tmp_path, transport, {"replicas": 2, "env": ON_CPU})


@pytest.mark.real(area="transports")
async def test_builtin_engines_hold_them_by_mooncake_too(tiny_model, tmp_path, own_network):
    own_network()
    await update_a_hundred_times(tiny_model, tmp_path, "mooncake", {"replicas": 2, "env": ON_CPU})


@pytest.mark.real(area="transports")
@pytest.mark.parametrize("transport", ["delta", "collective", "mooncake"])
async def test_sglang_holds_the_trainers_weights_after_100_updates(
    tiny_model, tmp_path, sglang_env, own_network, transport
):
    own_network()
    engine = {"kind": "sglang", "args": ["--sleep-on-idle"], "env": sglang_env}
    await update_a_hundred_times(tiny_model, tmp_path, transport, engine)


@pytest.mark.real(area="transports")
@pytest.mark.parametrize("transport", ["delta", "collective", "mooncake"])
async def test_vllm_holds_the_trainers_weights(tiny_model, tmp_path, vllm_env, own_network, transport):
    own_network()
    async with running(tiny_model, tmp_path, transport, {"kind": "vllm", "env": vllm_env}) as (training, _):
        for _ in range(4):
            await training.take_step()
            await training.assert_engines_hold_its_weights()


def assert_run_trained_on_right_weights(run):
    lines = read_lines(run / "metrics.jsonl")[1:]
    assert [line["weights/version"] for line in lines] == [1, 2, 3]
    assert not any(line["engine/restarts"] or line.get("weights/resyncs") for line in lines)
    assert WeightStore(run / "weights").kept() == {0, 1, 2, 3}
    audit = json.loads(longrein("audit", run, "--json").stdout)
    assert audit["max_logprob_difference"] < 1e-3 and max(audit["rescored_versions"]) > 0


@pytest.mark.real(area="transports")
@pytest.mark.parametrize("transport", ["collective", "mooncake"])
def test_a_run_on_one_machine_passes_its_audit(tiny_model, tmp_path, offline, transport):
    asyncio.run(RUNTIME.build())
    offline()
    longrein("train", write_config(tmp_path, tiny_model), "steps=3", f"trainer.weight_sync={transport}")
    assert_run_trained_on_right_weights(tmp_path / "run")


@pytest.mark.real(area="transports")
@pytest.mark.parametrize("transport", ["delta", "collective", "mooncake"])
def test_a_run_on_two_nodes_passes_its_audit(tiny_model, tmp_path, transport):
    asyncio.run(RUNTIME.build())
    node = ["--num-cpus=3", '--resources={"trainer": 1, "engine": 1}']
    resources = "{trainer={trainer=1}, engine={engine=1}}"
    with ray_cluster([node, node], {}) as (head, _):
        command = [LONGREIN, "train", write_config(head.folder, tiny_model), "steps=3", "engine={replicas=2}"]
        command += ["trainer={ranks=2, learning_rate=3e-3}", f"trainer.weight_sync={transport}"]
        command += [f'cluster={{storage="file://{tmp_path}/storage", workers=1, resources={resources}}}']
        with head.start(*command, log=tmp_path / "log") as training:
            assert training.process.wait(900) == 0, training.log.read_text()
        assert_run_trained_on_right_weights(head.folder / "run")
