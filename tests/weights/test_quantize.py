"""FP8 and INT4 checkpoints, against compressed-tensors and transformers."""

import json

import pytest
import safetensors.torch
import torch

from longrein.diagnostics.doctor.memory import Workload
from longrein.diagnostics.doctor.shapes import ModelShape
from longrein.engines.config import Engine
from longrein.models.files import ModelFiles
from longrein.models.quantization.checkpoint import QuantizedCheckpoint
from longrein.models.quantization.quantizer import Quantizer
from longrein.models.tree_attention import load_model
from longrein.orchestrator.trainable import check_engine_takes_updates, fetch_trainable
from longrein.trainer.config import BackendConfig
from longrein.types.errors import LongreinError
from longrein.weights.local_checkpoint import write_snapshot
from longrein.weights.quantize import as_served, master_weights
from longrein.weights.quantized_export import QuantizedExport
from tests.support.engines import named_tensors, nudged, read_weights
from tests.support.models import HYBRIDS, write_model
from tests.support.quantized import as_release, assert_same_bytes, compressed, dequantized_by_transformers
from tests.trainer import published
from tests.trainer.ranks import slow_unless

BLOCKS = {"int4": [1, 32], "fp8": [128, 128]}
FAMILIES = {
    "llama": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "mlp_only_layers": [0]},
    "mixtral": {"num_local_experts": 4},
    "qwen2": {"tie_word_embeddings": False},
    "phi3": {},
    "gemma3_text": {},
    **HYBRIDS,
}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGREIN_CACHE", str(tmp_path / "cache"))


def awkward_matrix():
    """Its rows range over eight orders of magnitude, and it has outliers and a block of zeros."""
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(256, 384, generator=generator) * torch.logspace(-6, 2, 256)[:, None]
    weights[::7, ::11] *= 30
    weights[128:, 256:] = 0
    return weights.bfloat16()


def exported(served, weights, folder):
    write_snapshot(folder / "model.safetensors", QuantizedExport(served).apply(named_tensors(weights)))
    return read_weights(folder)


@pytest.mark.parametrize("quantization", BLOCKS)
def test_codes_and_scales_are_those_of_compressed_tensors_before_and_after_training(quantization, tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    original = awkward_matrix()
    safetensors.torch.save_file({name: original}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    served = as_served(ModelFiles(tmp_path), quantization)

    def theirs(weights, scales=None):
        # FP8 scales are in fp32, which is what the library gives for weights in fp32.
        weights = weights.float() if quantization == "fp8" else weights
        stored = compressed(weights, quantization, BLOCKS[quantization], scales)
        suffix = {"weight_scale": "_inv"} if quantization == "fp8" else {}
        renamed = {name.removesuffix("weight") + key + suffix.get(key, ""): value for key, value in stored.items()}
        return renamed, stored["weight_scale"]

    expected, scales = theirs(original)
    assert_same_bytes(read_weights(served.folder), expected)

    trained = nudged({name: original}, 1)[name]
    (tmp_path / "out").mkdir()
    assert_same_bytes(exported(served, {name: trained}, tmp_path / "out"), theirs(trained, scales)[0])
    computed_with = QuantizedCheckpoint(served).quantizer(name).round(trained.float())
    assert_same_bytes(exported(served, {name: computed_with}, tmp_path / "out"), theirs(trained, scales)[0])


@pytest.mark.parametrize("quantization", BLOCKS)
def test_a_part_that_cuts_through_blocks_is_quantized_as_in_the_whole(quantization):
    weights = awkward_matrix()
    quantizer = Quantizer.fit(weights, quantization, BLOCKS[quantization])
    rows = torch.cat([torch.arange(3, 9), torch.arange(120, 141)])
    part = quantizer.part(rows, slice(100, 301))
    assert torch.equal(part.round(weights[rows, 100:301]), quantizer.round(weights)[rows, 100:301])


@pytest.mark.parametrize("quantization", BLOCKS)
def test_dithered_masters_keep_their_codes_and_the_weights_then_follow_a_small_step(quantization):
    generator = torch.Generator().manual_seed(0)
    original = torch.randn(256, 1024, generator=generator)
    quantizer = Quantizer.fit(original, quantization, BLOCKS[quantization])
    release = quantizer.round(original)
    masters = quantizer.dither(release, torch.rand(release.shape, generator=generator))
    assert torch.equal(quantizer.round(masters), release)

    middling = (release.abs() > 1) & (release.abs() < 1.5)
    step = 0.03  # A tenth to a quarter of the distance between two codes.
    assert torch.equal(quantizer.round(release + step)[middling], release[middling])
    moved = quantizer.round(masters + step).float() - release
    assert moved[middling].mean() == pytest.approx(step, rel=0.2)


@pytest.mark.parametrize(
    ("kind", "quantization"),
    [slow_unless(kind == "qwen3_moe", kind, quantization) for kind in FAMILIES for quantization in BLOCKS],
)
def test_transformers_reads_a_quantized_copy_as_the_engine_does(kind, quantization, tmp_path):
    original = ModelFiles(write_model(tmp_path / "model", kind, **FAMILIES[kind]))
    served = as_served(original, quantization)
    ours = load_model(served.folder, torch.float32).state_dict()
    torch.testing.assert_close(ours, dequantized_by_transformers(served.folder).state_dict(), rtol=0, atol=0)

    before = load_model(original.folder, torch.float32).state_dict()
    errors = [float((ours[name] - tensor).norm() / tensor.norm().clamp(1e-9)) for name, tensor in before.items()]
    assert 0.01 < max(errors) < (0.15 if quantization == "int4" else 0.04)
    assert master_weights(served) == original


@pytest.mark.slow
@pytest.mark.parametrize("quantization", BLOCKS)
def test_qwens_stacked_experts_are_taken_apart_and_its_tower_and_draft_layer_are_left(quantization, tmp_path):
    config = published.qwen3_5_config(moe=True, tied=False)
    config["text_config"] |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 32}
    tensors = published.with_mtp_layer(published.random_tensors(config))
    original = published.write_checkpoint(tmp_path / "model", config, tensors)
    served = as_served(ModelFiles(original), quantization)
    masters = load_model(master_weights(served).folder, torch.float32).state_dict()
    torch.testing.assert_close(masters, load_model(original, torch.float32).state_dict(), rtol=0, atol=0)
    ours = load_model(served.folder, torch.float32).state_dict()
    torch.testing.assert_close(ours, dequantized_by_transformers(served.folder).state_dict(), rtol=0, atol=0)
    codes = [name for name, tensor in read_weights(served.folder).items() if tensor.dtype != torch.bfloat16]
    assert any(".experts.3.up_proj" in name for name in codes)
    assert not any("visual" in name or "mtp" in name for name in codes)


def published_release(build):
    def write(folder):
        build(folder)
        return folder

    return write


RELEASES = {
    "llm-compressor's W4A16": lambda folder: as_release(write_model(folder), "int4", [1, 64]),
    "llm-compressor's FP8 by rows": lambda folder: as_release(write_model(folder), "fp8", None),
    "DeepSeek-V3": published_release(published.deepseek_v3),
    "Kimi K2.5": published_release(published.kimi_k2_5),
}


@pytest.mark.parametrize("release", RELEASES)
def test_a_release_is_served_as_it_is_and_its_bf16_values_give_it_back(release, tmp_path):
    folder = RELEASES[release](tmp_path / "model")
    served = as_served(ModelFiles(folder), "int4" if "W4" in release or "Kimi" in release else "fp8")
    assert (served.folder / "model.safetensors").resolve() == folder / "model.safetensors"
    assert 'kimi_k2"' not in (served.folder / "config.json").read_text(), "An engine would want remote code."

    stored = read_weights(folder)
    weights = read_weights(master_weights(served).folder)
    in_bf16 = {name: tensor for name, tensor in weights.items() if tensor.dtype == torch.bfloat16}
    expected = {name: tensor for name, tensor in stored.items() if name in in_bf16 or name not in weights}
    assert_same_bytes(exported(served, in_bf16, tmp_path), expected)


@pytest.mark.parametrize(
    ("kind", "settings", "quantization", "message"),
    [
        ("llama", {"intermediate_size": 72}, "int4", r"down_proj.weight in the shape \[64, 72\].*multiple of 32"),
        ("llama", {"head_dim": 8}, "fp8", r"k_proj.weight in the shape \[16, 64\].*rows and columns"),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1}, "fp8", "experts in one tensor"),
        ("gpt2", {}, "int4", "no layers with projections"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(kind, settings, quantization, message, tmp_path):
    with pytest.raises(LongreinError, match=message):
        as_served(ModelFiles(write_model(tmp_path / "model", kind, **settings)), quantization)
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(("method", "fix"), [("fp8", 'set it to "fp8"'), ("mxfp4", "Remove trainer.quantization.$")])
def test_a_release_in_another_format_is_refused_before_its_download(method, fix, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": method}}))
    with pytest.raises(LongreinError, match=fix):
        fetch_trainable(str(tmp_path), BackendConfig(quantization="int4"))


def test_a_reward_model_is_refused(tiny_model):
    with pytest.raises(LongreinError, match="reward model"):
        fetch_trainable(str(tiny_model), BackendConfig(quantization="int4"), head="scalar")


@pytest.mark.parametrize(
    ("kind", "variable"), [("sglang", "SGLANG_ENABLE_JIT_DEEPGEMM"), ("vllm", "VLLM_USE_DEEP_GEMM_E8M0")]
)
def test_an_engine_is_kept_from_quantizing_fp8_weights_again(tiny_model, tmp_path, kind, variable):
    engine = Engine.model_validate({"kind": kind})
    fp8 = as_served(ModelFiles(tiny_model), "fp8")
    assert engine.launch(fp8.folder, "127.0.0.1", 1, "", 0)[1][variable] == "0"
    assert variable not in engine.launch(tiny_model, "127.0.0.1", 1, "", 0)[1]
    check_engine_takes_updates(engine, BackendConfig(quantization="fp8"), fp8)
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    with pytest.raises(LongreinError, match="a scale for each matrix or row"):
        check_engine_takes_updates(engine, BackendConfig(quantization="fp8"), ModelFiles(tmp_path))


def test_sglang_is_refused_the_int4_layers_that_it_cannot_load_twice(tiny_model, tmp_path):
    sglang = Engine.model_validate({"kind": "sglang"})
    int4 = BackendConfig(quantization="int4")
    mixture = write_model(tmp_path / "model", "qwen3_moe", **FAMILIES["qwen3_moe"])
    check_engine_takes_updates(sglang, int4, as_served(ModelFiles(mixture), "int4"))
    check_engine_takes_updates(sglang, BackendConfig(quantization="int4", lora={}), ModelFiles(tiny_model))
    for dense in (tiny_model, as_release(mixture, "int4", [1, 32])):
        with pytest.raises(LongreinError, match="SGLang repacks"):
            check_engine_takes_updates(sglang, int4, ModelFiles(dense))


@pytest.mark.parametrize("quantization", BLOCKS)
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_the_doctors_size_of_an_engines_weights_is_that_of_the_files(kind, quantization, tmp_path):
    original = ModelFiles(write_model(tmp_path / "model", kind, **FAMILIES[kind]))
    stored = sum(tensor.nbytes for tensor in read_weights(as_served(original, quantization).folder).values())
    workload = Workload(model=ModelShape.of(original), context=1, on_gpus=True, quantization=quantization)
    assert workload.engine_weight_bytes(Engine.model_validate({"kind": "vllm"})) == pytest.approx(stored, rel=0.03)
