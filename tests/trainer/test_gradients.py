"""Promise 7: whatever the layout, the gradient is that of scoring each call alone in plain transformers."""

import dataclasses
import functools
from importlib.metadata import entry_points

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.support.engines import nudged, read_weights
from tests.support.models import HYBRIDS, reference_logprobs, reference_model, with_adapter, write_model
from tests.trainer import ranks
from tests.trainer.episodes import random_groups
from tests.trainer.ranks import on_ranks, on_ranks_by_name, slow_unless

EXPERTS = {"num_experts_per_tok": 2}
MODELS = {
    "llama": {},
    "qwen3": {"tie_word_embeddings": False},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32},
    "seed_oss": {"attention_out_bias": True},
    "gpt_oss": EXPERTS | {"num_local_experts": 4, "sliding_window": 8, "max_position_embeddings": 131072},
    "mistral": {"sliding_window": 8},
    "gemma2": {"sliding_window": 8, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
}
LAYOUTS = {
    "one rank": {},
    "two ranks": {"ranks": 2, "activation_checkpointing": True},
    "tensor": {"ranks": 2, "tensor_parallel": 2},
    "context": {"ranks": 2, "context_parallel": 2},
    "tensor and context": {"ranks": 4, "tensor_parallel": 2, "context_parallel": 2, "activation_checkpointing": True},
}
PRESETS = sorted(entry_points(group="longrein.presets").names)
SHORT = {"max_length": 50, "overlong": {"buffer": 30}}
COV = {"share": 0.05}
KEYS = {
    "dapo": SHORT,
    "grpo": {"kl": {"coefficient": 0.5}},
    "clip-cov": {"loss": COV | {"low": 0.1}},
    "kl-cov": {"loss": COV},
}
"""So that each recipe's own part is at work on so small a step."""
MASKS = [{"kind": "sequence"}, {"kind": "sequence-mask", "low": 0.05}, {"kind": "geometric-mask", "low": 0.95}]
MORE = {
    "episode masks": {"anchor": "trainer", "corrections": MASKS, "reduction": "task-mean"},
    "entropy": {"entropy_bonus": 0.5, "advantage": {"kind": "turn-mean"}, "passes": 2},
    "lora": {"preset": "ppo", "lora": {"rank": 4}},
}
RECIPES = [*PRESETS, *MORE]
ONE_TREE = 10_000
"""A budget that holds a whole step. At 200 a step is cut into several trees, and at 1 into sequences."""
WHOLE = ("one rank", ONE_TREE)
SETTINGS = [("one rank", 1), ("two ranks", ONE_TREE), *((layout, 200) for layout in LAYOUTS)]
"""Each layout and budget that is compared with the whole step in one tree."""
DEFAULT_CASES = {
    WHOLE: ["llama", *RECIPES],
    ("one rank", 1): ["llama"],
    ("one rank", 200): [*MODELS, *HYBRIDS, *RECIPES, "llama adapters", "qwen3 own adapter", "llama bf16"],
    ("two ranks", 200): ["llama", "gspo", "qwen3_moe checkpoint", "gemma2 adapters", "qwen3_5_text"],
    ("tensor", 200): ["gpt_oss", "seed_oss", "lora", "qwen3_moe checkpoint"],
    ("context", 200): ["mistral", "gpt_oss", "entropy", "nemotron_h"],
}
"""What the default tier runs. The slow tier has the rest of the product."""
CHECKPOINTS = ["qwen3 checkpoint", "qwen3_moe checkpoint", "gpt_oss checkpoint"]
ADAPTERS = ["llama adapters", "qwen3 adapters", "gemma2 adapters", "qwen3_5_text adapters"]


def product(settings, names):
    return [(layout, budget, name) for layout, budget in settings for name in names]


MODEL_CASES = product([WHOLE, *SETTINGS], MODELS)
HYBRID_CASES = product([WHOLE, *(setting for setting in SETTINGS if "tensor" not in setting[0])], HYBRIDS)
HYBRID_CASES += product([("tensor and context", 200)], ["qwen3_5_text"])
OWN_ADAPTER_CASES = product([("one rank", 200), ("two ranks", 200)], ["qwen3 own adapter", "qwen3_next own adapter"])
OWN_ADAPTER_CASES += product([("context", 200)], ["qwen3_5_text own adapter"])
BF16_CASES = product([("one rank", 200)], ["llama bf16", "qwen3_5_text bf16", "nemotron_h bf16"])
RECIPE_CASES = product(SETTINGS[:-1], RECIPES) + product(SETTINGS[-1:], MORE)
CHECKPOINT_CASES = product([(layout, 200) for layout in LAYOUTS], CHECKPOINTS)
ADAPTER_CASES = product([(layout, 200) for layout in LAYOUTS if "tensor" not in layout], ADAPTERS)
ALL_CASES = product([WHOLE], RECIPES) + MODEL_CASES + RECIPE_CASES + CHECKPOINT_CASES + ADAPTER_CASES
ALL_CASES += HYBRID_CASES + OWN_ADAPTER_CASES + BF16_CASES


def is_default(layout, budget, name):
    return name in DEFAULT_CASES.get((layout, budget), ())


def for_cases(cases):
    parameters = [slow_unless(is_default(*case), *case) for case in cases]
    return pytest.mark.parametrize(("layout", "budget", "name"), parameters)


def sampled_by(folder, groups, noise=0.3):
    """With a sampler's logprobs that are near the model's own."""
    model = reference_model(folder)
    generator = torch.Generator().manual_seed(0)

    @torch.no_grad()
    def scored(call):
        logprobs = reference_logprobs(model, call.prompt + call.sampled, len(call.prompt), call.temperature)
        logprobs += noise * torch.randn(len(logprobs), generator=generator)
        return dataclasses.replace(call, logprobs=logprobs.clamp(max=0).tolist())

    return [[(list(map(scored, calls)), reward) for calls, reward in group] for group in groups]


def call_by_call(folder, groups, dtype=torch.float32, load=reference_model):
    """The default recipe, written out. An episode has one advantage, however many branches it has."""
    model = load(folder)
    for parameter in model.parameters():  # The rotary frequencies stay in fp32, as they do when transformers loads.
        parameter.data = parameter.data.to(dtype)
    count = sum(len(call.sampled) for group in groups for calls, _ in group for call in calls)
    for group in groups:
        for calls, reward in group:
            advantage = reward - np.mean([other for _, other in group])
            for call in calls:
                p = reference_logprobs(model, call.prompt + call.sampled, len(call.prompt), call.temperature).exp()
                q = torch.tensor(call.logprobs).exp()
                dropped = (p > q + 0.2) if advantage > 0 else (p < q - 0.2)
                (-(p / q * advantage)[~dropped].sum() / count).backward()
    return {name: tensor.grad.float() for name, tensor in model.named_parameters() if tensor.grad is not None}


def error(ours, theirs):
    assert ours.keys() == theirs.keys()
    ours, theirs = (torch.cat([tensors[name].ravel() for name in theirs]) for tensors in (ours, theirs))
    assert theirs.norm() > 0
    return float((ours - theirs).norm() / theirs.norm())


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By kind: its folder, random episodes of its own, and their gradient."""

    @functools.cache
    def model(kind):
        folder = write_model(tmp_path_factory.mktemp(kind), kind, **(MODELS | HYBRIDS)[kind])
        groups = sampled_by(folder, random_groups([*MODELS, *HYBRIDS].index(kind)))
        return folder, groups, call_by_call(folder, groups)

    return model


@pytest.fixture(scope="module")
def results(models, tmp_path_factory):
    """Gives a case's result. All of a layout's cases in one tier run together, once."""
    llama, llama_groups, _ = models("llama")
    other = write_model(tmp_path_factory.mktemp("other"))
    safetensors.torch.save_file(nudged(read_weights(llama), 0), other / "model.safetensors", {"format": "pt"})
    keys = KEYS | {"distill": {"teacher": {"model": str(other)}}}
    recipes = {name: {"preset": name} | keys.get(name, {}) for name in PRESETS} | MORE
    saved = tmp_path_factory.mktemp("saved")

    def calls_of(layout, budget, name):
        tokens = {"micro_batch_tokens": budget}
        if name in recipes:
            return {"": (ranks.gradients, llama, recipes[name] | tokens, llama_groups, other)}
        folder, groups, _ = models(name.split()[0])
        if name in MODELS | HYBRIDS:
            return {"": (ranks.gradients, folder, tokens, groups)}
        if name.endswith("bf16"):
            return {"": (ranks.gradients, folder, tokens | {"precision": "bf16"}, groups)}
        if name.endswith("own adapter"):
            return {"": (ranks.own_adapter, folder, groups)}
        if name in ADAPTERS:
            return {"": (ranks.adapters, folder, groups, saved / layout / name)}
        two_steps = (ranks.steps, folder, {"learning_rate": 1e-3}, groups)
        calls = {"saves": (*two_steps, None, saved / layout / name), "loads": (*two_steps, saved / layout / name)}
        if layout != "tensor":
            calls["loads another's"] = (*two_steps, result("tensor", budget, name, "saves")["folder"])
        return calls

    @functools.cache
    def run(layout, *, default):
        cases = [case for case in ALL_CASES if case[0] == layout and is_default(*case) == default]
        calls = {(*case, part): call for case in cases for part, call in calls_of(*case).items()}
        return on_ranks_by_name(LAYOUTS[layout], calls)

    def result(layout, budget, name, part=""):
        return run(layout, default=is_default(layout, budget, name))[layout, budget, name, part]

    return result


@for_cases(MODEL_CASES)
def test_a_trees_gradient_is_that_of_separate_calls(models, results, layout, budget, name):
    result = results(layout, budget, name)
    assert result["no tree"] is None
    assert error(*result["gradients"], models(name)[2]) < 1e-4


@for_cases(HYBRID_CASES)
def test_a_hybrids_tree_gives_each_tensor_the_gradient_of_separate_calls(models, results, layout, budget, name):
    result = results(layout, budget, name)
    [gradient] = result["gradients"]
    expected = models(name)[2]
    assert result["no tree"] is None
    assert error(gradient, expected) < 1e-4
    # The tensors that set the decay are too small to show in the whole.
    assert max(error({name: gradient[name]}, {name: expected[name]}) for name in expected) < 1e-3


@for_cases(RECIPE_CASES)
def test_no_recipes_gradient_depends_on_the_layout(results, layout, budget, name):
    updates = zip(results(layout, budget, name)["gradients"], results(*WHOLE, name)["gradients"], strict=True)
    assert max(error(ours, whole) for ours, whole in updates) < 1e-4


def test_each_recipe_has_a_gradient_of_its_own(results):
    firsts = [(name, results(*WHOLE, name)["gradients"][0]) for name in PRESETS]
    assert [(a, b) for a, x in firsts for b, y in firsts if a < b and error(x, y) < 1e-3] == []


def test_what_is_computed_follows_the_budget(results):
    steps = [results("one rank", budget, "llama")["metrics"] for budget in (1, 200, ONE_TREE)]
    ratios = [metrics["train/computed_tokens"] / metrics["train/tree_tokens"] for metrics in steps]
    assert ratios[0] > ratios[1] > ratios[2] == 1


def flat(bits):
    return np.concatenate([bits[name] for name in sorted(bits)])


def stored_bits(folder):
    return {name: tensor.view(torch.uint16).numpy().ravel() for name, tensor in read_weights(folder).items()}


@for_cases(CHECKPOINT_CASES)
def test_a_checkpoint_goes_on_and_the_export_is_the_models_file(models, results, layout, budget, name):
    kept = results(layout, budget, name, "saves")
    restored = results(layout, budget, name, "loads")
    stored = stored_bits(models(name.split()[0])[0])
    assert kept["first"].keys() == stored.keys() and (flat(kept["first"]) == flat(stored)).all()
    assert (flat(kept["last"]) == flat(restored["last"])).all()
    assert (flat(kept["last"]) != flat(kept["middle"])).mean() > 0.3
    files = [safetensors.torch.load_file(path) for path in kept["folder"].glob("*.safetensors")]
    assert sum(tensor.numel() for file in files for tensor in file.values()) == 3 * len(flat(stored)) + 1  # None twice.


@for_cases([case for case in CHECKPOINT_CASES if case[0] != "tensor"])
def test_a_checkpoint_of_two_tensor_ranks_goes_on_in_another_layout(results, layout, budget, name):
    moved = results(layout, budget, name, "loads another's")
    theirs = results("tensor", budget, name, "saves")
    assert (flat(moved["middle"]) == flat(theirs["middle"])).all()
    assert moved["metrics"]["train/grad_norm"] == pytest.approx(theirs["metrics"]["train/grad_norm"], rel=1e-4)
    assert (flat(moved["last"]) != flat(theirs["last"])).mean() < 0.01  # A master may lie on a rounding's edge.


def peft_gradient(folder, groups, config, factors):
    """The gradient of the sum of the logprobs by each factor, under its name in peft's files."""
    model = with_adapter(reference_model(folder), config, factors)
    for call in (call for group in groups for calls, _ in group for call in calls):
        reference_logprobs(model, call.prompt + call.sampled, len(call.prompt), call.temperature).sum().backward()
    return {name.replace(".default", ""): factor.grad for name, factor in model.named_parameters() if "lora_" in name}


@for_cases(ADAPTER_CASES)
def test_each_adapter_on_a_shared_base_has_the_gradient_that_peft_gives_it_alone(models, results, layout, budget, name):
    folder, groups, _ = models(name.split()[0])
    adapters = results(layout, budget, name)
    assert len(adapters) == 2
    for config, factors, gradient in adapters:
        assert all(factor.any() for factor in factors.values())
        assert error(gradient, peft_gradient(folder, groups, config, factors)) < 1e-4


@for_cases(OWN_ADAPTER_CASES)
def test_the_trainers_own_adapter_has_the_gradient_that_peft_gives_it(models, results, layout, budget, name):
    folder, groups, _ = models(name.split()[0])
    config, factors, gradient = results(layout, budget, name)
    assert all(factor.any() for factor in factors.values())
    assert error(gradient, peft_gradient(folder, groups, config, factors)) < 1e-4


@for_cases(BF16_CASES)
def test_in_bf16_the_gradient_is_as_near_as_that_of_plain_transformers(models, results, layout, budget, name):
    model = models(name.split()[0])
    assert 1e-4 < error(*results(layout, budget, name)["gradients"], model[2]) < bf16_tolerance(model)


def bf16_tolerance(model):
    """Twice the error that plain transformers makes in bf16. The two round differently, so neither bounds the other."""
    folder, groups, exact = model
    return 2 * error(call_by_call(folder, groups, torch.bfloat16), exact)


@pytest.mark.slow
def test_a_model_with_layers_that_take_no_tree_trains_by_sequence_and_says_so(tmp_path):
    folder = write_model(tmp_path, "lfm2", layer_types=["conv", "full_attention"])
    groups = sampled_by(folder, random_groups(0, sizes=(2, 3)))
    tower = {"model.visual.weight": torch.ones(3).bfloat16()}  # As the published checkpoints have.
    safetensors.torch.save_file(read_weights(folder) | tower, folder / "model.safetensors", {"format": "pt"})
    result, stepped = on_ranks({"ranks": 2}, [(run, folder, {}, groups) for run in (ranks.gradients, ranks.steps)])
    assert "model.visual.weight" in stepped["last"] and len(stepped["last"]) == len(read_weights(folder))
    assert "conv layers" in result["no tree"]
    assert error(*result["gradients"], call_by_call(folder, groups)) < 1e-4


@pytest.mark.slow
def test_lora_leaves_fused_experts_alone(tmp_path):
    experts = {"n_routed_experts": 4, "n_shared_experts": 1, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
    folder = write_model(tmp_path, "glm4_moe", **experts, **EXPERTS)
    [result] = on_ranks(LAYOUTS["tensor"], [(ranks.gradients, folder, {"lora": {"rank": 2}}, random_groups(0))])
    assert {name.split(".")[3] for name in result["gradients"][0]} == {"self_attn"}
