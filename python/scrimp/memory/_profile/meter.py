"""Measures the time and the memory of one op or backward node, kernels' temporaries included."""

import itertools
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from scrimp._torch_private import recording as _private

Result = TypeVar("Result")


class Meter:
    """Runs from its creation to `stop`. It leaves the user's own peak counters alone."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._counts_memory = can_count_memory(device)
        if device.type == "cuda":
            self._before = _cuda_bytes(device)
            self._start_event = _cuda_event(device)
        elif self._counts_memory:
            _private.start_counting_allocations()
        self._start = time.perf_counter()

    def stop(self) -> tuple[float, int | None]:
        """The seconds, and how far memory rose, if that can be known."""
        seconds = time.perf_counter() - self._start
        if self._device.type == "cuda":
            (end := _cuda_event(self._device)).synchronize()
            before, after = self._before, _cuda_bytes(self._device)
            # Each of these is at least the rise, and the second is exact when it sets a record.
            rise = min(after["allocated"] - before["allocated"], after["peak"] - before["current"])
            return self._start_event.elapsed_time(end) / 1000, rise
        if not self._counts_memory:
            return seconds, None
        return seconds, max(itertools.accumulate(_private.stop_counting_allocations(), initial=0))


def can_count_memory(device: torch.device) -> bool:
    """On a CPU that takes the profiler, which the user may be running already."""
    return device.type == "cuda" or not _private.is_profiling()


def measured(work: Callable[[], Result], device: torch.device) -> tuple[Result, float, int | None]:
    """The result of `work`, and what `Meter.stop` says of it."""
    meter = Meter(device)
    try:
        result = work()
    finally:
        seconds, rise = meter.stop()
    return result, seconds, rise


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """The best of three."""
    return min(measured(work, device)[1] for _ in range(3))


def _cuda_bytes(device: torch.device) -> dict[str, int]:
    return dict(torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"])


def _cuda_event(device: torch.device) -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event
