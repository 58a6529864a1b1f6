"""The trainer's kernels at published head sizes, and the whole loop, on a real GPU. `make test-gpu` runs these."""

import random

import numpy as np
import pytest
import safetensors.torch
import torch

from longrein.trainer.batch import Batch, Sample
from tests.support.commands import REPOSITORY, longrein, read_lines
from tests.support.models import reference_logprobs, reference_model, write_model
from tests.support.tiny_run import write_config
from tests.trainer import ranks

pytestmark = pytest.mark.gpu

SIZES = {"hidden_size": 128, "initializer_range": 0.05}
FOUR_EXPERTS = {"num_experts_per_tok": 4}
"""Every token takes the same four. Otherwise rounding would change the choice, and hide the errors of the kernels."""
MODELS = {
    "llama": {"head_dim": 128},
    "qwen3_moe": FOUR_EXPERTS | {"head_dim": 128, "num_experts": 4, "moe_intermediate_size": 64},
    "gpt_oss": FOUR_EXPERTS
    | {"head_dim": 64, "num_local_experts": 8, "sliding_window": 128, "max_position_embeddings": 131072},
    "gemma2": {"head_dim": 256, "sliding_window": 200, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "gemma4_text": {
        "head_dim": 256,
        "global_head_dim": 512,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 200,
        "hidden_size_per_layer_input": 0,
    },
    "deepseek_v3": {
        "head_dim": 64,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "num_key_value_heads": 4,
        "q_lora_rank": 64,
        "kv_lora_rank": 64,
    },
    "qwen3_5_text": {
        "head_dim": 256,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}
ONE_TREE = {"precision": "bf16", "micro_batch_tokens": 4096}
SMALL_TREES = {"precision": "bf16", "micro_batch_tokens": 700, "activation_checkpointing": True}
TARGETS = 40


def write(folder, kind):
    """Write a model. Half of gpt-oss's experts are never chosen, so that the kernels meet experts with no token."""
    write_model(folder, kind, **SIZES | MODELS[kind])
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    for name, tensor in tensors.items():
        if name.endswith("router.bias"):
            tensor[::2] = -100
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def branching_sequences():
    """Return sequences that share a prompt of over two blocks, and that part at two depths."""
    rng = random.Random(0)

    def tokens(count):
        return rng.choices(range(3, 300), k=count)

    prompt = tokens(300)
    branches = [prompt + tokens(count) for count in (50, 170)]
    return [branch + tokens(count) for branch in branches for count in (45, 140)]


def batch_of(sequences):
    """Return a batch whose targets are the last tokens of each sequence."""
    samples = [
        Sample(
            ids=np.array(ids[:-1], "<i4"),
            positions=np.arange(len(ids) - 1 - TARGETS, len(ids) - 1),
            target_index=np.arange(number * TARGETS, (number + 1) * TARGETS),
        )
        for number, ids in enumerate(sequences)
    ]
    tokens = np.array([token for ids in sequences for token in ids[-TARGETS:]])
    return Batch(samples=samples, tokens=tokens, temperatures=np.ones(len(tokens), np.float32))


def plain_transformers(folder, dtype):
    """Return the logprobs and the gradient of their sum, from one sequence at a time on the CPU."""
    model = reference_model(folder)
    for parameter in model.parameters():  # The rotary frequencies stay in fp32, as they do when transformers loads.
        parameter.data = parameter.data.to(dtype)
    logprobs = torch.cat([reference_logprobs(model, ids, len(ids) - TARGETS) for ids in branching_sequences()])
    logprobs.sum().backward()
    gradient = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {"logprobs": logprobs.detach(), "gradient": flattened(gradient)}


def trainer(runtime, layout, folder, table):
    """Return the same from the trainer. The gradient is a reason if this machine's kernels refuse to compute it."""
    policy = ranks.configured(runtime, layout, table).load_model(folder)
    assert policy.tree_unsupported_reason is None
    batch = batch_of(branching_sequences())
    logprobs = torch.from_numpy(policy.forward(batch).scores)
    try:
        policy.forward_backward(batch, ranks.sum_of_scores)
    except RuntimeError as error:
        if "Please upgrade Triton" not in str(error):
            raise
        return {"logprobs": logprobs, "gradient": f"flash-linear-attention has no backward pass here. {error}"}
    gradient = ranks.gathered({name: parameter.grad for name, parameter in policy.trained.items()})
    return {"logprobs": logprobs, "gradient": flattened(gradient)}


def flattened(tensors):
    return torch.cat([tensors[name].float().ravel() for name in sorted(tensors)])


def relative_error(values, exact):
    return float((values - exact).norm() / exact.norm())


@pytest.mark.parametrize("kind", MODELS)
def test_in_bf16_a_tree_errs_at_most_twice_as_much_as_plain_transformers(kind, tmp_path, subtests):
    """The two round differently, so neither bounds the other exactly."""
    folder = write(tmp_path, kind)
    exact = plain_transformers(folder, torch.float32)
    plain = plain_transformers(folder, torch.bfloat16)
    results = ranks.on_ranks({}, [(trainer, folder, table) for table in (ONE_TREE, SMALL_TREES)], gpu=True)
    for quantity in ("logprobs", "gradient"):
        computed = [result[quantity] for result in results if not isinstance(result[quantity], str)]
        our_errors = [relative_error(values, exact[quantity]) for values in computed]
        plain_error = relative_error(plain[quantity], exact[quantity])
        print(f"{kind}, {quantity}: errors of {our_errors}, where transformers' is {plain_error}.")
        with subtests.test(quantity):
            if not computed:
                pytest.skip(results[0][quantity])
            assert [error < 2 * plain_error for error in our_errors] == [True, True]


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_in_fp32_a_tree_is_exact(kind, tmp_path):
    folder = write(tmp_path, kind)
    exact = plain_transformers(folder, torch.float32)
    tables = [SMALL_TREES | {"precision": "fp32"}]
    if torch.accelerator.is_available():  # A CPU has nothing to offload from.
        tables.append(tables[0] | {"cpu_offload": True})
    for result in ranks.on_ranks({}, [(trainer, folder, table) for table in tables], gpu=True):
        assert relative_error(result["logprobs"], exact["logprobs"]) < 1e-5
        assert relative_error(result["gradient"], exact["gradient"]) < 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["trainer.preset=ppo", "trainer.lora.rank=8"],
        ["engine.colocate=true", "rollout.max_staleness=0"],
        ["trainer.backend=megatron"],
    ],
    ids=["plain", "ppo-lora", "colocated", "megatron"],
)
def test_the_loop_runs_and_passes_its_audit(tmp_path, settings):
    config = write_config(tmp_path, write_model(tmp_path / "model", **MODELS["llama"]))
    # A function, as a sandbox's runtime would have to be downloaded.
    harness = f'harness={{kind="{REPOSITORY}/tests/support/toy.py:ask_once"}}'
    longrein("train", config, "steps=3", "engine={}", "trainer={learning_rate=3e-3}", harness, *settings)
    steps = read_lines(tmp_path / "run/metrics.jsonl")[1:]
    assert [line["weights/delta_bytes"] > 1000 for line in steps] == [True] * 3
    longrein("audit", tmp_path / "run")
