"""A layout that cannot work is refused before anything starts, with some that can."""

import random

import pytest

from longrein.config.loading import load_config
from longrein.orchestrator.config import RunConfig
from longrein.trainer.config import BackendConfig
from longrein.types.errors import LongreinError
from tests.support.commands import REPOSITORY, longrein_here
from tests.support.tiny_run import write_config

QWEN3 = {"num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 12288, "num_hidden_layers": 36}
QWEN3["model_type"] = "qwen3"
QWEN3_MOE = QWEN3 | {"num_key_value_heads": 4, "intermediate_size": 6144, "num_hidden_layers": 48, "num_experts": 128}
QWEN3_MOE["model_type"] = "qwen3_moe"
PUBLISHED = {"Qwen/Qwen3-8B": QWEN3, "Qwen/Qwen3-30B-A3B": QWEN3_MOE}


def offers(table, model):
    try:
        BackendConfig(**table).check_layout(model)
    except LongreinError as error:
        why, *lines = str(error).splitlines()
        pairs = [[word.removeprefix("trainer.").split("=") for word in line.split()] for line in lines]
        return why, [{key: int(size) for key, size in line} for line in pairs]
    return None


@pytest.mark.parametrize(("name", "gpus"), [("train", 8), ("megatron-dense", 8), ("megatron-moe", 32)])
def test_an_examples_layout_fits_its_model_and_its_gpus(name, gpus):
    config = load_config(REPOSITORY / f"examples/swebench/{name}.toml", [], RunConfig)
    config.trainer.check_layout(model := PUBLISHED[config.model])
    nodes, gpus_per_node = config.engine.shape
    assert config.trainer.ranks + config.engine.replicas * nodes * gpus_per_node == gpus
    assert model["num_key_value_heads"] % config.engine.tensor_parallel == 0


@pytest.mark.parametrize(
    ("table", "model", "words", "first"),
    [
        ({"ranks": 8, "tensor_parallel": 8}, QWEN3_MOE, "num_key_value_heads is 4", {"tensor_parallel": 4}),
        ({"ranks": 6, "expert_parallel": 6}, QWEN3_MOE, "num_experts is 128", {"expert_parallel": 2}),
        ({"ranks": 7, "tensor_parallel": 2, "pipeline_parallel": 2}, QWEN3, "multiple of", {"ranks": 8}),
        ({"ranks": 2, "expert_parallel": 2}, QWEN3, "no experts", {"expert_parallel": 1}),
        ({"ranks": 16, "pipeline_parallel": 16}, QWEN3, "cannot fill 16 stages", {"pipeline_parallel": 8}),
    ],
)
def test_the_cause_and_the_nearest_layout_are_named(table, model, words, first):
    why, offered = offers(table | {"backend": "megatron"}, model)
    assert words in why and offered[0] == first


def test_whatever_is_offered_works():
    rng = random.Random(0)
    refused = 0
    for _ in range(200):
        backend, keys = rng.choice([("fsdp", ["tensor", "context"]), ("megatron", ["tensor", "pipeline", "expert"])])
        table = {"backend": backend, "ranks": rng.randint(1, 64)} | {
            f"{key}_parallel": rng.randint(1, 8) for key in keys
        }
        model = rng.choice([QWEN3, QWEN3_MOE])
        refusal = offers(table, model)
        if refusal:
            refused += 1
            assert refusal[1] and not any(offers(table | change, model) for change in refusal[1])
    assert refused > 100


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["trainer.backend=megatron", "trainer.ranks=4", "trainer.tensor_parallel=4"], "trainer.tensor_parallel=2"),
        (["trainer.experts.balance=0.01"], "has no experts"),
    ],
)
def test_train_refuses_before_it_makes_a_run(tiny_model, tmp_path, settings, words):
    assert words in longrein_here("train", write_config(tmp_path, tiny_model), *settings, code=1).stderr
    assert not (tmp_path / "run").exists()
