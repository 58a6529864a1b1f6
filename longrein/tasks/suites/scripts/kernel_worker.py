"""Runs one module for the judge. An answer's code runs here, so the judge checks whatever this says."""

import ctypes
import importlib.util
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from types import ModuleType
from typing import Any

import torch

from . import kernel_wire as wire

_PR_SET_DUMPABLE = 4
_WEIGHTS_SEED = 42
"""KernelBench's, so that the reference and the answer get the same weights."""


def set_private(*, private: bool) -> None:
    """Set whether other processes are barred from the memory and the pipes of this one."""
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, int(not private))


def seed_at_random() -> None:
    """Seed torch's and NumPy's generators anew."""
    torch.seed()
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random:  # A forked process would repeat its parent's numbers.
        numpy_random.seed()


def import_code(code: str, name: str) -> ModuleType:
    """Import code as a module. It goes through a file, since Triton and TorchScript read a function's source."""
    path = os.path.join(tempfile.mkdtemp(), f"{name}.py")
    with open(path, "w", encoding="utf-8") as file:
        file.write(code)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    torch.manual_seed(_WEIGHTS_SEED)
    spec.loader.exec_module(module)
    return module


def build_model(model_class: Any, problem: ModuleType, device: str) -> Any:
    """Build a model from the problem's arguments, with the same weights each time."""
    torch.manual_seed(_WEIGHTS_SEED)
    arguments = [value.to(device) if isinstance(value, torch.Tensor) else value for value in problem.get_init_inputs()]
    torch.manual_seed(_WEIGHTS_SEED)
    return model_class(*arguments)


def as_tensors(output: Any, device: str) -> list[torch.Tensor]:
    """Return a model's output as a list of plain tensors."""
    outputs = output if isinstance(output, tuple | list) else [output]
    return [torch.as_tensor(value, device=device).resolve_conj().resolve_neg() for value in outputs]


def _timers() -> list[object]:
    host = [time.time, time.perf_counter, time.perf_counter_ns, time.monotonic]
    waits = [torch.cuda.synchronize, getattr(torch._C, "_cuda_synchronize", None)]
    return [*host, *waits, torch.cuda.Event, torch.cuda.Event.elapsed_time]


class WorkerSteps:
    """The steps that the judge can ask for. Each takes and returns JSON."""

    def __init__(self) -> None:
        self.timers = _timers()
        self.inputs: list[torch.Tensor] = []
        self.outputs: list[torch.Tensor] = []

    def load(self, reference: str, answer: str | None, device: str) -> None:
        """Build the model: the answer if there is one, or else the reference."""
        self.device = device
        problem = import_code(reference, "_problem")
        model_class = problem.Model if answer is None else import_code(answer, "answer").ModelNew
        self.model = build_model(model_class, problem, device).to(device)
        seed_at_random()

    def allocate(self, layouts: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Make room for a trial's input tensors, which the judge then fills."""
        self.inputs = []
        self.outputs = []
        for layout in map(wire.TensorLayout.from_json, layouts):
            flat = torch.empty(layout.span, dtype=layout.dtype, device=self.device)
            self.inputs.append(flat.as_strided(layout.shape, layout.strides))
        return [wire.locate(tensor) for tensor in self.inputs]

    def forward(self, arguments: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Run the model, and return where its outputs lie. This is the step that is timed."""
        values = [self.inputs[value["tensor"]] if "tensor" in value else value["value"] for value in arguments]
        self.outputs = as_tensors(self.model(*values), self.device)
        if _timers() != self.timers:  # That gains it nothing, as the clock is the judge's. It is refused all the same.
            raise RuntimeError("The answer has replaced a timer.")
        places = [wire.locate(tensor) for tensor in self.outputs]
        if self.device == "cuda":
            torch.cuda.synchronize()  # Every stream.
        return places


def serve(channel: socket.socket) -> None:
    """Hand the judge this process's memory, then do one step each time that the judge lets it run."""
    set_private(private=False)  # Its own files in /proc would be root's.
    memory = os.open("/proc/self/mem", os.O_RDWR)
    set_private(private=True)
    socket.send_fds(channel, [b"memory"], [memory])
    os.close(memory)
    os.environ["HOME"] = tempfile.mkdtemp()
    os.chdir(os.environ["HOME"])
    torch.set_grad_enabled(mode=False)
    steps = WorkerSteps()
    while True:
        os.kill(os.getpid(), signal.SIGSTOP)
        request = wire.receive(channel)
        try:
            wire.send(channel, {"result": getattr(steps, request.pop("step"))(**request)})
        except Exception as error:  # noqa: BLE001  # The code is the problem's or the agent's.
            cause = f"{type(error).__name__}: {error}"[:500]
            out_of_memory = isinstance(error, torch.cuda.OutOfMemoryError)
            details = traceback.format_exc()[-4000:]
            wire.send(channel, {"error": f"{cause}\n{details}", "out_of_memory": out_of_memory})
