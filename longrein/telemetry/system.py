"""How much of this machine is in use."""

import asyncio
import subprocess
from collections import defaultdict, deque
from dataclasses import dataclass
from statistics import fmean

import psutil

from longrein.runtime.accelerator import DeviceStatus, installed_accelerator
from longrein.telemetry.logs import log
from longrein.telemetry.metrics import Metrics

_SAMPLE_SECONDS = 2
_MAX_SAMPLES = 4000


@dataclass(frozen=True, kw_only=True)
class _CpuSeconds:
    busy: float
    total: float


class SystemMonitor:
    """A sampler of this machine's CPU, memory and GPU use, for the `system/` metrics."""

    def __init__(self) -> None:
        self._cpu = _cpu_seconds()
        self._gpu_busy = defaultdict[str, deque[float]](lambda: deque(maxlen=_MAX_SAMPLES))
        """The samples of each GPU's busy share, by its index."""
        self._gpu_peak_memory = defaultdict[str, float](float)

    async def watch_gpus(self) -> None:
        """Sample the GPUs until cancelled. A GPU tells only how busy it was in the last second, so this asks often."""
        accelerator = installed_accelerator()
        if accelerator is None:
            return
        command = accelerator.monitor_command
        try:
            while True:
                listing = await asyncio.to_thread(subprocess.check_output, command, text=True, timeout=20)
                self._add_gpu_samples(accelerator.read_monitor(listing))
                await asyncio.sleep(_SAMPLE_SECONDS)
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            log.warning(f"The run has no GPU metrics, as {command[0]} fails: {error}")

    def take_metrics(self) -> Metrics:
        """Return the use since the last call."""
        metrics: Metrics = {}
        for index, shares in self._gpu_busy.items():
            metrics[f"system/gpu{index}/busy_share"] = fmean(shares)
        for index, share in self._gpu_peak_memory.items():
            metrics[f"system/gpu{index}/memory_share"] = share
        self._gpu_busy.clear()
        self._gpu_peak_memory.clear()

        before = self._cpu
        self._cpu = _cpu_seconds()
        total = self._cpu.total - before.total
        busy_share = (self._cpu.busy - before.busy) / total if total > 0 else 0.0
        metrics["system/cpu_share"] = min(1.0, max(0.0, busy_share))

        memory = psutil.virtual_memory()
        metrics["system/memory_bytes"] = memory.total - memory.available
        metrics["system/memory_share"] = 1 - memory.available / memory.total
        return metrics

    def _add_gpu_samples(self, gpus: list[DeviceStatus]) -> None:
        for gpu in gpus:
            if gpu.busy_share is not None:
                self._gpu_busy[gpu.index].append(gpu.busy_share)
            if gpu.used_bytes is not None and gpu.total_bytes:
                share = gpu.used_bytes / gpu.total_bytes
                self._gpu_peak_memory[gpu.index] = max(self._gpu_peak_memory[gpu.index], share)


def _cpu_seconds() -> _CpuSeconds:
    times = psutil.cpu_times()._asdict()
    total = sum(seconds for name, seconds in times.items() if not name.startswith("guest"))  # Those are in `user` too.
    return _CpuSeconds(busy=total - times["idle"] - times.get("iowait", 0), total=total)
