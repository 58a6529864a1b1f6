"""Promise 6 on two FSDP ranks, for each family in the layout in which it is published."""

import re
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from longrein.weights.local_checkpoint import LocalCheckpoint
from longrein.weights.store import WeightStore
from tests.support.engines import read_weights
from tests.support.models import reference_model, with_adapter
from tests.trainer import published, ranks
from tests.trainer.episodes import Call
from tests.trainer.families import TRAINED
from tests.trainer.ranks import on_ranks_by_name, slow_unless
from tests.trainer.test_gradients import sampled_by

WRITERS = {name: family.write for name, family in TRAINED.items()} | {
    "Qwen2.5 tied": partial(published.qwen2_5, tied=True),
    "Qwen3.5 tied": partial(published.qwen3_5, tied=True),
    "own head under a tied config": published.own_head_under_a_tied_config,
}
DEFAULT_FAMILIES = {
    *("Qwen2.5", "Qwen2.5 tied", "Qwen3.5 tied", "Qwen3.5 MoE", "Qwen3.6 MoE", "gpt-oss", "Seed-OSS"),
    *("Gemma 4 MoE", "Gemma 4 E sizes", "Llama 4", "Kimi K2.5", "own head under a tied config"),
}
GROUPS = [[([Call([5, 6, 7], list(range(10, 22)))], 1.0), ([Call([5, 6, 7], list(range(30, 42)))], 0.0)]]
"""Two episodes, so that each rank computes one."""
DEFAULT_WITH_LORA = {"Qwen2.5 tied", "Qwen3.5 MoE", "gpt-oss", "Gemma 4 MoE"}
EACH_FAMILY = [slow_unless(family in DEFAULT_FAMILIES, family) for family in WRITERS]
EACH_FAMILY_WITH_LORA = [slow_unless(family in DEFAULT_WITH_LORA, family) for family in WRITERS]
UNREACHED = r"\.(indexer|vision_tower)\."
"""The layers that take an adapter and get no gradient."""
DISAGREEMENTS = {
    "name": ([("a", 2), ("model.language_model.b", 2)], [("a", 2), ("model.b", 2)]),
    "order": ([("q.bias", 2), ("q.weight", 4)], [("q.weight", 4), ("q.bias", 2)]),
    "shape": ([("a", 2)], [("a", 3)]),
    "count": ([("a", 2), ("lm_head.weight", 2)], [("a", 2)]),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, request):
    """Run every case that this session selected in one pair of ranks."""
    trainings = {}
    for item in request.session.items:
        if item.module is request.module and "family" in item.fixturenames:
            training = "lora" if "adapter" in item.originalname else "full"
            trainings.setdefault(item.callspec.params["family"], set()).add(training)

    models = {}
    folders = {}
    cases = {}
    for family in trainings:
        model = models[family] = WRITERS[family](tmp_path_factory.mktemp("model"))
        groups = sampled_by(model, GROUPS, noise=0)
        for training in sorted(trainings[family]):
            table = {"lora": {"rank": 2}} if training == "lora" else {}
            folder = folders[family, training] = tmp_path_factory.mktemp("run")
            cases[family, training] = (ranks.publishes, model, table | {"learning_rate": 1e-2}, groups, folder)
    for difference, exports in DISAGREEMENTS.items():
        folder = folders[difference] = tmp_path_factory.mktemp("run")
        cases[difference] = (ranks.disagrees, exports, folder)

    results = on_ranks_by_name({"ranks": 2}, cases)
    stores = {case: WeightStore(folder / "weights") for case, folder in folders.items()}
    return SimpleNamespace(models=models, results=results, stores=stores)


def take_the_delta(store, path):
    """Bring a replica from version 0's snapshot to version 1, as an engine's host does."""
    shutil.copyfile(store.snapshot(0), path)
    replica = LocalCheckpoint(path)
    assert replica.checksum == store.version(0).checksum
    replica.apply(store.delta(1), store.version(1).checksum)


def assert_same_bits(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def with_fused_experts(tensors):
    """Undo the split that transformers makes of all experts, where those of Qwen3.5's MTP layer are apart."""
    tensors = dict(tensors)
    for layer in range(published.SIZES["num_hidden_layers"]):
        experts = f"model.language_model.layers.{layer}.mlp.experts"
        gates, ups, downs = (
            torch.stack([tensors.pop(f"{experts}.{number}.{part}.weight") for number in range(4)])
            for part in ("gate_proj", "up_proj", "down_proj")
        )
        tensors[f"{experts}.gate_up_proj"] = torch.cat([gates, ups], dim=1)
        tensors[f"{experts}.down_proj"] = downs
    return tensors


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_version_0_is_the_checkpoint_in_bf16(outcomes, family):
    snapshot = safetensors.torch.load_file(outcomes.stores[family, "full"].snapshot(0))
    if family == "Qwen3.5 MoE":
        snapshot = with_fused_experts(snapshot)
    checkpoint = {name: tensor.bfloat16() for name, tensor in read_weights(outcomes.models[family]).items()}
    if family in TRAINED and TRAINED[family].left_out:
        checkpoint = {name: checkpoint[name] for name in checkpoint if not re.match(TRAINED[family].left_out, name)}
    assert_same_bits({name: tensor.bfloat16() for name, tensor in snapshot.items()}, checkpoint)


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_a_replica_takes_the_delta_and_holds_the_trainers_weights(outcomes, family, tmp_path):
    result = outcomes.results[family, "full"]
    store = outcomes.stores[family, "full"]
    assert result["metrics"]["train/logprob_gap_max"] < 1e-4 < result["metrics"]["train/grad_norm"]
    assert store.version(1).checksum != store.version(0).checksum

    folder = shutil.copytree(outcomes.models[family], tmp_path / "model")
    take_the_delta(store, folder / "model.safetensors")
    assert_same_bits(dict(reference_model(folder).named_parameters()), result["trained"])
    assert result["resumed"] == store.version(1)


@pytest.mark.parametrize("family", EACH_FAMILY_WITH_LORA)
def test_a_replica_takes_an_adapters_delta_and_peft_loads_it(outcomes, family, tmp_path):
    result = outcomes.results[family, "lora"]
    store = outcomes.stores[family, "lora"]
    assert result["metrics"]["train/logprob_gap_max"] < 1e-4
    assert all(factor.any() for name, factor in result["trained"].items() if not re.search(UNREACHED, name))

    take_the_delta(store, tmp_path / "adapter.safetensors")
    factors = safetensors.torch.load_file(tmp_path / "adapter.safetensors")
    model = with_adapter(reference_model(outcomes.models[family]), result["adapter"], factors).get_base_model()
    assert_same_bits({name: factor for name, factor in model.named_parameters() if "lora_" in name}, result["trained"])
    assert result["resumed"] == store.version(1)


@pytest.mark.parametrize(
    ("difference", "first", "second"),
    [
        ("name", "model.language_model.b (F32 [2])", "model.b (F32 [2])"),
        ("order", "q.bias (F32 [2])", "q.weight (F32 [4])"),
        ("shape", "a (F32 [2])", "a (F32 [3])"),
        ("count", "lm_head.weight (F32 [2])", "nothing"),
    ],
)
def test_ranks_that_export_different_tensors_all_fail_by_name_and_publish_nothing(outcomes, difference, first, second):
    errors = outcomes.results[difference]
    assert len(errors) == 2
    for error in errors:
        assert f"rank 0 has {first}, rank 1 has {second}" in str(error)
    assert outcomes.stores[difference].numbers() == []
