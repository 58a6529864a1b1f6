"""Engines that hold a model in FP8 or INT4."""

import numpy as np
import pytest
import torch

from longrein.engines.clients.sglang import SGLangClient
from longrein.models.files import ModelFiles
from longrein.testing.in_process_engine import InProcessEngine
from longrein.testing.single_rank import single_rank_publisher
from longrein.types.errors import LongreinError
from longrein.weights.quantize import as_served
from longrein.weights.quantized_export import QuantizedExport
from longrein.weights.store import WeightStore
from tests.support.engines import named_tensors, nudged, read_weights, request_for
from tests.support.models import reference_logprobs, write_model
from tests.support.quantized import dequantized_by_transformers

PROMPT = list(range(10, 40))
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "mlp_only_layers": [0]}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGREIN_CACHE", str(tmp_path / "cache"))


class QuantizedTrainer:
    """A trainer's side, whose steps change a twentieth of the weights."""

    def __init__(self, original, quantization, scratch):
        self.served = as_served(ModelFiles(original), quantization)
        self.scratch = scratch
        self.weights = read_weights(original)
        self.store = WeightStore(scratch / "weights")
        export = QuantizedExport(self.served)
        self.publisher = single_rank_publisher(
            self.store, scratch, 1000, lambda: export.apply(named_tensors(self.weights))
        )
        self.publisher.start(0)

    def step(self):
        step = self.publisher.version.step + 1
        self.weights = nudged(self.weights, step)
        self.publisher.publish(step)

    async def send_to(self, sidecar):
        for version, path in self.store.files_to_reach(self.publisher.version.number, (await sidecar.status()).staged):
            await sidecar.stage(version, path)
        await sidecar.load(self.publisher.version)

    async def assert_sampled_by(self, engine, atol):
        folder = self.scratch / "version"
        self.served.copy_without_weights(folder)
        self.store.materialize(self.publisher.version.number, folder / "model.safetensors")
        reply = await engine.generate(request_for(PROMPT, 6))
        with torch.no_grad():
            expected = reference_logprobs(dequantized_by_transformers(folder), PROMPT + reply.ids, len(PROMPT))
        np.testing.assert_allclose(reply.logprobs, expected, atol=atol)


@pytest.mark.parametrize("quantization", ["int4", "fp8"])
async def test_the_builtin_engine_is_patched_with_codes(quantization, tmp_path, monkeypatch):
    trainer = QuantizedTrainer(write_model(tmp_path / "model", "qwen3_moe", **EXPERTS), quantization, tmp_path)
    async with InProcessEngine(trainer.served.folder, tmp_path / "copy").launch() as [sidecar]:
        await trainer.send_to(sidecar)
        trainer.step()
        await trainer.send_to(sidecar)  # This patch is on trial, and a reload follows it.
        monkeypatch.setattr(SGLangClient, "load_weights", lambda *_, **__: pytest.fail("The engine reloaded."))
        trainer.step()
        trainer.step()
        await trainer.send_to(sidecar)
        await trainer.assert_sampled_by(await sidecar.engine(), atol=1e-4)


async def test_an_engine_that_was_started_in_another_format_refuses_the_weights(tiny_model, tmp_path):
    trainer = QuantizedTrainer(tiny_model, "fp8", tmp_path)
    async with InProcessEngine(tiny_model, tmp_path / "copy").launch() as [sidecar]:
        with pytest.raises(LongreinError, match="with --quantization fp8"):
            await trainer.send_to(sidecar)
