"""Measures the time and the memory of one op or backward node, kernels' temporaries included."""

import itertools
import time
from collections.abc import Callable
from typing import TypeVar

import torch

from scrimp import _cuda
from scrimp._torch_private import recording as _private

Result = TypeVar("Result")


class Meter:
    """Runs from `start` to `stop`. It leaves the user's own peak counters alone."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._counts_memory = device, can_count_memory(device)

    def start(self) -> None:
        if _cuda.is_gpu(self._device):
            self._before = _cuda.allocated_bytes(self._device)
            self._start_event = _cuda.timing_event(self._device)
        elif self._counts_memory:
            _private.start_counting_allocations()
        self._start = time.perf_counter()

    def stop(self) -> tuple[float, int | None]:
        """The seconds, and how far memory rose, if that can be known."""
        seconds, rise = time.perf_counter() - self._start, None
        if _cuda.is_gpu(self._device):
            (end := _cuda.timing_event(self._device)).synchronize()
            seconds = self._start_event.elapsed_time(end) / 1000
            before, after = self._before, _cuda.allocated_bytes(self._device)
            # Each of these is at least the rise, and the second is exact when it sets a record.
            rise = min(after["allocated"] - before["allocated"], after["peak"] - before["current"])
        elif self._counts_memory:
            rise = max(itertools.accumulate(_private.stop_counting_allocations(), initial=0))
        return seconds, rise if self._counts_memory else None

    def cancel(self) -> None:
        """After an exception at any point from `start` to `stop`."""
        if self._counts_memory and not _cuda.is_gpu(self._device) and _private.is_profiling():
            _private.stop_counting_allocations()


def can_count_memory(device: torch.device) -> bool:
    """On a CPU that takes the profiler, which the user may be running already."""
    return _cuda.counts_allocations() if _cuda.is_gpu(device) else not _private.is_profiling()


def measured(work: Callable[[], Result], device: torch.device) -> tuple[Result, float, int | None]:
    """The result of `work`, and what `Meter.stop` says of it."""
    meter = Meter(device)
    try:
        meter.start()
        return work(), *meter.stop()
    except BaseException:
        meter.cancel()
        raise


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """The best of three."""
    return min(measured(work, device)[1] for _ in range(3))
