"""Checks and times an answer, from a process that the answer's code never enters.

Each trial has new inputs, which the answer cannot see before the clock starts. Its output is sealed before the clock
stops, and only then is the expected one computed. The reference is timed the same way, before the answer starts.
"""

import ctypes
import fcntl
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import kernel_wire as wire
import torch

_PR_SET_DUMPABLE = 4
_WARM_UPS = 3


class Wrong(Exception):
    pass


class Judge:
    def __init__(self, job: dict[str, Any]) -> None:
        self.job, self.problem = job, wire.load(job["reference"])
        torch.manual_seed(42)  # KernelBench's, so that the reference and the answer get the same weights.
        self.arguments = self.problem["get_init_inputs"]()
        torch.manual_seed(42)
        self.model = self.problem["Model"](*self.arguments).to(job["device"])

    def seconds(self, code: str, name: str) -> float:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        command = [sys.executable, str(Path(__file__).with_name("kernel_worker.py")), str(theirs.fileno())]
        quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        worker = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], **quiet)
        theirs.close()
        assert worker.stdin is not None
        try:
            with worker.stdin:
                torch.save(
                    {"code": code, "name": name, "arguments": self.arguments, "device": self.job["device"]},
                    worker.stdin,
                )
            _answer(ours)
            return statistics.median(list(self._trials(ours))[_WARM_UPS:])
        finally:
            ours.close()

    def _trials(self, channel: socket.socket) -> Iterator[float]:
        for _ in range(_WARM_UPS + self.job["trials"]):
            torch.manual_seed(int.from_bytes(os.urandom(7)))
            inputs = self.problem["get_inputs"]()
            given, described = wire.write(inputs)
            started = time.perf_counter()
            wire.send(channel, described, given)
            answer, file = _answer(channel)
            fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
            yield time.perf_counter() - started
            before = [each.clone() if isinstance(each, torch.Tensor) else each for each in inputs]
            _compare(wire.read(file, answer["outputs"], shared=False), wire.run(self.model, inputs, self.job["device"]))
            left = wire.read(given, described, shared=False)
            if not (_same(left, before) or _same(left, inputs)):  # The reference itself may work in place.
                raise Wrong("it changed its inputs")
            os.close(file)
            os.close(given)


def _answer(channel: socket.socket) -> tuple[Any, Any]:
    answer, file = wire.receive(channel)
    if "problem" in answer:
        raise Wrong(answer["problem"])
    return answer, file


def _same(these: list[Any], those: list[Any]) -> bool:
    return all(torch.equal(a, b.cpu()) for a, b in zip(these, those, strict=True) if isinstance(a, torch.Tensor))


def _compare(outputs: list[Any], expected: list[Any]) -> None:
    for output, wanted in zip(outputs, expected, strict=True):
        wanted = wanted.cpu()
        tolerance = 1e-2 if wanted.dtype in (torch.float16, torch.bfloat16) else 1e-4
        if (output.shape, output.dtype) != (wanted.shape, wanted.dtype):
            raise Wrong(f"an output is {output.dtype} {list(output.shape)}, not {wanted.dtype} {list(wanted.shape)}")
        if not torch.allclose(output, wanted, atol=tolerance, rtol=tolerance):
            raise Wrong(f"an output is off by up to {(output.double() - wanted.double()).abs().max():.3g}")


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0)  # No other process can now read or write its memory or its pipes.
    del sys.path[0]  # This folder, where the answer could put a module that torch has yet to import.
    job = json.load(sys.stdin)
    judge = Judge(job)
    reference = judge.seconds(job["reference"], "Model")
    print("the answer starts", flush=True)
    try:
        answer = judge.seconds(job["answer"], "ModelNew")
        print(json.dumps({"speedup": reference / answer, "seconds": answer, "reference_seconds": reference}))
    except Exception as error:  # noqa: BLE001  # A worker can send anything at all.
        print(json.dumps({"problem": str(error)}))


main()
