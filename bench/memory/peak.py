"""Peak memory by Linux's count, or on a GPU by the CUDA allocator's."""

import ctypes
import gc
from collections.abc import Callable
from pathlib import Path

import torch


def status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def process_peak(device: torch.device) -> int:
    """The most that the process has ever held."""
    is_gpu = device.type == "cuda"
    return torch.cuda.max_memory_allocated(device) if is_gpu else status_bytes("VmHWM")


def forget_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        Path("/proc/self/clear_refs").write_text("5")


class Baseline:
    """What the process holds now, once it has handed back what it has freed.

    Otherwise the work that follows could reuse that memory, and hide its peak.
    """

    def __init__(self, device: torch.device) -> None:
        gc.collect()
        self._device, self._is_gpu = device, device.type == "cuda"
        if not self._is_gpu:
            ctypes.CDLL(None).malloc_trim(0)
        self._bytes = torch.cuda.memory_allocated(device) if self._is_gpu else status_bytes("VmRSS")
        self.forget_peak()

    def forget_peak(self) -> None:
        forget_peak(self._device)

    def rise(self) -> int:
        """How far above it the process has been, since `forget_peak`."""
        return process_peak(self._device) - self._bytes


def peak_rise(work: Callable[[], object], device: torch.device) -> int:
    baseline = Baseline(device)
    work()
    return baseline.rise()
