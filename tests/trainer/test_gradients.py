"""Promise 7: whatever the layout, the gradient is that of scoring each call alone in plain transformers."""

import dataclasses
import functools
from importlib.metadata import entry_points

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.support.engines import nudged, read_weights
from tests.support.models import reference_logprobs, reference_model, with_adapter, write_model
from tests.trainer.episodes import random_groups
from tests.trainer.ranks import each_layout, on_ranks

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
BUDGETS = (1, 200, 10_000)
LAYOUTS = {
    "one rank": {},
    "two ranks": {"ranks": 2, "activation_checkpointing": True},
    "tensor": {"ranks": 2, "tensor_parallel": 2},
    "context": {"ranks": 2, "context_parallel": 2},
    "tensor and context": {"ranks": 4, "tensor_parallel": 2, "context_parallel": 2, "activation_checkpointing": True},
}
EACH = each_layout(LAYOUTS, area="recipes")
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


def sampled_by(folder, groups, noise=0.3):
    """With a sampler's logprobs that are near the model's own."""
    model, generator = reference_model(folder), torch.Generator().manual_seed(0)

    @torch.no_grad()
    def scored(call):
        logprobs = reference_logprobs(model, call.prompt + call.sampled, len(call.prompt), call.temperature)
        logprobs += noise * torch.randn(len(logprobs), generator=generator)
        return dataclasses.replace(call, logprobs=logprobs.clamp(max=0).tolist())

    return [[(list(map(scored, calls)), reward) for calls, reward in group] for group in groups]


def call_by_call(folder, groups):
    """The default recipe, written out. An episode has one advantage, however many branches it has."""
    model, count = reference_model(folder), sum(len(c.sampled) for g in groups for calls, _ in g for c in calls)
    for group in groups:
        for calls, reward in group:
            advantage = reward - np.mean([other for _, other in group])
            for call in calls:
                p = reference_logprobs(model, call.prompt + call.sampled, len(call.prompt), call.temperature).exp()
                q = torch.tensor(call.logprobs).exp()
                dropped = (p > q + 0.2) if advantage > 0 else (p < q - 0.2)
                (-(p / q * advantage)[~dropped].sum() / count).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def error(ours, theirs):
    assert ours.keys() == theirs.keys()
    ours, theirs = (torch.cat([each[name].ravel() for name in theirs]) for each in (ours, theirs))
    assert theirs.norm() > 0
    return float((ours - theirs).norm() / theirs.norm())


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By kind: its folder, random episodes of its own, and their gradient."""

    @functools.cache
    def model(kind):
        folder = write_model(tmp_path_factory.mktemp(kind), kind, **MODELS[kind])
        groups = sampled_by(folder, random_groups(list(MODELS).index(kind)))
        return folder, groups, call_by_call(folder, groups)

    return model


@pytest.fixture(scope="module")
def found(models, tmp_path_factory):
    """Runs every case in a layout, once."""
    llama, groups, _ = models("llama")
    other, saved = write_model(tmp_path_factory.mktemp("other")), tmp_path_factory.mktemp("saved")
    safetensors.torch.save_file(nudged(read_weights(llama), 0), other / "model.safetensors", {"format": "pt"})
    keys = KEYS | {"distill": {"teacher": {"model": str(other)}}}
    recipes = {name: {"preset": name} | keys.get(name, {}) for name in PRESETS} | MORE

    @functools.cache
    def run(layout):
        cases = {}
        for budget in BUDGETS if layout == "one rank" else (200, 10_000) if layout == "two ranks" else (200,):
            tokens = {"micro_batch_tokens": budget}
            cases |= {(kind, budget): ("gradients", models(kind)[0], tokens, models(kind)[1]) for kind in MODELS}
            for name, table in recipes.items() if layout != "tensor and context" else MORE.items():
                cases[name, budget] = ("gradients", llama, table | tokens, groups, other)
        for kind in ("qwen3", "qwen3_moe", "gpt_oss"):
            arguments = ("steps", models(kind)[0], {"learning_rate": 1e-3}, models(kind)[1])
            cases[kind, "saves"] = (*arguments, None, saved / layout / kind)
            cases[kind, "loads"] = (*arguments, saved / layout / kind)
            if layout != "tensor":
                run("tensor")
                cases[kind, "loads another's"] = (*arguments, saved / "tensor" / kind)
        for kind in ("llama", "qwen3", "gemma2") if "tensor" not in layout else ():
            cases[kind, "adapters"] = ("adapters", *models(kind)[:2], saved / layout / f"{kind}-adapters")
        return dict(zip(cases, on_ranks(LAYOUTS[layout], list(cases.values())), strict=True))

    return run


@pytest.mark.parametrize("layout", EACH)
def test_a_trees_gradient_is_that_of_separate_calls(models, found, layout):
    for (kind, budget), result in found(layout).items():
        if kind in MODELS and budget in BUDGETS:
            assert result["obstacle"] is None
            assert error(*result["gradients"], models(kind)[2]) < 1e-4, (kind, budget)


@pytest.mark.parametrize("layout", EACH)
def test_no_recipes_gradient_depends_on_the_layout(found, layout):
    for (name, budget), result in found(layout).items():
        if name not in MODELS:
            for ours, whole in zip(result["gradients"], found("one rank")[name, 10_000]["gradients"], strict=True):
                assert error(ours, whole) < 1e-4, (name, budget)


def test_each_recipe_has_a_gradient_of_its_own(found):
    firsts = [(name, found("one rank")[name, 10_000]["gradients"][0]) for name in PRESETS]
    assert [(a, b) for a, x in firsts for b, y in firsts if a < b and error(x, y) < 1e-3] == []


def test_what_is_computed_follows_the_budget(found):
    ratios = [found("one rank")["llama", budget]["metrics"] for budget in BUDGETS]
    ratios = [metrics["train/computed_tokens"] / metrics["train/tree_tokens"] for metrics in ratios]
    assert ratios[0] > ratios[1] > ratios[2] == 1


@pytest.mark.parametrize("layout", EACH)
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe", "gpt_oss"])
def test_a_checkpoint_goes_on_in_any_layout_and_the_export_is_the_models_file(models, found, layout, kind):
    def flat(bits):
        return np.concatenate([bits[name] for name in sorted(bits)])

    kept, restored = found(layout)[kind, "saves"], found(layout)[kind, "loads"]
    stored = {name: tensor.view(torch.uint16).numpy().ravel() for name, tensor in read_weights(models(kind)[0]).items()}
    assert kept["first"].keys() == stored.keys() and (flat(kept["first"]) == flat(stored)).all()
    assert (flat(kept["last"]) == flat(restored["last"])).all()
    assert (flat(kept["last"]) != flat(kept["middle"])).mean() > 0.3
    files = [safetensors.torch.load_file(path) for path in kept["folder"].glob("*.safetensors")]
    assert sum(each.numel() for file in files for each in file.values()) == 3 * len(flat(stored)) + 1  # None twice.
    if moved := found(layout).get((kind, "loads another's")):
        theirs = found("tensor")[kind, "saves"]
        assert (flat(moved["middle"]) == flat(theirs["middle"])).all()
        assert moved["metrics"]["train/grad_norm"] == pytest.approx(theirs["metrics"]["train/grad_norm"], rel=1e-4)
        assert (flat(moved["last"]) != flat(theirs["last"])).mean() < 0.01  # A master may lie on a rounding's edge.


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2"])
@pytest.mark.parametrize("layout", ["one rank", "two ranks", "context"])
def test_each_adapter_on_a_shared_base_has_the_gradient_that_peft_gives_it_alone(models, found, layout, kind):
    folder, groups, _ = models(kind)
    for config, held, gradient in found(layout)[kind, "adapters"]:
        assert all(factor.any() for factor in held.values())
        model = with_adapter(reference_model(folder), config, held)
        for call in (call for group in groups for calls, _ in group for call in calls):
            reference_logprobs(model, call.prompt + call.sampled, len(call.prompt), call.temperature).sum().backward()
        theirs = {name.replace(".default", ""): each.grad for name, each in model.named_parameters() if "lora_" in name}
        assert error(gradient, theirs) < 1e-4


def test_a_model_with_linear_attention_trains_by_sequence_and_says_so(tmp_path):
    sizes = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
    kinds = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 2}
    folder = write_model(tmp_path, "qwen3_5_text", **sizes, **kinds)
    groups = sampled_by(folder, random_groups(0, sizes=(2, 3)))
    tower = {"model.visual.weight": torch.ones(3).bfloat16()}  # As the published checkpoints have.
    safetensors.torch.save_file(read_weights(folder) | tower, folder / "model.safetensors", {"format": "pt"})
    result, stepped = on_ranks({"ranks": 2}, [(name, folder, {}, groups) for name in ("gradients", "steps")])
    assert "model.visual.weight" in stepped["last"] and len(stepped["last"]) == len(read_weights(folder))
    assert "linear_attention" in result["obstacle"]
    assert error(*result["gradients"], call_by_call(folder, groups)) < 1e-4


def test_lora_leaves_fused_experts_alone(tmp_path):
    experts = {"n_routed_experts": 4, "n_shared_experts": 1, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
    folder = write_model(tmp_path, "glm4_moe", **experts, **EXPERTS)
    [result] = on_ranks(LAYOUTS["tensor"], [("gradients", folder, {"lora": {"rank": 2}}, random_groups(0))])
    assert {name.split(".")[3] for name in result["gradients"][0]} == {"self_attn"}


@pytest.mark.gpu
def test_flex_attention_gives_the_gradient_of_separate_calls(models):
    exact, small = {"precision": "fp32"}, {"micro_batch_tokens": 300}
    offloaded = small | {"cpu_offload": True, "activation_checkpointing": True}
    cases = [("llama", exact), ("llama", exact | small), ("mistral", exact | small), ("gpt_oss", exact)]
    cases += [("gemma2", exact), ("llama", small), ("llama", offloaded), ("qwen3_moe", small)]
    results = on_ranks({}, [("gradients", models(k)[0], table, models(k)[1]) for k, table in cases], gpu=True)
    errors = [error(*result["gradients"], models(k)[2]) for (k, _), result in zip(cases, results, strict=True)]
    print("Relative errors:", *zip(cases, errors, strict=True), sep="\n")
    assert all(e < (1e-4 if "precision" in table else 0.2) for (_, table), e in zip(cases, errors, strict=True))
