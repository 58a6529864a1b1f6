"""The large mixtures of experts, in the layouts in which they are published, train on Megatron as they do on FSDP."""

import dataclasses
import functools
import re
import shutil
from collections import defaultdict

import numpy as np
import pytest
import safetensors.torch
import torch

from longrein.models.files import ModelFiles
from longrein.trainer.config import TrainerConfig
from longrein.trainer.layouts import experts_of
from longrein.weights.local_checkpoint import LocalCheckpoint
from longrein.weights.store import WeightStore
from tests.support.engines import read_weights
from tests.support.models import reference_model, with_adapter, write_model
from tests.trainer import published, trials
from tests.trainer.episodes import random_groups
from tests.trainer.ranks import on_ranks_by_name
from tests.trainer.test_gradients import flat, sampled_by, stored_bits
from tests.trainer.test_megatron import LATENT, PLAIN

pytestmark = pytest.mark.slow

SHARED_INDEXERS = LATENT | published.INDEXER | {"num_hidden_layers": 4}
SHARED_INDEXERS["indexer_types"] = ["full", "shared", "shared", "full"]  # So the second stage cannot start halfway.
FAMILIES = {
    "Qwen3.5-MoE": functools.partial(published.qwen3_5, moe=True),
    "Qwen3.6-MoE": functools.partial(published.qwen3_6, moe=True),
    "gpt-oss": published.gpt_oss,
    "GLM-4.7-Flash": published.glm4_7_flash,
    "GLM-5": published.glm5,
    "GLM-5 with shared indexers": functools.partial(write_model, kind="glm_moe_dsa", **SHARED_INDEXERS),
    "DeepSeek-V3": published.deepseek_v3,
    "DeepSeek-V3.2": published.deepseek_v3_2,
    "Kimi K2": published.kimi_k2,
    "Kimi K2.5": published.kimi_k2_5,
}
LAYOUTS = {
    "expert and pipeline": {"ranks": 4, "expert_parallel": 2, "pipeline_parallel": 2, "activation_checkpointing": True},
    "expert and tensor": {"ranks": 2, "expert_parallel": 2, "tensor_parallel": 2},
    "expert and context": {"ranks": 2, "expert_parallel": 2, "context_parallel": 2},
}
BUCKET_SIZES = (2**28, 2**16)
TRAININGS = {"full": {}, "lora and replay": {"lora": {"rank": 2}, "experts": {"replay": True}}}
every_case = pytest.mark.parametrize(("layout", "family"), [(layout, name) for layout in LAYOUTS for name in FAMILIES])


def with_routes(groups, config):
    """Give each token experts that no router would choose. They depend on the token and its position alone."""
    layers = np.arange(config["num_hidden_layers"])[:, None]
    choices = np.arange(config["num_experts_per_tok"])

    def routed(call):
        tokens = np.array(call.prompt + call.sampled[:-1])
        firsts = (tokens + np.arange(len(tokens)))[:, None, None]
        routes = (firsts + layers + choices) % experts_of(config)
        routes[:, -1] = choices  # In the last layer, the second rank's experts get no token.
        return dataclasses.replace(call, routes=routes.reshape(len(tokens), -1).astype(np.int16))

    return [[(list(map(routed, calls)), reward) for calls, reward in group] for group in groups]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Gives a family's folder, and episodes that branch."""

    @functools.cache
    def model(family):
        folder = FAMILIES[family](tmp_path_factory.mktemp("model"))
        groups = sampled_by(folder, random_groups(0, sizes=(2,)))
        return folder, with_routes(groups, ModelFiles(folder).text_config)

    return model


@pytest.fixture(scope="module")
def many_experts(tmp_path_factory):
    """A model that is nearly all experts, which its file stacks."""
    keys = {"num_local_experts": 32, "num_experts_per_tok": 2, "intermediate_size": 128, "tie_word_embeddings": False}
    return write_model(tmp_path_factory.mktemp("model"), "gpt_oss", **keys)


@pytest.fixture(scope="module")
def results(models, many_experts, tmp_path_factory):
    """Gives a layout's results by family and training. They all run together, once."""

    @functools.cache
    def run(layout):
        keys = {} if layout == "fsdp" else LAYOUTS[layout] | {"backend": "megatron"}
        calls = {}
        for family in FAMILIES:
            folder, groups = models(family)
            TrainerConfig.model_validate(keys).check_layout(ModelFiles(folder).text_config)
            for training, table in TRAININGS.items():
                table = PLAIN | table | {"learning_rate": 1e-2}
                calls[family, training] = (
                    trials.one_published_step,
                    folder,
                    table,
                    groups,
                    tmp_path_factory.mktemp("run"),
                )
        if keys:
            for size in BUCKET_SIZES:
                calls["traffic", size] = (trials.traffic_of, many_experts, size)
        return on_ranks_by_name(keys, calls)

    return run


def with_stacked_experts(tensors):
    """Stack the experts that are apart, since FSDP exports some families' apart although their files stack them."""
    projections = defaultdict(dict)
    stacked = {}
    for name, tensor in tensors.items():
        match = re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name)
        if match is None:
            stacked[name] = tensor
        else:
            stack = f"{match[1]}.down_proj" if match[3] == "down" else f"{match[1]}.gate_up_proj"
            projections[stack][int(match[2]), match[3]] = tensor
    for stack, matrices in projections.items():
        experts = len({expert for expert, _ in matrices})
        stacked[stack] = torch.cat([matrices[key] for key in sorted(matrices)]).unflatten(0, (experts, -1))
    return stacked


def take_the_delta(store_folder, path):
    """Bring a replica from version 0's snapshot to version 1, as an engine's host does, and return its tensors."""
    store = WeightStore(store_folder)
    shutil.copyfile(store.snapshot(0), path)
    LocalCheckpoint(path).apply(store.delta(1), store.version(1).checksum)
    assert store.version(1).checksum != store.version(0).checksum
    return safetensors.torch.load_file(path)


@every_case
@pytest.mark.parametrize("training", TRAININGS)
def test_logprobs_and_each_tensors_gradient_are_those_of_fsdp(results, layout, family, training):
    ours = results(layout)[family, training]
    theirs = results("fsdp")[family, training]
    for field in ("scores", "entropies", "expert_loads", "rerouted_share"):
        np.testing.assert_allclose(getattr(ours["output"], field), getattr(theirs["output"], field), atol=1e-4, rtol=0)
    assert (ours["output"].rerouted_share > 0.2) == ("replay" in training)

    gradient = with_stacked_experts(ours["gradient"])
    expected = with_stacked_experts(theirs["gradient"])
    assert gradient.keys() == expected.keys()
    whole_norm = torch.nn.utils.get_total_norm(expected.values())
    assert whole_norm > 0
    for name, tensor in expected.items():
        assert (gradient[name] - tensor).norm() <= 1e-4 * tensor.norm() + 1e-7 * whole_norm, name


@every_case
def test_the_published_weights_are_the_files_and_then_the_trainers_bit_for_bit(
    models, results, layout, family, tmp_path
):
    result = results(layout)[family, "full"]
    model, _ = models(family)
    trained = {name: master.bfloat16() for name, master in result["weights"].items()}
    stored = {name: tensor.bfloat16() if name in trained else tensor for name, tensor in read_weights(model).items()}
    torch.testing.assert_close(
        safetensors.torch.load_file(WeightStore(result["store"]).snapshot(0)), stored, rtol=0, atol=0
    )

    folder = shutil.copytree(model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors*"))
    replica = take_the_delta(result["store"], folder / "model.safetensors")
    torch.testing.assert_close(replica, stored | trained, rtol=0, atol=0)
    loaded = sorted(parameter.double().abs().sum().item() for parameter in reference_model(folder).parameters())
    sums = sorted(tensor.double().abs().sum().item() for tensor in with_stacked_experts(trained).values())
    assert loaded == pytest.approx(sums, rel=1e-12)


@every_case
def test_the_published_adapter_is_the_trainers_and_peft_loads_it(models, results, layout, family, tmp_path):
    result = results(layout)[family, "lora and replay"]
    replica = take_the_delta(result["store"], tmp_path / "adapter.safetensors")
    trained = {name: master.bfloat16() for name, master in result["weights"].items()}
    torch.testing.assert_close(replica, trained, rtol=0, atol=0)
    with_adapter(reference_model(models(family)[0]), result["adapter"], replica)


@pytest.mark.parametrize("layout", ["expert and pipeline", "expert and tensor"])
def test_a_rank_reads_only_its_shard(many_experts, results, layout):
    read = results(layout)["traffic", BUCKET_SIZES[0]]["read"]
    size = len(flat(stored_bits(many_experts)))
    assert sum(read) >= size and max(read) < 1.1 * size / len(read)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_export_has_one_broadcast_from_each_rank_for_each_bucket(many_experts, results, layout):
    stored = stored_bits(many_experts)
    whole, in_buckets = (results(layout)["traffic", size] for size in BUCKET_SIZES)
    assert whole["broadcasts"] == LAYOUTS[layout]["ranks"] < in_buckets["broadcasts"]
    for export in (whole, in_buckets):
        assert export["bits"].keys() == stored.keys() and (flat(export["bits"]) == flat(stored)).all()
