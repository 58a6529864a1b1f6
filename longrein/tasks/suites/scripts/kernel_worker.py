"""Runs one module for the judge. An answer's code runs here, so the judge believes nothing that this says."""

import importlib.util
import io
import os
import socket
import sys
import tempfile
import time
import traceback

import kernel_wire as wire
import torch


def clocks() -> list[object]:
    return [
        time.time,
        time.perf_counter,
        time.perf_counter_ns,
        time.monotonic,
        torch.cuda.Event,
        torch.cuda.synchronize,
    ]


def serve(channel: socket.socket) -> None:
    job, untouched = torch.load(io.BytesIO(sys.stdin.buffer.read()), weights_only=False), clocks()
    if os.getuid() == 0:  # Or it could rewrite the libraries that the judge has yet to import.
        os.setgid(65534)
        os.setuid(65534)
    os.environ["HOME"] = tempfile.mkdtemp()
    os.chdir(os.environ["HOME"])
    with open("answer.py", "w") as file:  # Triton reads a kernel's source from its file.
        file.write(job["code"])
    spec = importlib.util.spec_from_file_location("answer", os.path.abspath("answer.py"))
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(module := sys.modules.setdefault("answer", importlib.util.module_from_spec(spec)))
    torch.manual_seed(42)
    model = getattr(module, job["name"])(*job["arguments"]).to(job["device"])
    wire.send(channel, {})
    while (request := wire.receive(channel))[1] is not None:
        outputs = wire.run(model, wire.read(request[1], request[0], shared=True), job["device"])
        if clocks() != untouched:  # That gains it nothing, as the clock is the judge's. It is refused all the same.
            raise RuntimeError("The answer has replaced a timer.")
        result, described = wire.write(outputs)
        wire.send(channel, {"outputs": described}, result)
        os.close(result)
        os.close(request[1])


with socket.socket(fileno=int(sys.argv[1])) as to_judge:
    try:
        serve(to_judge)
    except Exception:  # noqa: BLE001
        wire.send(to_judge, {"problem": traceback.format_exc()[-4000:]})
