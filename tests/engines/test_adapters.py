"""Many adapters are sampled side by side on one engine, each with versions of its own."""

import asyncio
from contextlib import AsyncExitStack

import pytest
import torch

from longrein.engines.clients.base import engine_session
from longrein.engines.config import BuiltinEngine
from longrein.engines.router import Router, SessionAffinity
from longrein.engines.weight_sync.base import ReceiverContext
from longrein.engines.weight_sync.delta import DeltaReceiver, DeltaWeightSync
from longrein.models.files import ModelFiles
from longrein.models.lora import factor_shapes, target_layers
from longrein.types.turns import as_ids
from longrein.types.versions import LoRAMetadata
from tests.support.engine_pool import NudgingTrainer, in_process_engines, running_pool
from tests.support.engines import request_for
from tests.support.gateway import until
from tests.support.models import reference_logprobs, reference_model, with_adapter

PROMPT = as_ids(range(10, 40))


class AdapterPolicy:
    def __init__(self, model, folder, rank, modules):
        self.model = model
        self.config = {"r": rank, "lora_alpha": 8, "target_modules": modules}
        layers = target_layers(reference_model(model), self.config)
        generator = torch.Generator().manual_seed(rank)
        weights = {
            name: (torch.randn(shape, generator=generator) / 10).bfloat16()
            for layer_name, layer in layers.items()
            for name, shape in factor_shapes(layer_name, layer, rank).items()
        }
        adapter = LoRAMetadata(config=self.config, base=ModelFiles(model).fingerprint())
        self.trainer = NudgingTrainer(DeltaWeightSync(), weights, folder, f"rank-{rank}", adapter)

    async def join(self, stack, base):
        store = self.trainer.store
        receiver = DeltaReceiver(ReceiverContext(store=store, engine=base.config))
        self.pool = await stack.enter_async_context(base.adapter_pool(store.policy, receiver))
        await self.pool.update_to(self.trainer.version, self.trainer.take_snapshot)
        self.router = await router_for(stack, self.pool)

    async def advance(self):
        await self.pool.update_to(self.trainer.step(), self.trainer.take_snapshot)
        await self.pool.wait_for(self.trainer.version)

    async def assert_exact(self):
        model = with_adapter(reference_model(self.model), self.config, self.trainer.weights)
        await assert_samples(self.router, model, self.trainer.version.number)


async def router_for(stack, pool):
    await pool.wait_for(None)
    session = await stack.enter_async_context(engine_session())
    router = Router(session, pool.key, pool.states, supervised=True)
    await stack.enter_async_context(pool.subscribed(router.announce))
    return router


async def assert_samples(router, model, version):
    reply = await router.generate(request_for(PROMPT, 12), SessionAffinity(task=""))
    assert set(reply.versions) == {version}
    assert reply.logprobs == pytest.approx(reference_logprobs(model, [*PROMPT, *reply.ids], 30).tolist(), abs=1e-3)


async def test_adapters_and_their_base_share_an_engine_and_come_back_with_it(tiny_model, tmp_path):
    [engine] = in_process_engines(tiny_model, tmp_path, 1)
    first = AdapterPolicy(tiny_model, tmp_path, 2, ["q_proj", "up_proj"])
    second = AdapterPolicy(tiny_model, tmp_path, 4, ["lm_head"])
    base_model = reference_model(tiny_model)
    async with running_pool(BuiltinEngine(), [engine.launch], None) as base, AsyncExitStack() as stack:
        base_router = await router_for(stack, base)
        await first.join(stack, base)
        async with AsyncExitStack() as shorter:
            await second.join(shorter, base)
            for _ in range(3):  # More than are kept, and none of them may displace the other adapter.
                await first.advance()
                await asyncio.gather(
                    first.assert_exact(), second.assert_exact(), assert_samples(base_router, base_model, 0)
                )
        await until(lambda: len(list(tmp_path.glob("engine-0/adapters/*"))) == 2)
        engine.kill()
        await until(lambda: not base.states)
        await first.assert_exact()
