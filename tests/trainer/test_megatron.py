"""In any layout, Megatron trains as FSDP does, whose gradient `test_gradients` checks against plain transformers."""

import dataclasses
import functools
import math
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
import safetensors.torch
import torch

from longrein.trainer.backends.megatron.config import MegatronBackend
from longrein.trainer.config import TrainerConfig
from longrein.types.errors import LongreinError
from tests.support.commands import REPOSITORY
from tests.support.engines import nudged, read_weights
from tests.support.models import HYBRIDS, reference_model, write_model
from tests.trainer import trials
from tests.trainer.episodes import random_groups
from tests.trainer.ranks import on_ranks, on_ranks_by_name, slow_unless
from tests.trainer.test_gradients import bf16_tolerance, call_by_call, error, flat, sampled_by, stored_bits

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
GROUPED = EXPERTS | {"n_routed_experts": 8, "n_shared_experts": 1, "first_k_dense_replace": 1, "num_hidden_layers": 3}
LATENT = (
    GROUPED
    | {"n_group": 2, "topk_group": 1, "num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 16}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 24, "v_head_dim": 16, "head_dim": 8, "tie_word_embeddings": False}
)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 32.0, "rope_theta": 1e4, "original_max_position_embeddings": 64}
MODELS = {
    "llama": {"rope_parameters": YARN | LLAMA3},
    "qwen3": {"tie_word_embeddings": False, "rope_parameters": YARN, "num_hidden_layers": 3},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "norm_topk_prob": True},
    "deepseek_v3": LATENT | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    "mixtral": {"num_experts_per_tok": 2, "num_local_experts": 4},
    "glm4_moe": GROUPED | {"use_qk_norm": True, "attention_bias": True},
    "gpt_oss": {"num_experts_per_tok": 2, "num_local_experts": 4, "sliding_window": 8, "pad_token_id": 200},
    "qwen3_5_text": HYBRIDS["qwen3_5_text"],
}
"""The vocabulary is odd, so two ranks must pad it."""
MAIN = list(MODELS)[:4]
DENSE = {"llama", "qwen3", "qwen2", "qwen3_5_text"}
LAYOUTS = {
    "tensor": {"ranks": 2, "tensor_parallel": 2},
    "pipeline": {"ranks": 2, "pipeline_parallel": 2, "activation_checkpointing": True},
    "expert": {"ranks": 2, "expert_parallel": 2},
    "tensor and pipeline": {"ranks": 4, "tensor_parallel": 2, "pipeline_parallel": 2},
    "context and data": {"ranks": 4, "context_parallel": 2},
    "tensor, expert and data": {"ranks": 4, "tensor_parallel": 2, "expert_parallel": 2},
}
PLAIN = {"micro_batch_tokens": 200, "learning_rate": 1e-4, "betas": (0, 0.999), "max_grad_norm": 1e9}
RECIPES = {
    "critic": ("llama", {"preset": "ppo", "entropy_bonus": 0.1, "max_grad_norm": 0.1, "weight_decay": 0.1}),
    "lora": ("qwen3", {"preset": "ppo", "lora": {"rank": 4, "modules": ["q_proj", "v_proj", "up_proj", "down_proj"]}}),
    "latent lora": ("deepseek_v3", {"lora": {"rank": 2}, "preset": "grpo"}),
    "balance": ("qwen3_moe", {"experts": {"balance": 1.0}}),
    "replay": ("deepseek_v3", {"experts": {"replay": True}}),
}
FORMAT_1 = REPOSITORY / "tests/stored/megatron-format-1"
"""Models, each with the checkpoint that release 0ec2752 made of it on two tensor ranks, before any step."""
FORMAT_1_KINDS = ["qwen3", "qwen2_moe", "deepseek_v3"]
DEFAULT_CASES = [
    "deepseek_v3",
    "lora",
    "balance",
    "qwen3_moe",
    "replay",
    "not finite",
    "format 1 qwen2_moe",
    "activations",
]
"""What the default tier runs, on FSDP and on two tensor ranks. The slow tier has every layout and case."""


def can_run(layout, kind):
    """Return whether a layout suits a kind of model. Experts cannot be divided in a dense one."""
    return layout == "fsdp" or "expert_parallel" not in LAYOUTS[layout] or kind not in DENSE


def names_in(layout):
    names = [*(MODELS if layout in ("fsdp", "tensor") else MAIN), *RECIPES]
    return [name for name in names if can_run(layout, RECIPES.get(name, [name])[0])]


def is_default(layout, name):
    return layout in ("fsdp", "tensor") and name in DEFAULT_CASES


def for_cases(cases):
    return pytest.mark.parametrize(("layout", "name"), [slow_unless(is_default(*case), *case) for case in cases])


CASES = [(layout, name) for layout in LAYOUTS for name in names_in(layout)]
RESUMED = [(layout, name) for layout, name in CASES if layout != "tensor" and name in ("llama", "deepseek_v3", "lora")]


def routed_by(folder, groups):
    """With the experts that this model chooses."""
    model = reference_model(folder)
    chosen = {}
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
    weights |= {name: tensor.roll(1, 0) for name, tensor in weights.items() if name.endswith("mlp.gate.weight")}
    safetensors.torch.save_file(weights, target / "model.safetensors", {"format": "pt"})
    return target


def with_zero_weights(folder, target):
    shutil.copy(folder / "config.json", target)
    zeros = {name: torch.zeros_like(tensor) for name, tensor in read_weights(folder).items()}
    safetensors.torch.save_file(zeros, target / "model.safetensors", {"format": "pt"})
    return target


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """Gives a case's model, its keys of [trainer], and episodes that branch."""

    @functools.cache
    def case(name):
        if name in MODELS:
            folder = write_model(tmp_path_factory.mktemp(name), name, **MODELS[name])
            # Norms start as ones, where two that were swapped would not show.
            safetensors.torch.save_file(nudged(read_weights(folder), 0), folder / "model.safetensors", {"format": "pt"})
            return folder, PLAIN, sampled_by(folder, random_groups(list(MODELS).index(name), sizes=(3, 2)))
        kind, table = RECIPES[name]
        folder, _, groups = case(kind)
        if name == "replay":
            groups = routed_by(with_other_routers(folder, kind, tmp_path_factory.mktemp("other")), groups)
        return folder, PLAIN | table, groups

    return case


@pytest.fixture(scope="module")
def results(cases, tmp_path_factory):
    """Gives a case's result. All of a layout's cases in one tier run together, once."""
    saved = tmp_path_factory.mktemp("saved")

    @functools.cache
    def run(layout, *, default):
        calls = {}
        for name in names_in(layout):
            if is_default(layout, name) == default:
                calls[name] = (trials.three_steps, *cases(name), None, saved / layout / name)
            if (layout, name) in RESUMED:
                result("tensor", name)
                calls[f"{name} resumed"] = (trials.three_steps, *cases(name), saved / "tensor" / name)
        for kind in FORMAT_1_KINDS:
            if layout != "fsdp" and can_run(layout, kind) and is_default(layout, f"format 1 {kind}") == default:
                other = with_zero_weights(FORMAT_1 / kind / "model", tmp_path_factory.mktemp("zeros"))
                calls[f"format 1 {kind}"] = (trials.resumed_export, other, FORMAT_1 / kind / "checkpoint")
        if layout in ("tensor", "pipeline") and is_default(layout, "activations") == default:
            calls["activations"] = (trials.surviving_activations, *cases("qwen3_moe")[::2])
        if layout == "context and data" and not default:
            calls["files"] = (trials.files_of_each_rank, cases("llama")[0], saved / "files")
        if is_default(layout, "not finite") == default:
            calls["not finite"] = (trials.a_step_that_is_not_finite, *cases("qwen3_moe")[::2])
        return on_ranks_by_name({} if layout == "fsdp" else LAYOUTS[layout] | {"backend": "megatron"}, calls)

    def result(layout, name):
        return run(layout, default=is_default(layout, name))[name]

    return result


def assert_same_training(ours, theirs, case, steps=(1, 2, 3)):
    for step in steps:
        for name, gradient in theirs["gradient", step].items():
            assert error(ours["gradient", step][name], gradient) < 1e-4, (case, step)
    assert error(ours["weights"], theirs["weights"]) < 1e-4 < error(theirs["start"], theirs["weights"]) / 5, case


@for_cases(CASES)
def test_logprobs_gradients_and_weights_are_those_of_fsdp(results, layout, name):
    ours = results(layout, name)
    theirs = results("fsdp", name)
    for field in ("scores", "entropies", "expert_loads", "rerouted_share"):
        np.testing.assert_allclose(getattr(ours["output"], field), getattr(theirs["output"], field), atol=1e-4, rtol=0)
    assert_same_training(ours, theirs, name)
    for key in ("train/grad_norm", "aux_loss/router_balance"):
        assert ours["metrics", 1].get(key, 0) == pytest.approx(theirs["metrics", 1].get(key, 0), rel=1e-4)


@for_cases([(layout, name) for layout, name in CASES if name in MODELS])
def test_an_import_and_then_an_export_give_the_models_file(cases, results, layout, name):
    stored = stored_bits(cases(name)[0])
    result = results(layout, name)
    assert result["first"].keys() == stored.keys() and (flat(result["first"]) == flat(stored)).all()
    assert (flat(result["last"]) != flat(result["first"])).any()


@for_cases(RESUMED)
def test_a_checkpoint_of_two_tensor_ranks_goes_on_in_another_layout(results, layout, name):
    assert_same_training(results(layout, f"{name} resumed"), results("tensor", name), name, steps=[3])


@pytest.mark.slow
def test_a_rank_needs_only_its_own_file_and_the_one_that_counts_the_updates(results):
    expected = [{"rank-0.safetensors", f"rank-{rank}.safetensors"} for rank in range(4)]
    assert list(map(set, results("context and data", "files"))) == expected


@for_cases([(layout, "not finite") for layout in LAYOUTS])
def test_a_gradient_that_is_not_finite_changes_nothing(results, layout, name):
    skipped, unchanged, next_norm = results(layout, name)
    assert not math.isfinite(skipped) and unchanged
    assert next_norm == pytest.approx(results("fsdp", name)[2], rel=1e-4)


@for_cases([(layout, "replay") for layout in ("fsdp", *LAYOUTS)])
def test_replay_uses_the_recorded_experts_though_the_routers_have_changed(cases, results, layout, name):
    counts = np.zeros((3, 8))
    for call in (call for group in cases(name)[2] for calls, _ in group for call in calls):
        for layer in (1, 2):
            counts[layer] += np.bincount(call.routes[-len(call.sampled) :, 2 * layer :][:, :2].ravel(), minlength=8)
    replayed, free = (results(layout, case)["output"] for case in ("replay", "deepseek_v3"))
    np.testing.assert_allclose(replayed.expert_loads, counts / counts[1].sum(), atol=1e-6)
    assert replayed.rerouted_share > 0.3 and free.rerouted_share == 0
    assert np.abs(replayed.expert_loads - free.expert_loads).max() > 0.02


def test_the_balancing_loss_is_that_of_the_whole_update(cases, results):
    folder, _, groups = cases("balance")
    model = reference_model(folder)
    logits = []
    for call in (call for group in groups for calls, _ in group for call in calls):
        output = model(torch.tensor([call.prompt + call.sampled[:-1]]), output_router_logits=True)
        logits.append(torch.stack(output.router_logits)[:, -len(call.sampled) :])
    probabilities = torch.cat(logits, 1).softmax(-1)
    loads = torch.nn.functional.one_hot(probabilities.topk(2).indices).float().mean((1, 2))
    loss = 4 * (loads * probabilities.mean(1)).sum(1).mean()
    assert results("fsdp", "balance")["metrics", 1]["aux_loss/router_balance"] == pytest.approx(loss.item(), rel=1e-4)
    loss.backward()
    expected = {name: gate.grad for name, gate in model.named_parameters() if name.endswith("mlp.gate.weight")}
    with_it, without = (results("fsdp", case)["gradient", 1]["policy"] for case in ("balance", "qwen3_moe"))
    assert error({name: with_it[name] - without[name] for name in expected}, expected) < 1e-4


@for_cases([(layout, f"format 1 {kind}") for layout in LAYOUTS for kind in FORMAT_1_KINDS if can_run(layout, kind)])
def test_a_checkpoint_of_format_1_loads_in_any_layout(results, layout, name):
    stored = stored_bits(FORMAT_1 / name.split()[-1] / "model")
    exported = results(layout, name)
    assert exported.keys() == stored.keys() and (flat(exported) == flat(stored)).all()


@for_cases([("tensor", "activations"), ("pipeline", "activations")])
def test_no_recomputed_activation_outlives_the_backward_pass(results, layout, name):
    computed, surviving = results(layout, name)
    assert computed > 0 and surviving == 0


@pytest.mark.parametrize(
    ("backend", "model_type", "words"),
    [
        ("megatron", "gemma3_text", 'cannot train a model of type gemma3_text. It trains .*qwen3.*backend = "fsdp"'),
        ("megatron", "nemotron_h", "cannot train a model of type nemotron_h"),
        ({"kind": "megatron", "transformer_engine": True}, "qwen3", "Remove trainer.backend.transformer_engine"),
    ],
)
def test_a_model_is_refused_from_its_config_alone(backend, model_type, words):
    with pytest.raises(LongreinError, match=words):
        TrainerConfig(backend=backend).check_layout({"model_type": model_type, "num_hidden_layers": 4})


@pytest.mark.parametrize("installed", [{"triton"}, {"triton", "transformer_engine"}])
def test_transformer_engine_is_needed_only_if_it_is_set(installed, monkeypatch):
    monkeypatch.setattr("longrein.trainer.backends.megatron.config.is_installed", installed.__contains__)
    MegatronBackend(kind="megatron").check_installed()
    is_missing = "transformer_engine" not in installed
    with pytest.raises(LongreinError, match="Transformer Engine is not installed") if is_missing else nullcontext():
        MegatronBackend(kind="megatron", transformer_engine=True).check_installed()


def test_a_megatron_core_that_imports_triton_is_refused_without_it(monkeypatch):
    monkeypatch.setattr("longrein.trainer.backends.megatron.config.is_installed", lambda _: False)
    monkeypatch.setattr("longrein.trainer.backends.megatron.config.version", lambda _: "0.21.0")
    with pytest.raises(LongreinError, match="pip install triton"):
        MegatronBackend(kind="megatron").check_installed()


@pytest.mark.parametrize(
    "gpu", [pytest.param(True, marks=pytest.mark.gpu), pytest.param(False, marks=pytest.mark.slow)]
)
def test_in_either_precision_both_backends_are_near_fsdp_in_fp32_on_a_cpu(cases, gpu):
    def in_precision(name, precision):
        folder, table, groups = cases(name)
        return trials.three_steps, folder, table | {"precision": precision}, groups

    def tolerance_of(name):
        folder, _, groups = cases(name)
        return bf16_tolerance((folder, groups, call_by_call(folder, groups)))

    compared = [("llama", "fp32"), ("replay", "fp32"), ("llama", "bf16"), ("balance", "bf16"), ("lora", "bf16")]
    references = on_ranks({}, [in_precision(name, "fp32") for name, _ in compared])
    for backend in ("fsdp", "megatron"):
        runs = on_ranks({"backend": backend}, [in_precision(*case) for case in compared], gpu=gpu)
        for (name, precision), ours, exact in zip(compared, runs, references, strict=True):
            relative_error = error(ours["gradient", 1]["policy"], exact["gradient", 1]["policy"])
            print(f"The relative error of {name} on {backend} in {precision} is {relative_error:.3g}.")
            if precision == "fp32":
                assert relative_error < 1e-4, (backend, name)
            else:
                assert 1e-4 < relative_error < tolerance_of(name), (backend, name)
