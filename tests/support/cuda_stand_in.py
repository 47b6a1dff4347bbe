"""Stands in for `torch.cuda` behind `scrimp._cuda`, so that a GPU's branches run on CPU tensors.

It computes nothing and orders nothing. It records each call, and keeps the state that CUDA keeps
for each thread: a current device, which starts at 0, and a current stream on each device.
"""

import collections
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock

import torch

from scrimp import _cuda


class Call(NamedTuple):
    name: str
    device: int
    thread: int
    details: tuple


class _Stream:
    def __init__(self, cuda, device, number):
        self._cuda, self.device_index, self.cuda_stream = cuda, device, number

    def wait_stream(self, other):
        self._cuda.note("wait_stream", self.device_index, self, other)

    def synchronize(self):
        self._cuda.note("synchronize", self.device_index, self)


class _Event:
    def __init__(self, cuda):
        self._cuda = cuda

    def record(self, stream):
        self._device, self._time = stream.device_index, time.perf_counter()
        self._cuda.note("record", self._device, stream)

    def synchronize(self):
        self._cuda.note("synchronize", self._device, self)

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)


class _Thread(threading.local):
    def __init__(self):
        self.device, self.streams = 0, {}


class StandIn:
    """`calls` has all that was asked of it. A test plays the allocator with `allocate`."""

    def __init__(self, devices):
        self.calls, self.backend, self.total_bytes, self.cached_bytes = [], "native", 1 << 30, 0
        # CPU ops draw from the CPU's generator, whichever device they stand for.
        self.default_generators = [torch.default_generator] * devices
        self._thread, self._stream_count = _Thread(), 0
        self._default_streams = [_Stream(self, device, 0) for device in range(devices)]
        self._bytes = [collections.Counter(current=0, peak=0, allocated=0) for _ in range(devices)]

    def note(self, name, device, *details):
        self.calls.append(Call(name, device, threading.get_ident(), details))

    def named(self, name):
        return [call for call in self.calls if call.name == name]

    @property
    def contexts(self):
        """The devices on which a real process would have opened a context by now."""
        return {call.device for call in self.calls}

    def allocate(self, nbytes):
        """On this thread's device. A negative size frees."""
        counts = self._bytes[self._thread.device]
        counts["current"] += nbytes
        counts["peak"] = max(counts["peak"], counts["current"])
        counts["allocated"] += max(0, nbytes) if self.backend == "native" else 0

    # The rest have the names and meanings of torch.cuda's.

    def current_device(self):
        return self._thread.device

    def set_device(self, device):
        self._thread.device = device
        self.note("set_device", device)

    def current_stream(self, device):
        self.note("current_stream", device)
        return self._thread.streams.get(device, self._default_streams[device])

    def Stream(self, device):
        self._stream_count += 1
        self.note("Stream", device)
        return _Stream(self, device, self._stream_count)

    def Event(self, enable_timing=False):
        return _Event(self)

    @contextlib.contextmanager
    def stream(self, stream):
        device, former_device = stream.device_index, self._thread.device
        former_stream = self.current_stream(device)
        self._thread.streams[device] = stream
        self.set_device(device)
        try:
            yield
        finally:
            self._thread.streams[device] = former_stream
            self.set_device(former_device)

    def synchronize(self, device):
        self.note("synchronize", device)

    def get_allocator_backend(self):
        return self.backend

    def memory_stats_as_nested_dict(self, device):
        return {"allocated_bytes": {"all": self._bytes[device]}}

    def memory_allocated(self, device):
        return self._bytes[device]["current"]

    def memory_reserved(self, device):
        return self.memory_allocated(device) + self.cached_bytes

    def mem_get_info(self, device):
        self.note("mem_get_info", device)
        return self.total_bytes - self.memory_reserved(device), self.total_bytes


@contextlib.contextmanager
def use(devices=2, current=0):
    """Inside this, scrimp takes the CPU for the GPU `current`, which this thread has selected."""
    cuda = StandIn(devices)
    cuda.set_device(current)

    def record_stream(tensor, stream):
        cuda.note("record_stream", stream.device_index, tensor, stream)

    with mock.patch.multiple(_cuda, api=cuda, is_gpu=lambda _: True, record_stream=record_stream):
        yield cuda


@contextlib.contextmanager
def backward_on_another_thread():
    """As autograd does for a GPU. Python's thread-local state does not follow a backward there."""
    run = torch.autograd._engine_run_backward

    def on_thread(*args, **kwargs):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(run, *args, **kwargs).result()

    with mock.patch.object(torch.autograd, "_engine_run_backward", on_thread):
        yield
