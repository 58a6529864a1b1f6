"""Weights to update an engine with, and an engine's checksums as the trainer's side would compute them."""

import hashlib
import re

import safetensors.torch
import torch

from longrein.engines.generation import GenerateRequest
from longrein.types.inputs import ModelInput
from longrein.types.turns import Sampling, as_ids
from longrein.weights.local_checkpoint import NamedTensor

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def request_for(prompt, max_tokens, temperature=1.0, stop_ids=(2,), **fields):
    sampling = Sampling(max_tokens=max_tokens, temperature=temperature)
    return GenerateRequest(prompt=ModelInput(as_ids(prompt)), sampling=sampling, stop_ids=stop_ids, **fields)


def named_tensors(state):
    return [NamedTensor(n, "BF16", tuple(t.shape), t.view(torch.uint16).numpy().ravel()) for n, t in state.items()]


def nudged(state, seed):
    generator = torch.Generator().manual_seed(seed)
    return {n: t + (torch.rand(t.shape, generator=generator) < 0.05) * t / 4 for n, t in state.items()}


def read_weights(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def read_masters(checkpoint):
    """Of a checkpoint that one rank wrote."""
    files = (checkpoint / "trainer/policy").glob("*.safetensors")
    state = {name: tensor for path in files for name, tensor in safetensors.torch.load_file(path).items()}
    return {name.removesuffix(":master"): tensor for name, tensor in state.items() if name.endswith(":master")}


def assert_engine_holds(reported, state, dtype=torch.float32):
    """`reported` is the answer of /weights_checker: a SHA-256 for each parameter, in the engine's own layout."""
    covered = set()
    for name, checksum in reported["ranks"][0]["checksums"].items():
        parts = next(([name.replace(f, part) for part in _FUSED[f]] for f in _FUSED if f in name), [name])
        if fused := re.fullmatch(r"(.*\.experts)\.w(13|2)_weight", name):
            kinds = ["gate", "up"] if fused[2] == "13" else ["down"]
            count = sum(part.startswith(fused[1]) for part in state) // 3
            parts = [f"{fused[1]}.{number}.{kind}_proj.weight" for number in range(count) for kind in kinds]
        whole = torch.cat([state[part] for part in parts]).to(dtype)
        is_stock = any("qkv_proj" in other for other in reported["ranks"][0]["checksums"])
        if is_stock and re.search("embed_tokens|lm_head", name):  # SGLang and vLLM pad the vocabulary.
            whole = torch.nn.functional.pad(whole, (0, 0, 0, -len(whole) % 64))
        data = whole.view(torch.uint8).numpy()
        assert checksum == hashlib.sha256(data).hexdigest(), name
        covered.update(parts)
    assert covered == set(state)
