"""In any layout, Megatron trains as FSDP does, whose gradient `test_gradients` checks against plain transformers."""

import dataclasses
import functools
import math

import numpy as np
import pytest
import safetensors.torch
import torch

from longrein.types.errors import LongreinError
from tests.support.engines import nudged, read_weights
from tests.support.models import reference_model, write_model
from tests.trainer import trials
from tests.trainer.episodes import random_groups
from tests.trainer.ranks import each_layout, on_ranks
from tests.trainer.test_gradients import error, sampled_by

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
GROUPED = EXPERTS | {"n_routed_experts": 8, "n_shared_experts": 1, "first_k_dense_replace": 1, "num_hidden_layers": 3}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 32.0, "rope_theta": 1e4, "original_max_position_embeddings": 64}
MODELS = {
    "llama": {"rope_parameters": YARN | LLAMA3},
    "qwen3": {"tie_word_embeddings": False, "rope_parameters": YARN, "num_hidden_layers": 3},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "norm_topk_prob": True},
    "deepseek_v3": GROUPED
    | {"n_group": 2, "topk_group": 1, "num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 16}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 24, "v_head_dim": 16, "head_dim": 8, "tie_word_embeddings": False}
    | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    "mixtral": {"num_experts_per_tok": 2, "num_local_experts": 4},
    "glm4_moe": GROUPED | {"use_qk_norm": True, "attention_bias": True},
}
"""The vocabulary is odd, so two ranks must pad it."""
MAIN, DENSE = list(MODELS)[:4], {"llama", "qwen3", "qwen2"}
LAYOUTS = {
    "tensor": {"ranks": 2, "tensor_parallel": 2},
    "pipeline": {"ranks": 2, "pipeline_parallel": 2, "activation_checkpointing": True},
    "expert": {"ranks": 2, "expert_parallel": 2},
    "tensor and pipeline": {"ranks": 4, "tensor_parallel": 2, "pipeline_parallel": 2},
    "context and data": {"ranks": 4, "context_parallel": 2},
    "tensor, expert and data": {"ranks": 4, "tensor_parallel": 2, "expert_parallel": 2},
}
EACH = each_layout(LAYOUTS, area="megatron")
PLAIN = {"micro_batch_tokens": 200, "learning_rate": 1e-4, "betas": (0, 0.999), "max_grad_norm": 1e9}
RECIPES = {
    "critic": ("llama", {"preset": "ppo", "entropy_bonus": 0.1, "max_grad_norm": 0.1, "weight_decay": 0.1}),
    "lora": ("qwen3", {"preset": "ppo", "lora": {"rank": 4, "modules": ["q_proj", "v_proj", "up_proj", "down_proj"]}}),
    "latent lora": ("deepseek_v3", {"lora": {"rank": 2}, "preset": "grpo"}),
    "balance": ("qwen3_moe", {"experts": {"balance": 1.0}}),
    "replay": ("deepseek_v3", {"experts": {"replay": True}}),
}


def routed_by(folder, groups):
    """With the experts that this model chooses."""
    model, chosen = reference_model(folder), {}
    for number, layer in enumerate(model.model.layers):
        if hasattr(layer.mlp, "gate"):
            layer.mlp.gate.register_forward_hook(lambda *call, number=number: chosen.update({number: call[2][2]}))

    @torch.no_grad()
    def routed(call):
        model(torch.tensor([call.prompt + call.sampled[:-1]]))
        dense = torch.zeros_like(next(iter(chosen.values())))
        routes = torch.cat([chosen.get(number, dense) for number in range(len(model.model.layers))], 1)
        return dataclasses.replace(call, routes=routes.short().numpy())

    return [[(list(map(routed, calls)), reward) for calls, reward in group] for group in groups]


def with_other_routers(folder, kind, target):
    write_model(target, kind, **MODELS[kind])
    weights = read_weights(folder)
    weights |= {name: each.roll(1, 0) for name, each in weights.items() if name.endswith("mlp.gate.weight")}
    safetensors.torch.save_file(weights, target / "model.safetensors", {"format": "pt"})
    return target


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """By name: a model, the keys of [trainer], and episodes that branch."""
    found = {}
    for seed, (kind, settings) in enumerate(MODELS.items()):
        folder = write_model(tmp_path_factory.mktemp(kind), kind, **settings)
        # Norms start as ones, where two that were swapped would not show.
        safetensors.torch.save_file(nudged(read_weights(folder), 0), folder / "model.safetensors", {"format": "pt"})
        found[kind] = folder, PLAIN, sampled_by(folder, random_groups(seed, sizes=(3, 2)))
    for name, (kind, table) in RECIPES.items():
        folder, _, groups = found[kind]
        if name == "replay":
            groups = routed_by(with_other_routers(folder, kind, tmp_path_factory.mktemp("other")), groups)
        found[name] = folder, PLAIN | table, groups
    return found


@pytest.fixture(scope="module")
def found(cases, tmp_path_factory):
    """Runs a layout's cases, once."""
    saved = tmp_path_factory.mktemp("saved")

    @functools.cache
    def run(name):
        layout = {} if name == "fsdp" else LAYOUTS[name] | {"backend": "megatron"}
        wanted = {}
        for case in cases if name in ("fsdp", "tensor") else (*MAIN, *RECIPES):
            if RECIPES.get(case, [case])[0] not in DENSE or "expert_parallel" not in layout:
                wanted[case] = (trials.three_steps, *cases[case], None, saved / name / case)
                if name not in ("fsdp", "tensor") and case in ("llama", "deepseek_v3", "lora") and run("tensor"):
                    wanted[case, "resumed"] = (trials.three_steps, *cases[case], saved / "tensor" / case)
        wanted["not finite"] = (trials.a_step_that_is_not_finite, *cases["qwen3_moe"][::2])
        return dict(zip(wanted, on_ranks(layout, list(wanted.values())), strict=True))

    return run


def flat(bits):
    return np.concatenate([bits[name] for name in sorted(bits)])


def assert_same_training(ours, theirs, case, steps=(1, 2, 3)):
    for step in steps:
        for name, gradient in theirs["gradient", step].items():
            assert error(ours["gradient", step][name], gradient) < 1e-4, (case, step)
    assert error(ours["weights"], theirs["weights"]) < 1e-4 < error(theirs["start"], theirs["weights"]) / 5, case


@pytest.mark.parametrize("layout", EACH)
def test_logprobs_gradients_and_weights_are_those_of_fsdp(found, layout, subtests):
    for case, theirs in found("fsdp").items():
        if case in found(layout) and case != "not finite":
            with subtests.test(case):
                ours = found(layout)[case]
                for name in ("scores", "entropies", "loads", "rerouted"):
                    torch.testing.assert_close(*(getattr(x["output"], name) for x in (ours, theirs)), atol=1e-4, rtol=0)
                assert_same_training(ours, theirs, case)
                norms = (each["metrics", 1]["train/grad_norm"] for each in (ours, theirs))
                assert math.isclose(*norms, rel_tol=1e-4)


@pytest.mark.parametrize("layout", EACH)
def test_an_import_and_then_an_export_give_the_models_file(cases, found, layout):
    for kind in MODELS.keys() & found(layout).keys():
        stored = {name: each.view(torch.uint16).numpy().ravel() for name, each in read_weights(cases[kind][0]).items()}
        first, last = found(layout)[kind]["first"], found(layout)[kind]["last"]
        assert first.keys() == stored.keys() and (flat(first) == flat(stored)).all(), kind
        assert (flat(last) != flat(first)).any()


@pytest.mark.parametrize("layout", EACH[1:])
def test_a_checkpoint_of_two_tensor_ranks_goes_on_in_another_layout(found, layout):
    resumed = {case[0]: result for case, result in found(layout).items() if case[1] == "resumed"}
    assert resumed
    for case, ours in resumed.items():
        assert_same_training(ours, found("tensor")[case], case, steps=[3])


@pytest.mark.parametrize("layout", EACH)
def test_a_gradient_that_is_not_finite_changes_nothing(found, layout):
    skipped, unchanged, next_norm = found(layout)["not finite"]
    assert not math.isfinite(skipped) and unchanged
    assert next_norm == pytest.approx(found("fsdp")["not finite"][2], rel=1e-4)


@pytest.mark.parametrize("layout", ["fsdp", *EACH])
def test_replay_uses_the_recorded_experts_though_the_routers_have_changed(cases, found, layout):
    counts = np.zeros((3, 8))
    for call in (call for group in cases["replay"][2] for calls, _ in group for call in calls):
        for layer in (1, 2):
            counts[layer] += np.bincount(call.routes[-len(call.sampled) :, 2 * layer :][:, :2].ravel(), minlength=8)
    replayed, free = (found(layout)[case]["output"] for case in ("replay", "deepseek_v3"))
    np.testing.assert_allclose(replayed.loads, counts / counts[1].sum(), atol=1e-6)
    assert replayed.rerouted > 0.3 and free.rerouted == 0 and (replayed.loads - free.loads).abs().max() > 0.02


def test_the_balancing_loss_is_that_of_the_whole_update(cases, found):
    folder, _, groups = cases["balance"]
    model, logits = reference_model(folder), []
    for call in (call for group in groups for calls, _ in group for call in calls):
        output = model(torch.tensor([call.prompt + call.sampled[:-1]]), output_router_logits=True)
        logits.append(torch.stack(output.router_logits)[:, -len(call.sampled) :])
    probabilities = torch.cat(logits, 1).softmax(-1)
    loads = torch.nn.functional.one_hot(probabilities.topk(2).indices).float().mean((1, 2))
    (4 * (loads * probabilities.mean(1)).sum(1).mean()).backward()
    expected = {name: each.grad for name, each in model.named_parameters() if name.endswith("mlp.gate.weight")}
    with_it, without = (found("fsdp")[case]["gradient", 1]["policy"] for case in ("balance", "qwen3_moe"))
    assert error({name: with_it[name] - without[name] for name in expected}, expected) < 1e-4


def test_a_model_that_would_train_wrongly_is_refused(tmp_path):
    models = {"converts only": ("gemma2", {}), "leaves out": ("llama", {"mlp_bias": True})}
    wanted = [(trials.refusal_of, write_model(tmp_path / kind, kind, **keys)) for kind, keys in models.values()]
    for words, refusal in zip(models, on_ranks({"backend": "megatron"}, wanted), strict=True):
        assert isinstance(refusal, LongreinError) and words in str(refusal) and "fsdp" in str(refusal)


@pytest.mark.parametrize(
    "gpu", [pytest.param(True, marks=pytest.mark.gpu), pytest.param(False, marks=pytest.mark.real(area="megatron"))]
)
def test_in_either_precision_both_backends_are_near_fsdp_in_fp32_on_a_cpu(cases, gpu):
    names = [("llama", "fp32"), ("replay", "fp32"), ("llama", "bf16"), ("balance", "bf16"), ("lora", "bf16")]
    wanted = [
        (trials.three_steps, cases[name][0], cases[name][1] | {"precision": p}, cases[name][2]) for name, p in names
    ]
    exact = on_ranks({}, [(*case[:2], case[2] | {"precision": "fp32"}, case[3]) for case in wanted])
    for backend in ("fsdp", "megatron"):
        results = zip(names, on_ranks({"backend": backend}, wanted, gpu), exact, strict=True)
        errors = {name: error(*(each["gradient", 1]["policy"] for each in pair)) for name, *pair in results}
        print(f"Relative errors of {backend}:", errors)
        assert all(each < 1e-4 if p == "fp32" else 1e-4 < each < 0.2 for (_, p), each in errors.items())
