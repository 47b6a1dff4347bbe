"""The library's calls of `torch.cuda`, in one place, so that tests can run the branches of a GPU.

Call these through the module, as in `_cuda.is_gpu(device)`. tests/support/cuda_stand_in.py replaces
`api`, `is_gpu` and `record_stream`, and the rest then runs on a CPU.

The current device belongs to a thread, and a new thread starts on device 0. So every function here
takes the device that it is for.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch

api: Any = torch.cuda


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def record_stream(tensor: torch.Tensor, stream: Any) -> None:
    """Keeps the tensor's memory from being reused until that stream has caught up."""
    tensor.record_stream(stream)


def index(device: torch.device) -> int:
    """A device that has no index means this thread's current one."""
    return int(api.current_device()) if device.index is None else device.index


def current_stream(device: torch.device) -> Any:
    return api.current_stream(index(device))


def new_stream(device: torch.device) -> Any:
    return api.Stream(index(device))


def on_stream(stream: Any) -> AbstractContextManager[None]:
    """Leaving it returns to the thread's former device, and so opens a context there."""
    context: AbstractContextManager[None] = api.stream(stream)
    return context


def synchronize(device: torch.device) -> None:
    api.synchronize(index(device))


def timing_event(device: torch.device) -> Any:
    """An event that has just been recorded on the device's current stream."""
    event = api.Event(enable_timing=True)
    event.record(current_stream(device))
    return event


def default_generator(device: torch.device) -> torch.Generator:
    generator: torch.Generator = api.default_generators[index(device)]
    return generator


def counts_allocations() -> bool:
    """cudaMallocAsync keeps no running total of what it has allocated."""
    return bool(api.get_allocator_backend() == "native")


def allocated_bytes(device: torch.device) -> dict[str, int]:
    """The allocator's counts: "current", "peak", and the running total "allocated"."""
    return dict(api.memory_stats_as_nested_dict(index(device))["allocated_bytes"]["all"])


def free_bytes(device: torch.device) -> int:
    """What the driver has free, and what torch has cached."""
    number = index(device)
    cached = api.memory_reserved(number) - api.memory_allocated(number)
    return int(api.mem_get_info(number)[0] + cached)
