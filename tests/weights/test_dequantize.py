"""Quantised checkpoints, against transformers' own reading of them."""

import json

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

from longrein.models.files import ModelFiles
from longrein.types.errors import LongreinError
from longrein.weights.dequantize import dequantized
from tests.support import toy
from tests.support.commands import longrein, read_lines
from tests.support.engines import read_weights
from tests.support.models import write_model


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGREIN_CACHE", str(tmp_path / "cache"))


def rewrite(folder, tensors, scheme):
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    return folder


def fp8(folder):
    tensors = read_weights(write_model(folder, "qwen3"))
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        scales = torch.rand(tensors[name].shape[0] // 16, tensors[name].shape[1] // 32) / 200 + 0.002
        tensors[name] = (tensors[name] / scales.kron(torch.ones(16, 32))).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales
    return rewrite(folder, tensors, {"quant_method": "fp8", "weight_block_size": [16, 32]})


def mxfp4(folder):
    tensors = read_weights(write_model(folder, "gpt_oss", num_local_experts=2, num_experts_per_tok=1))
    for name in [name for name in tensors if "experts" in name and name.endswith("proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, [experts, outputs, inputs // 32, 16], dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, [experts, outputs, inputs // 32], dtype=torch.uint8)
    return rewrite(folder, tensors, {"quant_method": "mxfp4"})


@pytest.mark.parametrize(
    ("make", "reading"),
    [(fp8, FineGrainedFP8Config(weight_block_size=(16, 32), dequantize=True)), (mxfp4, Mxfp4Config(dequantize=True))],
)
def test_a_checkpoint_is_converted_once_to_what_transformers_reads(make, reading, tmp_path):
    folder = make(tmp_path / "model")
    converted = dequantized(ModelFiles(folder)).folder
    theirs = AutoModelForCausalLM.from_pretrained(folder, quantization_config=reading, dtype=torch.bfloat16)
    ours = AutoModelForCausalLM.from_pretrained(converted)
    assert {tensor.dtype for tensor in read_weights(converted).values()} == {torch.bfloat16}
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    written = (converted / "model.safetensors").stat().st_mtime_ns
    assert (dequantized(ModelFiles(folder)).folder / "model.safetensors").stat().st_mtime_ns == written


def test_compressed_tensors_blocks_need_not_divide_the_matrix(tmp_path):
    tensors = {"a.weight": torch.ones(5, 4).to(torch.float8_e4m3fn), "a.weight_scale": torch.tensor([[2.0], [3.0]])}
    groups = {"group_0": {"weights": {"block_structure": [4, 4]}}}
    folder = rewrite(write_model(tmp_path / "model"), tensors, {"format": "float-quantized", "config_groups": groups})
    assert read_weights(dequantized(ModelFiles(folder)).folder)["a.weight"][:, 0].tolist() == [2, 2, 2, 2, 3]


def test_a_tensor_that_the_model_class_does_not_load_is_kept(tmp_path):
    tensors = read_weights(fp8(tmp_path / "model")) | {"mtp.fc.weight": torch.ones(4, 4).bfloat16()}
    safetensors.torch.save_file(tensors, tmp_path / "model/model.safetensors", {"format": "pt"})
    assert read_weights(dequantized(ModelFiles(tmp_path / "model")).folder)["mtp.fc.weight"].tolist() == [[1] * 4] * 4


@pytest.mark.slow
def test_engine_and_trainer_both_start_from_the_converted_model(tmp_path):
    longrein("train", toy.write_config(tmp_path, fp8(tmp_path / "model")), "steps=1")
    assert read_lines(tmp_path / "run/metrics.jsonl")[1]["train/logprob_gap_max"] < 1e-4


def test_another_scheme_is_refused(tmp_path):
    folder = write_model(tmp_path / "model")
    with pytest.raises(LongreinError, match="quantised with awq"):
        dequantized(ModelFiles(rewrite(folder, read_weights(folder), {"quant_method": "awq"})))
