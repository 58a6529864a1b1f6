"""Reading parts of a model's tensors: each equals that part of what transformers loads, and little else is read."""

import json

import pytest
import safetensors.torch
import torch
from transformers.core_model_loading import Chunk, Concatenate, Interleave, Transpose, WeightConverter

from longrein.models.tree_attention import empty_model
from longrein.trainer.backends.torch_common import pretrained
from longrein.trainer.backends.torch_common.pretrained import PretrainedTensors
from longrein.trainer.backends.torch_common.tensors import StoredTensors
from longrein.types.errors import LongreinError
from tests.support.engines import read_weights
from tests.support.models import reference_model, write_model

EXPERTS = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "num_hidden_layers": 1}
MLP = "model.layers.0.mlp"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(pretrained, "_BLOCK_ELEMENTS", 1000)


def rewrite(folder, tensors):
    safetensors.torch.save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors"
    )


def read_part(tensors, name, shape, indices):
    part = torch.full([len(indices[dim]) if dim in indices else size for dim, size in enumerate(shape)], torch.nan)
    tensors.read_into(name, part, indices)
    return part


def assert_random_parts_match(folder, expected):
    tensors = PretrainedTensors(folder, empty_model(folder, torch.float32))
    generator = torch.Generator().manual_seed(0)
    for name, whole in expected.items():
        rows, columns = (torch.rand(whole.shape[dim], generator=generator).lt(0.7).nonzero()[:, 0] for dim in (0, -1))
        assert torch.equal(read_part(tensors, name, whole.shape, {}), whole), name
        assert torch.equal(read_part(tensors, name, whole.shape, {0: rows}), whole[rows]), name
        assert read_part(tensors, name, whole.shape, {0: rows[:0]}).numel() == 0
        if whole.ndim > 1:
            part = read_part(tensors, name, whole.shape, {0: rows, whole.ndim - 1: columns})
            assert torch.equal(part, whole[rows][..., columns]), name


def test_parts_of_fused_experts_and_of_a_tied_head_are_those_that_transformers_loads(tmp_path):
    write_model(tmp_path, "qwen3_moe", **EXPERTS)
    assert_random_parts_match(tmp_path, reference_model(tmp_path).state_dict())


def test_buffers_are_those_that_transformers_computes(tmp_path):
    model = empty_model(write_model(tmp_path, "gemma2"), torch.float32)
    PretrainedTensors(tmp_path, model)
    expected = dict(reference_model(tmp_path).named_buffers())
    assert len(expected) > 1
    torch.testing.assert_close(dict(model.named_buffers()), expected, rtol=0, atol=0)


def fused_by_rows(gate, up):
    converter = WeightConverter("mlp.fused.weight", ["mlp.gate_proj.weight", "mlp.up_proj.weight"], [Chunk(dim=0)])
    return converter, {"fused": torch.cat([gate, up])}


def interleaved_by_columns(gate, up):
    operations = [Interleave(dim=1), Chunk(dim=1)]
    converter = WeightConverter("mlp.fused.weight", ["mlp.gate_proj.weight", "mlp.up_proj.weight"], operations)
    return converter, {"fused": torch.stack([gate, up], dim=2).flatten(1)}


def in_two_halves(gate, up):
    converter = WeightConverter(["mlp.top.weight", "mlp.bottom.weight"], "mlp.gate_proj.weight", [Concatenate(dim=0)])
    return converter, {"top": gate[:50], "bottom": gate[50:], "up_proj": up}


def transposed(gate, up):
    converter = WeightConverter("mlp.gate_proj.weight", "mlp.gate_proj.weight", [Transpose(check_dims=True)])
    return converter, {"gate_proj": gate.T, "up_proj": up}


def transposed_already(gate, up):
    return transposed(gate.T, up)


@pytest.mark.parametrize(
    "store", [fused_by_rows, interleaved_by_columns, in_two_halves, transposed, transposed_already]
)
def test_a_part_is_taken_after_the_conversion(tmp_path, monkeypatch, store):
    weights = read_weights(write_model(tmp_path, num_hidden_layers=1))
    expected = {name: tensor.float() for name, tensor in weights.items()}
    converter, stored = store(weights.pop(f"{MLP}.gate_proj.weight"), weights.pop(f"{MLP}.up_proj.weight"))
    rewrite(tmp_path, weights | {f"{MLP}.{name}.weight": tensor for name, tensor in stored.items()})
    monkeypatch.setattr(pretrained, "get_model_conversion_mapping", lambda _: [converter])
    assert_random_parts_match(tmp_path, expected)


def test_only_the_experts_that_are_asked_for_are_read(tmp_path, monkeypatch):
    model = empty_model(write_model(tmp_path, "qwen3_moe", **EXPERTS))
    tensors = PretrainedTensors(tmp_path, model)
    read = []
    get_tensor = StoredTensors.__getitem__
    monkeypatch.setattr(StoredTensors, "__getitem__", lambda self, name: read.append(name) or get_tensor(self, name))
    name = f"{MLP}.experts.down_proj"
    read_part(tensors, name, model.get_parameter(name).shape, {0: torch.tensor([2, 10])})
    assert read == [f"{MLP}.experts.2.down_proj.weight", f"{MLP}.experts.10.down_proj.weight"]


@pytest.mark.parametrize(("change", "is_tied"), [(0, True), (1, False)])
def test_a_stored_head_stays_tied_only_if_it_equals_the_embedding(tmp_path, change, is_tied):
    weights = read_weights(write_model(tmp_path))
    head = weights["model.embed_tokens.weight"].clone()
    head[-1, -1] += change
    rewrite(tmp_path, weights | {"lm_head.weight": head})
    model = empty_model(tmp_path)
    PretrainedTensors(tmp_path, model)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied


def test_files_that_an_earlier_save_left_do_not_count(tmp_path):
    weights = read_weights(write_model(tmp_path))
    (tmp_path / "model.safetensors").rename(tmp_path / "model-1.safetensors")
    index = {"weight_map": dict.fromkeys(weights, "model-1.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    safetensors.torch.save_file({"model.norm.weight": torch.zeros(64)}, tmp_path / "model-2.safetensors")
    assert_random_parts_match(tmp_path, {"model.norm.weight": weights["model.norm.weight"].float()})


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        ("model.norm.weight", None, "lacks 1 of the model's tensors, such as model.norm.weight"),
        ("model.norm.weight", torch.ones(3), r"model.norm.weight has the shape \[3\], not \[64\]"),
        (f"{MLP}.experts.3.down_proj.weight", None, r"down_proj has the shape \[11, 64, 8\], not \[12, 64, 8\]"),
        (f"{MLP}.experts.3.up_proj.weight", None, "the parts of .*gate_up_proj cannot be put together"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused_by_name(tmp_path, name, tensor, words):
    weights = read_weights(write_model(tmp_path, "qwen3_moe", **EXPERTS))
    del weights[name]
    rewrite(tmp_path, weights if tensor is None else weights | {name: tensor})
    with pytest.raises(LongreinError, match=words):
        PretrainedTensors(tmp_path, empty_model(tmp_path))


def test_a_file_that_is_cut_short_is_refused_by_name(tmp_path):
    path = write_model(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(LongreinError, match=r"model\.safetensors is damaged"):
        PretrainedTensors(tmp_path, empty_model(tmp_path))
