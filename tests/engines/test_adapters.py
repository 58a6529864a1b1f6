"""Many adapters are sampled side by side on one engine, each with versions of its own."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial

import psutil
import pytest
import torch

from longrein.engines.config import BuiltinEngine
from longrein.engines.router import SessionAffinity
from longrein.engines.weight_sync import WeightSync
from longrein.models.files import ModelFiles
from longrein.models.lora import MultiLoRA
from longrein.orchestrator.parts import local_launches, router_of, start_fleet
from longrein.runtime.run_folder import RunFolder
from longrein.types.turns import as_ids
from longrein.types.versions import LoRAMetadata
from longrein.weights.publisher import Publisher
from longrein.weights.store import WeightStore
from tests.support.engines import named_tensors, nudged, request_for
from tests.support.gateway import until
from tests.support.models import reference_logprobs, reference_model, with_adapter

PROMPT = as_ids(range(10, 40))


class Line:
    def __init__(self, model, folder, rank, modules):
        self.config, self.folder = {"r": rank, "lora_alpha": 8, "target_modules": modules}, model
        layers, generator = MultiLoRA(reference_model(model)), torch.Generator().manual_seed(rank)
        self.weights = {
            name: (torch.randn(shape, generator=generator) / 10).bfloat16()
            for layer in layers.layers
            if layer.endswith(tuple(modules))
            for name, shape in layers.shapes(layer, rank).items()
        }
        self.store = WeightStore(folder / "weights", f"rank-{rank}")
        self.publisher = Publisher(self.store, folder, 50, lambda: named_tensors(self.weights))
        self.publisher.start(0, LoRAMetadata(self.config, ModelFiles(model).fingerprint()))

    async def join(self, stack, base):
        self.fleet = await stack.enter_async_context(base.adapter(self.store.policy, WeightSync(self.store, None)))
        await self.fleet.want(self.publisher.version)
        self.router = await router_of(stack, self.fleet)

    async def advance(self):
        self.weights = nudged(self.weights, step := self.publisher.version.step + 1)
        await self.fleet.want(version := self.publisher.publish(step))
        await self.fleet.reached(version)

    async def assert_exact(self):
        model = with_adapter(reference_model(self.folder), self.config, self.weights)
        await assert_samples(self.router, model, self.publisher.version.number)


async def assert_samples(router, model, version):
    reply = await router.generate(request_for(PROMPT, 12), SessionAffinity(task=""))
    assert set(reply.versions) == {version}
    assert reply.logprobs == pytest.approx(reference_logprobs(model, [*PROMPT, *reply.ids], 30).tolist(), abs=1e-3)


async def test_adapters_and_their_base_share_an_engine_and_come_back_with_it(tiny_model, tmp_path):
    config = BuiltinEngine(env={"CUDA_VISIBLE_DEVICES": ""})
    first, second = Line(tiny_model, tmp_path, 2, ["q_proj", "up_proj"]), Line(tiny_model, tmp_path, 4, ["lm_head"])
    async with AsyncExitStack() as stack:
        launches = partial(local_launches, stack, config, ModelFiles(tiny_model), RunFolder(tmp_path), seed=0, env={})
        base = await start_fleet(stack, config, launches, None)
        plain = partial(assert_samples, await router_of(stack, base), reference_model(tiny_model), 0)
        await first.join(stack, base)
        async with AsyncExitStack() as shorter:
            await second.join(shorter, base)
            for _ in range(3):  # More than are kept, and none of them may displace the other adapter.
                await first.advance()
                await asyncio.gather(first.assert_exact(), second.assert_exact(), plain())
        await until(lambda: len(list(tmp_path.glob(".scratch/engine/adapters/*"))) == 2)
        next(each for each in psutil.Process().children() if "longrein.engines.builtin" in each.cmdline()).kill()
        await first.assert_exact()
