"""All that differs between NVIDIA's GPUs, AMD's GPUs and Ascend NPUs. Elsewhere, code uses `torch.accelerator`.

The orchestrator has no torch, so it tells the kind by the monitor program that comes with the driver. Only the
functions that take or return a torch device need torch.
"""

import csv
import json
import os
import re
import shutil
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import TYPE_CHECKING, Literal

import structlog
from packaging.version import Version

from longrein.types.errors import LongreinError

if TYPE_CHECKING:
    import torch

_MEBIBYTE = 2**20

Precision = Literal["bf16", "fp32", "auto"]


@dataclass(frozen=True, kw_only=True)
class DeviceStatus:
    """One device, as its monitor program describes it. A figure that the program does not give is None."""

    index: str
    uuid: str | None = None
    model: str
    busy_share: float | None
    used_bytes: int | None
    total_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class Accelerator:
    """A kind of device, by the names that torch, Ray and its driver have for it."""

    name: str
    device_type: str
    """The type of its devices in torch."""
    collectives: str
    """Its backend in torch.distributed."""
    ray_resource: str
    visibility_variable: str
    """The variable that lists the devices which a process may use."""
    allocator_variable: str | None
    """The variable that configures torch's allocator, where that has expandable segments."""
    has_triton: bool
    """Whether torch compiles Triton kernels for it, which flex attention needs."""
    monitor_command: tuple[str, ...]
    read_monitor: Callable[[str], list[DeviceStatus]]
    """Parses what `monitor_command` prints."""


def _read_nvidia_smi(listing: str) -> list[DeviceStatus]:
    rows = [row for row in csv.reader(listing.splitlines(), skipinitialspace=True) if len(row) == 6]
    return [
        DeviceStatus(
            index=index,
            uuid=uuid,
            model=model,
            busy_share=_share(busy),  # It is "[N/A]" under MIG.
            used_bytes=_bytes(used, _MEBIBYTE),
            total_bytes=_bytes(total, _MEBIBYTE),  # It is "[N/A]" where the GPU shares the host's memory.
        )
        for index, uuid, model, busy, used, total in rows
    ]


def _read_rocm_smi(listing: str) -> list[DeviceStatus]:
    devices = []
    for card, fields in json.loads(listing or "{}").items():
        if card.startswith("card"):
            values = {name.lower(): value for name, value in fields.items()}  # Releases differ in their capitals.
            status = DeviceStatus(
                index=card.removeprefix("card"),
                model=values.get("card series", "AMD GPU"),
                busy_share=_share(values.get("gpu use (%)", "")),
                used_bytes=_bytes(values.get("vram total used memory (b)", ""), 1),
                total_bytes=_bytes(values.get("vram total memory (b)", ""), 1),
            )
            devices.append(status)
    return devices


_NPU_SMI_CHIP = re.compile(
    r"""^\|\ *\d+\ +(?P<model>\S+)\ *\|.*\n                  # A chip has two lines. The first has its name.
        \|[\d\ ]+\|\ *(?:\S+:\S+|NA)\ *\|\ *(?P<busy>\S+)    # The second has its bus and its load,
        .*\ (?P<used>\d+)\ */\ *(?P<total>\d+)\ *\|\ *$      # and ends with its memory, in MiB.""",
    re.MULTILINE | re.VERBOSE,
)


def _read_npu_smi(listing: str) -> list[DeviceStatus]:
    return [
        DeviceStatus(
            index=str(index),  # A card may have two chips, and each is a device.
            model=chip["model"],
            busy_share=_share(chip["busy"]),
            used_bytes=_bytes(chip["used"], _MEBIBYTE),
            total_bytes=_bytes(chip["total"], _MEBIBYTE),
        )
        for index, chip in enumerate(_NPU_SMI_CHIP.finditer(listing))
    ]


def _share(percent: str) -> float | None:
    return int(percent) / 100 if percent.isdecimal() else None


def _bytes(amount: str, unit: int) -> int | None:
    return int(amount) * unit if amount.isdecimal() else None


CUDA = Accelerator(
    name="CUDA",
    device_type="cuda",
    collectives="nccl",
    ray_resource="GPU",
    visibility_variable="CUDA_VISIBLE_DEVICES",
    allocator_variable="PYTORCH_CUDA_ALLOC_CONF",
    has_triton=True,
    monitor_command=(
        "nvidia-smi",
        "--query-gpu=index,uuid,name,utilization.gpu,memory.used,memory.total",
        "--format=csv,noheader,nounits",
    ),
    read_monitor=_read_nvidia_smi,
)
ROCM = Accelerator(
    name="ROCm",
    device_type="cuda",  # torch's ROCm build keeps CUDA's names, for its devices and for RCCL.
    collectives="nccl",
    ray_resource="GPU",
    visibility_variable="HIP_VISIBLE_DEVICES",
    allocator_variable=None,
    has_triton=True,
    monitor_command=("rocm-smi", "--showproductname", "--showuse", "--showmeminfo", "vram", "--json"),
    read_monitor=_read_rocm_smi,
)
ASCEND = Accelerator(
    name="Ascend",
    device_type="npu",
    collectives="hccl",
    ray_resource="NPU",
    visibility_variable="ASCEND_RT_VISIBLE_DEVICES",
    allocator_variable="PYTORCH_NPU_ALLOC_CONF",
    has_triton=False,
    monitor_command=("npu-smi", "info"),
    read_monitor=_read_npu_smi,
)
ACCELERATORS = (CUDA, ROCM, ASCEND)
VISIBILITY_VARIABLES = tuple(accelerator.visibility_variable for accelerator in ACCELERATORS)
RAY_RESOURCES = tuple(dict.fromkeys(accelerator.ray_resource for accelerator in ACCELERATORS))


def installed_accelerator() -> Accelerator | None:
    """Return the kind of device whose driver this machine has, if any."""
    return next((accelerator for accelerator in ACCELERATORS if shutil.which(accelerator.monitor_command[0])), None)


def visibility_variable(env: Mapping[str, str]) -> str:
    """Return the variable by which `env` lists its devices. If it lists none, that is the one of this machine."""
    native = (installed_accelerator() or CUDA).visibility_variable
    return next((name for name in (native, *VISIBILITY_VARIABLES) if name in env), native)


def listed_devices(env: Mapping[str, str]) -> str | None:
    """Return the comma-separated devices that `env` lists. An empty list means the CPU, and None means all devices."""
    return env.get(visibility_variable(env))


def asks_for_devices(env: Mapping[str, str]) -> bool:
    """Return whether `env` lists any device by name."""
    return listed_devices(env) not in (None, "", "-1", "NoDevFiles")  # The last is how Slurm says that there are none.


def with_devices(env: Mapping[str, str], devices: str) -> dict[str, str]:
    """Return `env` with these devices listed under every kind's variable, so that it suits any machine."""
    return {**env, **dict.fromkeys(VISIBILITY_VARIABLES, devices)}


def with_allocator_settings(env: Mapping[str, str]) -> dict[str, str]:
    """Return a trainer's `env` with our settings for torch's allocator, unless the user has configured that.

    Each pass has another length, which would fragment segments that cannot expand. Engines must not get these
    settings, as SGLang and vLLM cannot give expandable segments up when they sleep.
    """
    accelerator = installed_accelerator()
    variable = accelerator.allocator_variable if accelerator else None
    if variable is None or {variable, "PYTORCH_ALLOC_CONF"} & {*env, *os.environ}:
        return dict(env)
    settings = "expandable_segments:True"
    if accelerator is CUDA and Version(version("torch")).release >= (2, 13):  # An older torch refuses the key.
        settings += ",pinned_max_round_threshold_mb:1"  # Or offloaded state is rounded up to a power of two.
    return {**env, variable: settings}


def default_device() -> "torch.device":
    """Return this process's accelerator, or the CPU if it sees none of a kind that is listed here."""
    import torch

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    accelerator = accelerator_of(device)
    if accelerator is None or os.environ.get(accelerator.visibility_variable) == "":
        return torch.device("cpu")
    return device


def claimed_device() -> "torch.device":
    """Return the device of a trainer's rank or an engine. One that was given GPUs never falls back to the CPU."""
    device = default_device()
    devices = listed_devices(os.environ)
    if device.type == "cpu" and asks_for_devices(os.environ):
        variable = visibility_variable(os.environ)
        raise LongreinError(
            f"{variable} is {devices}, but torch {version('torch')} sees no such device on {socket.gethostname()}. "
            f"Install a build of torch that suits its driver, or set {variable} to an empty value for the CPU."
        )
    if device.type == "cpu" and devices is None and (accelerator := installed_accelerator()):
        structlog.get_logger("longrein").warning(
            f"This machine has a {accelerator.name} driver, but torch {version('torch')} sees no device, so this "
            "process computes on the CPU."
        )
    return device


def accelerator_of(device: "torch.device") -> Accelerator | None:
    """Return the kind of a torch device, or None for the CPU."""
    import torch

    kinds = (ROCM if torch.version.hip else CUDA, ASCEND)
    return next((accelerator for accelerator in kinds if accelerator.device_type == device.type), None)


def runs_triton(device: "torch.device") -> bool:
    """Return whether a device runs Triton kernels. Where it does not, attention falls back to plain torch."""
    accelerator = accelerator_of(device)
    return accelerator is not None and accelerator.has_triton


def has_bf16_arithmetic(device: "torch.device") -> bool:
    """Return whether a device multiplies in bf16. A CPU without the instructions is far slower in it than in fp32."""
    import torch

    return device.type != "cpu" or bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def compute_dtype(precision: Precision | None, device: "torch.device") -> "torch.dtype":
    """Return the dtype that a `precision` setting means on a device. With none, a CPU computes in fp32."""
    import torch

    if precision is None:
        is_bf16 = device.type != "cpu"
    elif precision == "auto":
        is_bf16 = has_bf16_arithmetic(device)
    else:
        is_bf16 = precision == "bf16"
    return torch.bfloat16 if is_bf16 else torch.float32


def use_fastest_fp32_products(device: "torch.device") -> None:
    """Have oneDNN multiply this process's fp32 matrices on an AMD CPU, where MKL leaves the AVX-512 units half idle.

    torch gives oneDNN only the products that it may round to bf16. oneDNN uses that freedom only on a CPU with AMX,
    and the setting is taken back if a trial shows that it rounds.
    """
    import torch

    capabilities = torch.cpu.get_capabilities()
    if device.type != "cpu" or not (capabilities.get("avx512_bf16") and "AMD" in capabilities["cpu_name"]):
        return
    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    products.fp32_precision = "bf16"
    finer_than_bf16 = torch.full((256, 256), 1 + 2**-20)
    if not torch.equal(finer_than_bf16 @ torch.eye(256), finer_than_bf16):
        products.fp32_precision = "ieee"


def release_cached_memory(device: "torch.device") -> None:
    """Give back the device memory that torch's allocator holds and does not use."""
    import torch

    if device.type != "cpu":
        torch.accelerator.empty_cache()
