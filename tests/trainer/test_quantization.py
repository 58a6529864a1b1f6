"""Quantization-aware training, against transformers on the published tensors."""

import os
from unittest.mock import patch

import numpy as np
import pytest
import safetensors.torch
import torch

from longrein.models.files import ModelFiles
from longrein.weights.quantize import as_served
from longrein.weights.store import WeightStore
from tests.support.engines import read_weights
from tests.support.models import with_adapter, write_model
from tests.support.quantized import as_release, assert_same_bytes, dequantized_by_transformers
from tests.trainer import contract
from tests.trainer.ranks import on_ranks_by_name
from tests.trainer.trials import quantized_steps

pytestmark = pytest.mark.slow

LAYOUTS = {
    "fsdp": {},
    "fsdp-3-ranks": {"ranks": 3},
    "fsdp-tensor": {"ranks": 2, "tensor_parallel": 2},
    "fsdp-experts": {"ranks": 4, "expert_parallel": 2},
    "megatron-stages": {"backend": "megatron", "ranks": 2, "pipeline_parallel": 2},
    "megatron-tensor-experts": {"backend": "megatron", "ranks": 2, "tensor_parallel": 2, "expert_parallel": 2},
}
DENSE = {"intermediate_size": 96}  # Two ranks cut through its groups and its blocks.
MIXTURE = DENSE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "mlp_only_layers": [0]}
CASES = {
    "dense int4": ("int4", {}),
    "dense fp8": ("fp8", {}),
    "dense int4 lora": ("int4", {"lora": {"rank": 4}}),
    "mixture int4": ("int4", {}),
    "mixture fp8": ("fp8", {}),
    "mixture fp8 lora": ("fp8", {"lora": {"rank": 4}}),
    "mixture fp8 bf16": ("fp8", {"precision": "bf16"}),
    "mixture int4 release": ("int4", {}),
    "mixture fp8 release": ("fp8", {}),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("quantized")
    folders = {}
    with patch.dict(os.environ, LONGREIN_CACHE=str(root / "cache")):
        for case, (quantization, _) in CASES.items():
            kind, settings = ("llama", DENSE) if "dense" in case else ("qwen3_moe", MIXTURE)
            folder = write_model(root / case, kind, **settings)
            if "release" in case:
                as_release(folder, quantization, [1, 32] if quantization == "int4" else None)
            folders[case] = as_served(ModelFiles(folder), quantization).folder
        yield folders


@pytest.fixture(scope="module")
def results_in(served, tmp_path_factory):
    results = {}

    def run(name):
        if name not in results:
            layout = LAYOUTS[name]
            cases = {
                case: (quantized_steps, served[case], table | {"quantization": form}, tmp_path_factory.mktemp("run"))
                for case, (form, table) in CASES.items()
                if "mixture" in case or "expert_parallel" not in layout
            }
            results[name] = on_ranks_by_name(layout, cases)
        return results[name]

    return run


def version_folder(result, served, number):
    folder = result["folder"] / f"version-{number}"
    ModelFiles(served).copy_without_weights(folder)
    WeightStore(result["folder"] / "weights").materialize(number, folder / "model.safetensors")
    return folder


def scores_of(model):
    """Return each target's logprob and entropy in the contract's batch."""
    batch = contract.BATCH
    scores = torch.zeros(2, len(batch.tokens))
    for sample in batch.samples:
        logits = model(torch.tensor(sample.ids)[None].long()).logits[0, sample.positions]
        logprobs = (logits / torch.tensor(batch.temperatures[sample.target_index])[:, None]).log_softmax(-1)
        scores[0, sample.target_index] = logprobs[range(len(logits)), batch.tokens[sample.target_index]]
        scores[1, sample.target_index] = -(logprobs.exp() * logprobs).sum(-1)
    return scores


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_trainer_computes_with_what_it_publishes(layout, served, results_in):
    for case, result in results_in(layout).items():
        if "bf16" in case:  # Its arithmetic is too coarse for this, so the next test compares its weights.
            continue
        first = dequantized_by_transformers(served[case])
        start = scores_of(first)
        np.testing.assert_allclose(result["first"].scores, start[0].detach(), atol=2e-5, err_msg=case)
        np.testing.assert_allclose(result["reference"].scores, start[0].detach(), atol=2e-5, err_msg=case)
        folder = version_folder(result, served[case], 2)
        if "lora" in case:
            factors = safetensors.torch.load_file(folder / "model.safetensors")
            last = with_adapter(first, result["adapter"], factors)
        else:
            assert_same_bytes(read_weights(version_folder(result, served[case], 0)), read_weights(served[case]))
            (start * torch.tensor(contract.COTANGENTS)).sum().backward()
            norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in first.parameters()])
            assert result["norm"] == pytest.approx(float(norm), rel=1e-4), (
                f"{case}: the gradient goes straight through."
            )
            last = dequantized_by_transformers(folder)
        np.testing.assert_allclose(result["last"].scores, scores_of(last)[0].detach(), atol=2e-5, err_msg=case)
        assert np.abs(result["last"].scores - result["first"].scores).max() > 1e-3, case
        assert result["resumed"] == result["checksum"], case


@pytest.mark.parametrize("layout", LAYOUTS)
def test_in_bf16_the_parameters_are_the_published_values(layout, served, results_in):
    case = "mixture fp8 bf16"
    result = results_in(layout)[case]
    published = dequantized_by_transformers(version_folder(result, served[case], 2)).state_dict()
    experts = published["model.layers.1.mlp.experts.gate_up_proj"]
    published["model.layers.1.mlp.experts.3.up_proj.weight"] = experts[3].chunk(2)[1]
    names = published.keys() & result["held"].keys()
    assert len(names) > 15
    for name in names:
        held = torch.tensor(result["held"][name]).view(torch.bfloat16)
        assert torch.equal(held, published[name].bfloat16().flatten()), name
    assert result["resumed"] == result["checksum"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_small_steps_change_a_few_codes_and_the_same_ones_in_every_layout(layout, served, results_in):
    for case, result in results_in(layout).items():
        if "lora" in case or "bf16" in case:
            continue
        before = read_weights(served[case])
        after = read_weights(version_folder(result, served[case], 2))
        on_one_rank = read_weights(version_folder(results_in("fsdp")[case], served[case], 2))
        codes = [name for name in before if before[name].dtype in (torch.int32, torch.float8_e4m3fn)]

        def differing(left, right, codes=codes):
            return sum(int((left[name].view(torch.uint8) != right[name].view(torch.uint8)).sum()) for name in codes)

        assert differing(before, after) > 100, case
        assert differing(after, on_one_rank) <= 0.02 * differing(before, after), case
        assert all(torch.equal(before[name], after[name]) for name in before if "scale" in name), case
