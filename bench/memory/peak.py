"""Peak memory by Linux's count, or on a GPU by the CUDA allocator's."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import torch


@contextlib.contextmanager
def returning_memory() -> Iterator[None]:
    """Processes started here hand freed tensors back to Linux, so that reuse cannot hide a peak.

    That slows allocation, so times are taken in other processes.
    """
    with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"):
        yield


@contextlib.contextmanager
def keeping_memory() -> Iterator[None]:
    """Processes started here keep what they free, as a GPU's allocator does.

    By default glibc hands back its heap now and then, and whichever step comes next takes up to a
    third longer to fault it in again.
    """
    with mock.patch.dict(os.environ, MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(1 << 40)):
        yield


def status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def process_peak(device: torch.device) -> int:
    """The most that the process has ever held."""
    is_gpu = device.type == "cuda"
    return torch.cuda.max_memory_allocated(device) if is_gpu else status_bytes("VmHWM")


def peak_rise(work: Callable[[], object], device: torch.device) -> int:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = status_bytes("VmRSS")
    work()
    return status_bytes("VmHWM") - before
