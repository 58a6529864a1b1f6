"""Engines that hold a model in FP8 or INT4."""

import json
import os
import subprocess

import numpy as np
import pytest
import torch

from longrein.engines.clients.sglang import SGLangClient
from longrein.engines.config import Engine
from longrein.models.files import ModelFiles
from longrein.orchestrator.engines import local_engines
from longrein.runtime.run_folder import RunFolder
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


@pytest.mark.real(area="loop")
async def test_vllm_loads_int4_codes_and_then_new_ones(vllm_env, offline, tmp_path):
    """On a CPU the tests run it in fp32, in which it takes no FP8."""
    original = write_model(tmp_path / "model", hidden_size=128, head_dim=64, tie_word_embeddings=False)
    trainer = QuantizedTrainer(original, "int4", tmp_path)
    program = f"{vllm_env['PATH'].partition(':')[0]}/vllm"
    config = Engine.model_validate({"kind": "vllm", "program": program, "env": vllm_env})
    offline()
    async with (
        local_engines(config, trainer.served, RunFolder(tmp_path).policy(), "key", 0, {}) as [launch],
        launch() as [sidecar],
    ):
        engine = await sidecar.engine()
        for _ in range(3):
            await trainer.send_to(sidecar)
            await trainer.assert_sampled_by(engine, atol=1e-3)
            trainer.step()


SGLANG_READS_THE_CONFIG = """
import json, sys
import cpu_launch
import torch
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.utils import is_layer_skipped

int4, fp8 = (json.load(open(f"{folder}/config.json"))["quantization_config"] for folder in sys.argv[1:3])
int4, fp8 = CompressedTensorsConfig.from_config(int4), Fp8Config.from_config(fp8)
assert fp8.is_checkpoint_fp8_serialized
formats = {}
for name in sys.argv[3:]:
    scheme = int4.get_scheme_dict(torch.nn.Linear(1, 1), name)
    is_int4 = bool(scheme) and int4._is_wNa16_group_channel(scheme["weights"], scheme["input_activations"])
    formats[name] = ["int4"] * is_int4 + ["fp8"] * (not is_layer_skipped(name, fp8.ignored_layers))
print(json.dumps(formats))
"""


@pytest.mark.real(area="loop")
def test_sglang_expects_codes_in_the_layers_that_have_them(sglang_env, offline, tmp_path):
    """Its quantized layers need a GPU, so this asks only its configs, about its own fused modules."""
    original = ModelFiles(write_model(tmp_path / "model", "qwen3_moe", **EXPERTS))
    expected = {
        "model.layers.0.self_attn.qkv_proj": ["fp8"],
        "model.layers.0.self_attn.o_proj": ["fp8"],
        "model.layers.0.mlp.gate_up_proj": ["fp8"],
        "model.layers.1.mlp.gate": [],
        "model.layers.1.mlp.experts.0.gate_proj": ["int4", "fp8"],
        "model.layers.1.mlp.experts.0.down_proj": ["int4", "fp8"],
        "lm_head": [],
    }
    folders = [as_served(original, quantization).folder for quantization in ("int4", "fp8")]
    command = [f"{sglang_env['SGLANG_VENV']}/bin/python", "-c", SGLANG_READS_THE_CONFIG, *folders, *expected]
    env = os.environ | {"PYTHONPATH": sglang_env["PATH"].partition(":")[0], "SGLANG_USE_CPU_ENGINE": "1"}
    offline()
    answer = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert json.loads(answer.splitlines()[-1]) == expected
