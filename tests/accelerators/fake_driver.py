"""Makes torch believe that this process has a GPU or an NPU. All of it rests on private names of torch."""

import ctypes
import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.support.commands import REPOSITORY
from tests.support.materials import cached

DEVICES_PER_NODE = 8


@dataclass(frozen=True, kw_only=True)
class Card:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one thread block may have, from the CUDA programming guide."""


CARDS = {
    "sm80": Card(name="NVIDIA A100", capability=(8, 0), multiprocessors=108, shared_bytes=163 * 1024),
    "sm90": Card(name="NVIDIA H100", capability=(9, 0), multiprocessors=132, shared_bytes=227 * 1024),
    "sm100": Card(name="NVIDIA B200", capability=(10, 0), multiprocessors=148, shared_bytes=227 * 1024),
}


def in_new_process(function, *arguments, env=None):
    """Return what a function gives in a process of its own, where it may call `pretend_cuda` or `pretend_npu`."""
    env = {**os.environ, "OMP_NUM_THREADS": "1", "LD_PRELOAD": str(_no_driver_library()), **(env or {})}
    for name in ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"):
        env.pop(name, None)
    with tempfile.TemporaryDirectory() as scratch:
        call = Path(scratch, "call")
        call.write_bytes(pickle.dumps((function, arguments)))
        subprocess.run(
            [sys.executable, "-X", "faulthandler", "-m", __name__, call], env=env, cwd=REPOSITORY, check=True
        )
        return pickle.loads(call.read_bytes())


def _no_driver_library():
    source = Path(__file__).with_name("no_driver.cpp")
    installed = Path(torch.__file__).parent

    def build(folder):
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{installed}/include", f"-L{installed}/lib"]
        libraries = [f"-Wl,-rpath,{installed}/lib", "-lc10"]
        subprocess.run(["g++", *flags, source, *libraries, "-o", folder / "no_driver.so"], check=True)

    return cached("no-driver", (source.read_text(), str(installed), torch.__version__), build) / "no_driver.so"


class _Stream:
    """A stream or an event on which there is never anything to wait for."""

    def __init__(self, *_, **__):
        pass

    def record_event(self, event=None):
        return event or _Stream()

    def query(self):
        return True

    wait_stream = wait_event = record = wait = synchronize = __init__


def _driver_functions():
    """Return what `torch.cuda` and `torch.npu` have in common. Dynamo needs each to be a function of its own."""
    return {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "_lazy_init": lambda: None,
        "_is_in_bad_fork": lambda: False,
        "device_count": lambda: DEVICES_PER_NODE,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "manual_seed": lambda seed: None,
        "manual_seed_all": lambda seed: None,
        "get_rng_state": lambda device=None: torch.zeros(16, dtype=torch.uint8),
        "set_rng_state": lambda state, device=None: None,
        "get_amp_supported_dtype": lambda: [torch.bfloat16],
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda device=None: torch.accelerator.synchronize(),
        "empty_cache": lambda: None,
        "current_stream": lambda device=None: _Stream(),
        "default_stream": lambda device=None: _Stream(),
        "stream": lambda stream: nullcontext(),
        "_exchange_device": lambda index: 0,
        "_maybe_exchange_device": lambda index: 0,
    }


def pretend_cuda(card):
    """Give this process CUDA devices that answer as this card does, and can hold only fake tensors."""
    major, minor = card.capability
    properties = SimpleNamespace(
        name=card.name,
        major=major,
        minor=minor,
        gcnArchName=card.name,
        multi_processor_count=card.multiprocessors,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        warp_size=32,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
        total_memory=80 * 2**30,
        L2_cache_size=40 * 2**20,
        shared_memory_per_block_optin=card.shared_bytes,
    )
    module = vars(torch.get_device_module("cuda"))
    module.update(_driver_functions(), get_device_properties=lambda device=None: properties)
    _become_the_accelerator("cuda")


def pretend_npu():
    """Give this process `npu` devices, as importing torch-npu does. They can hold only fake tensors."""
    module = SimpleNamespace(**_driver_functions(), device=lambda index: nullcontext())
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("npu", module)
    _become_the_accelerator("npu")


def pretend_streams(device_type):
    vars(torch.get_device_module(device_type)).update(Stream=_Stream, Event=_Stream)


def _become_the_accelerator(device_type):
    ctypes.CDLL(os.environ["LD_PRELOAD"]).register_device_guards()
    torch.autograd.set_multithreading_enabled(False)
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor` then moves its data by an operation that can be seen.
    FakeTensorMode.avoid_device_init = True  # Or it would make small constants on the device for real.
    vars(torch._C).update(
        _accelerator_getAccelerator=lambda: torch.device(device_type),
        _accelerator_getDeviceIndex=lambda: 0,
        _accelerator_setDeviceIndex=lambda index: None,
        _accelerator_getStream=lambda index: torch.Stream(torch.device(device_type, 0)),
        _accelerator_synchronizeDevice=lambda index: None,
        _accelerator_isAllocatorInitialized=lambda: False,
    )


if __name__ == "__main__":
    call = Path(sys.argv[1])
    function, arguments = pickle.loads(call.read_bytes())
    call.write_bytes(pickle.dumps(function(*arguments)))
