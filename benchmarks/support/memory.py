"""This process's memory, on the host or on its GPU."""

import ctypes
import gc
import resource
from pathlib import Path

import torch


def resident(*, on_gpu):
    """Also starts a new count of the peak."""
    gc.collect()
    if on_gpu:
        torch.accelerator.reset_peak_memory_stats()
        return torch.accelerator.memory_allocated()
    ctypes.CDLL(None).malloc_trim(0)  # Or what follows could use freed memory again, and seem to take none.
    Path("/proc/self/clear_refs").write_text("5")
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def peak(*, on_gpu):
    if on_gpu:
        return torch.accelerator.max_memory_allocated()
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
