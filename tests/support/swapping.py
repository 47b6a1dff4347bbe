"""The swap engine's routes, and what the operating system says of them."""

import contextlib
import functools
import gc
import importlib.util
import os
import resource
import sysconfig
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from scrimp._swap import devices
from scrimp.memory._saved import prefetch_queue
from tests.support import backends

ROUTES = ("cpu-file", "emulated-pinned", "emulated-file", "cuda-pinned", "cuda-file")


class Route(NamedTuple):
    to: str
    device: torch.device


@functools.cache
def emulated():
    path = backends.emulator_file("emulated_swap" + sysconfig.get_config_var("EXT_SUFFIX"))
    spec = importlib.util.spec_from_file_location("emulated_swap", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class InStreamOrder:
    """Wraps the emulated engine. CPU ops know no streams, so what a stream waits for, they must.

    A copy runs only then. Until then its target holds rubbish, and its source is not read.
    """

    def __init__(self, inner):
        self._inner = inner

    def __getattr__(self, name):
        member = getattr(self._inner, name)
        if not callable(member):
            return member

        def call(*arguments):
            result = member(*arguments)
            if name == "order_before":
                emulated().catch_up()
            if name == "send":
                return tuple(map(InStreamOrder, result))
            return InStreamOrder(result) if name == "fetch" or name.startswith("to_") else result

        return call

    def __del__(self):
        if hasattr(self._inner, "order_before"):
            with contextlib.suppress(OSError):
                self._inner.wait()


@contextlib.contextmanager
def use(name, directory):
    kind, tier = name.split("-")
    to = "cpu" if tier == "pinned" else str(directory)
    with contextlib.ExitStack() as stack:
        if kind == "cuda":
            backends.require("cuda")
        elif kind == "emulated":
            stack.enter_context(mock.patch.object(devices, "native", InStreamOrder(emulated())))
            stack.enter_context(mock.patch.object(devices, "is_gpu", lambda _: True))
            stack.enter_context(mock.patch.object(devices, "number", lambda _: 0))
            stack.enter_context(mock.patch.object(prefetch_queue, "_pinned_queues", set()))
        yield Route(to, torch.device("cuda", 0) if kind == "cuda" else torch.device("cpu"))


def swap_files(directory, process="self"):
    """The paths under /proc of the files that a process has open in `directory`."""
    found = []
    for link in Path(f"/proc/{process}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link).startswith(f"{directory}/"):
                found.append(link)
    return found


def disk_bytes(directory):
    return sum(file.stat().st_blocks * 512 for file in swap_files(directory))


@contextlib.contextmanager
def file_size_limit(nbytes):
    former = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, former[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, former)


def worker_count():
    names = (task / "comm" for task in Path("/proc/self/task").iterdir())
    return sum(name.read_text() == "scrimp-swap\n" for name in names if name.exists())


class Allocated(NamedTuple):
    peak: int
    left: int


def allocated(work, device):
    """How far torch's allocator rises while `work` runs, and what its result still holds."""
    gc.collect()  # An earlier test's garbage must not be freed inside the count.
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        _result = work()
        after = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
        return Allocated(after[0] - before, after[1] - before)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        _result = work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    totals = torch.tensor([0, *changes]).cumsum(0)
    return Allocated(int(totals.max()), int(totals[-1]))
