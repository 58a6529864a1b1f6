"""A whole step as the first of 64 ranks, at real widths, on fake GPUs and NPUs."""

import functools
from collections import Counter

import pytest

from tests.accelerators import steps
from tests.accelerators.fake_device import CaseFailed, on_fake_device, write_hollow_model

pytestmark = pytest.mark.real(area="accelerators")

QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128}
MODELS = {
    "Qwen3-8B": ("qwen3", QWEN3 | {"hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 8}),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        QWEN3 | {"hidden_size": 2048, "moe_intermediate_size": 768, "num_key_value_heads": 4, "num_experts": 128},
    ),
    "Qwen3.5-9B": (
        "qwen3_5_text",
        {"vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "full_attention_interval": 2},
    ),
}
SPLIT = {"tensor_parallel": 2, "context_parallel": 2, "activation_checkpointing": True}
CASES = {
    "plain": ("Qwen3-8B", {}),
    "ppo with lora": ("Qwen3-8B", {"preset": "ppo", "lora": {"rank": 8}}),
    "gspo": ("Qwen3-8B", {"preset": "gspo"}),
    "tensor and context": ("Qwen3-8B", SPLIT),
    "experts": ("Qwen3-30B-A3B", {"experts": {"balance": 0.01}}),
    "hybrid": ("Qwen3.5-9B", {}),
}
BY_DEPTH = ["plain", "tensor and context", "experts", "hybrid"]
"""The cases that run with twice the layers too."""
FAULTS = [steps.tensor_left_on_the_host, steps.tensor_made_on_cuda, steps.read_in_every_layer]
BACKENDS = {"cuda": "cpu:gloo,cuda:nccl", "npu": "cpu:gloo,npu:hccl"}
on_each_device = pytest.mark.parametrize("device", BACKENDS)


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """Gives the trace of a case or a fault on a device, or raises what its step raised."""

    @functools.cache
    def model(name, depth):
        kind, settings = MODELS[name]
        layers = depth * settings.get("full_attention_interval", 1)
        return write_hollow_model(tmp_path_factory.mktemp(kind), kind, num_hidden_layers=layers, **settings)

    @functools.cache
    def results_on(device):
        cases = {}
        for case, (name, table) in CASES.items():
            for depth in (1, 2) if case in BY_DEPTH else (1,):
                cases[case, depth] = (steps.whole_step, table, model(name, depth))
        for fault in FAULTS:
            for depth in (1, 2) if fault is steps.read_in_every_layer else (1,):
                cases[fault, depth] = (steps.whole_step, {}, model("Qwen3-8B", depth), fault)
        if device == "npu":
            cases["megatron", 1] = (steps.whole_step, {"backend": "megatron"}, model("Qwen3-8B", 1))
        return on_fake_device(device, cases)

    def trace(device, case, depth=1):
        result = results_on(device)[case, depth]
        if isinstance(result, Exception):
            raise result
        return result

    return trace


def host_syncs(trace):
    return Counter((transfer.place, transfer.to_host) for transfer in trace.transfers if transfer.blocking)


def assert_no_layer_waits(traced, device, case):
    assert host_syncs(traced(device, case, depth=2)) == host_syncs(traced(device, case)), "A layer waits."


@pytest.mark.parametrize("case", CASES)
@on_each_device
def test_a_step_runs_and_reads_the_device_twice_a_pass(traced, device, case):
    trace = traced(device, case)
    assert (trace.device, trace.backend, trace.dtypes) == (f"{device}:0", BACKENDS[device], {"BF16"})
    print(f"{trace.passes} passes, {trace.updates} updates:", dict(host_syncs(trace)))
    # A pass reads its scores for the loss, and for the record. An update reads the gradient's norm, once for the
    # tensors that are split between ranks and once for the rest. The routers' tally is read once.
    allowed = 2 * trace.passes + 2 * trace.updates
    assert 0 < sum(transfer.to_host for transfer in trace.transfers) <= allowed
    assert sum(transfer.bytes for transfer in trace.transfers) < 1e6, "More than the batch crosses to or from the host."


@pytest.mark.parametrize("case", BY_DEPTH)
@on_each_device
def test_no_layer_makes_the_host_wait(traced, device, case):
    assert_no_layer_waits(traced, device, case)


def test_megatron_is_refused_on_an_npu(traced):
    with pytest.raises(CaseFailed, match="megatron-core runs only on CUDA and ROCm"):
        traced("npu", "megatron")


@on_each_device
def test_the_proof_fails_on_a_tensor_that_is_left_on_the_host(traced, device):
    with pytest.raises(CaseFailed, match=f"two devices, {device}:0 and cpu"):
        traced(device, steps.tensor_left_on_the_host)


def test_the_proof_fails_on_an_npu_if_a_tensor_is_made_on_cuda(traced):
    assert traced("cuda", steps.tensor_made_on_cuda).passes
    with pytest.raises(CaseFailed, match=r"not compiled with CUDA|no NVIDIA driver"):
        traced("npu", steps.tensor_made_on_cuda)


@on_each_device
def test_the_proof_fails_on_a_read_in_every_layer(traced, device):
    with pytest.raises(AssertionError, match="A layer waits"):
        assert_no_layer_waits(traced, device, steps.read_in_every_layer)
