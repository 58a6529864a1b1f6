"""What differs between CUDA, ROCm and Ascend, as far as that shows without the hardware."""

import asyncio
import json
import os
import subprocess
import sys

import pytest
import structlog
import torch

from longrein.engines.config import BuiltinEngine
from longrein.runtime.accelerator import (
    ASCEND,
    CUDA,
    ROCM,
    claimed_device,
    compute_dtype,
    installed_accelerator,
    use_fastest_fp32_products,
    visibility_variable,
    with_allocator_settings,
)
from longrein.runtime.processes import child_process
from longrein.types.errors import LongreinError, ProcessLost
from tests.support.commands import REPOSITORY

GIB = 2**30
CUDA_ALLOCATOR = "expandable_segments:True,pinned_max_round_threshold_mb:1"
NVIDIA_SMI = "0, GPU-a, NVIDIA H100 80GB HBM3, 75, 20480, 81920\n1, GPU-b, NVIDIA GB10, [N/A], [N/A], [N/A]\n"
ROCM_SMI = {
    "card0": {
        "GPU use (%)": "99",
        "VRAM Total Memory (B)": str(192 * GIB),
        "VRAM Total Used Memory (B)": str(GIB),
        "Card Series": "AMD Instinct MI300X",
    },
    "card1": {"GPU use (%)": "N/A", "VRAM Total Memory (B)": str(64 * GIB), "Card series": "AMD Instinct MI210"},
    "system": {"Driver version": "6.14.14"},
}
NPU_SMI_A2 = """
| NPU   Name                | Health        | Power(W)    Temp(C)           Hugepages-Usage(page)|
| Chip                      | Bus-Id        | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)        |
+===========================+===============+====================================================+
| 4     910B3               | OK            | 93.5        40                0    / 0             |
| 0                         | 0000:C1:00.0  | 12          0    / 0          3072 / 65536         |
+===========================+===============+====================================================+
| NPU     Chip              | Process id    | Process name             | Process memory(MB)      |
+===========================+===============+====================================================+
| 4       0                 | 2041          | python                   | 2900                    |
| 4       0                 | 2042          | python                   | 100                     |
"""
NPU_SMI_A3 = """
| NPU   Name                | Health        | Power(W)    Temp(C)           Hugepages-Usage(page)|
| Chip  Phy-ID              | Bus-Id        | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)        |
+===========================+===============+====================================================+
| 0     Ascend910           | OK            | 170.1       38                0    / 0             |
| 0     0                   | 0000:9D:00.0  | 0           0    / 0          4096 / 65536         |
+------------------------------------------------------------------------------------------------+
| 0     Ascend910           | OK            | -           37                0    / 0             |
| 1     1                   | 0000:9F:00.0  | 60          0    / 0          61440/ 65536         |
"""


@pytest.fixture
def only_program(tmp_path, monkeypatch):
    """Leaves one program on PATH, and nothing in the environment that configures torch's allocator."""

    def install(name):
        (tmp_path / name).touch(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))

    for name in [name for name in os.environ if name.endswith("_ALLOC_CONF")]:
        monkeypatch.delenv(name)
    return install


@pytest.mark.parametrize(
    ("accelerator", "listing", "expected"),
    [
        (
            CUDA,
            NVIDIA_SMI,
            [("0", "NVIDIA H100 80GB HBM3", 0.75, 20 * GIB, 80 * GIB), ("1", "NVIDIA GB10", None, None, None)],
        ),
        (
            ROCM,
            json.dumps(ROCM_SMI),
            [("0", "AMD Instinct MI300X", 0.99, GIB, 192 * GIB), ("1", "AMD Instinct MI210", None, None, 64 * GIB)],
        ),
        (ASCEND, NPU_SMI_A2, [("0", "910B3", 0.12, 3 * GIB, 64 * GIB)]),
        (ASCEND, NPU_SMI_A3, [("0", "Ascend910", 0, 4 * GIB, 64 * GIB), ("1", "Ascend910", 0.6, 60 * GIB, 64 * GIB)]),
    ],
    ids=["nvidia", "amd", "atlas-a2", "atlas-a3"],
)
def test_each_monitor_program_is_read(accelerator, listing, expected):
    devices = accelerator.read_monitor(listing)
    assert [(gpu.index, gpu.model, gpu.busy_share, gpu.used_bytes, gpu.total_bytes) for gpu in devices] == expected
    assert accelerator.read_monitor("") == []


def test_the_resources_and_variables_are_those_that_ray_uses():
    from ray._private import accelerators

    managers = {
        CUDA: accelerators.NvidiaGPUAcceleratorManager,
        ROCM: accelerators.AMDGPUAcceleratorManager,
        ASCEND: accelerators.NPUAcceleratorManager,
    }
    for accelerator, manager in managers.items():
        assert accelerator.ray_resource == manager.get_resource_name()
        assert accelerator.visibility_variable == manager.get_visible_accelerator_ids_env_var()
        assert (
            f"RAY_EXPERIMENTAL_NOSET_{accelerator.visibility_variable}"
            in vars(sys.modules[manager.__module__]).values()
        )


@pytest.mark.parametrize(
    ("program", "accelerator", "variable", "allocator"),
    [
        ("nvidia-smi", CUDA, "CUDA_VISIBLE_DEVICES", {"PYTORCH_CUDA_ALLOC_CONF": CUDA_ALLOCATOR}),
        ("rocm-smi", ROCM, "HIP_VISIBLE_DEVICES", {}),
        ("npu-smi", ASCEND, "ASCEND_RT_VISIBLE_DEVICES", {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True"}),
        ("ls", None, "CUDA_VISIBLE_DEVICES", {}),
    ],
)
def test_a_machine_is_told_by_its_monitor_program(only_program, program, accelerator, variable, allocator):
    only_program(program)
    assert installed_accelerator() is accelerator
    assert visibility_variable({}) == variable
    assert with_allocator_settings({}) == allocator


@pytest.mark.parametrize("name", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_the_users_own_allocator_settings_are_kept(only_program, monkeypatch, name):
    only_program("nvidia-smi")
    assert with_allocator_settings({name: "max_split_size_mb:64"}) == {name: "max_split_size_mb:64"}
    monkeypatch.setenv(name, "max_split_size_mb:64")
    assert with_allocator_settings({}) == {}


async def test_a_config_for_cuda_deals_out_npus_too(tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "0,1,2,3")
    engine = BuiltinEngine(replicas=2, env={"CUDA_VISIBLE_DEVICES": "2,3"})
    command = ["sh", "-c", "echo sees $ASCEND_RT_VISIBLE_DEVICES."]
    for env, expected in [(engine.env, "sees 2,3."), (engine.replica(1).env, "sees 3."), ({}, "sees 0,1,2,3.")]:
        with pytest.RaisesGroup(pytest.RaisesExc(ProcessLost, match=expected)):
            async with child_process("engine", command, tmp_path / "log", env):
                await asyncio.sleep(30)


def test_a_process_that_is_given_gpus_does_not_take_the_cpu(only_program, monkeypatch):
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda **_: None)
    only_program("nvidia-smi")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    with pytest.raises(LongreinError, match=r"CUDA_VISIBLE_DEVICES is 2,3, but torch .* sees no such device"):
        claimed_device()
    with structlog.testing.capture_logs() as logs:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert claimed_device().type == "cpu" and not logs
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        assert claimed_device().type == "cpu" and "computes on the CPU" in logs[0]["event"]


def test_the_lint_forbids_torch_cuda():
    command = [sys.executable, "-m", "ruff", "check", "--stdin-filename", "longrein/trainer/new.py"]
    source = "import torch\n\ntorch.cuda.synchronize()\n"
    linted = subprocess.run(command, input=source, capture_output=True, text=True, cwd=REPOSITORY)
    assert "`torch.cuda` is banned" in linted.stdout


@pytest.mark.parametrize(
    ("device", "has_instructions", "in_bf16"),
    [("cpu", False, ["bf16"]), ("cpu", True, ["auto", "bf16"]), ("cuda", False, [None, "auto", "bf16"])],
)
def test_auto_means_bf16_only_where_that_is_fast(device, has_instructions, in_bf16, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_instructions})
    dtypes = {precision: compute_dtype(precision, torch.device(device)) for precision in (None, "auto", "bf16", "fp32")}
    assert [precision for precision, dtype in dtypes.items() if dtype == torch.bfloat16] == in_bf16


def test_the_fastest_fp32_products_are_still_as_exact_as_fp32():
    use_fastest_fp32_products(torch.device("cpu"))
    left, right = torch.randn(2, 3, 200, 200, generator=torch.Generator().manual_seed(0))
    expected = left.double() @ right.double()
    assert (left @ right - expected).abs().max() < 1e-3  # In bf16 it is over 0.1.
    assert (left[0] @ right[0] - expected[0]).abs().max() < 1e-3
