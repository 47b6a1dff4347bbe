"""torch's global settings that change what an op computes. A replay has to run under the old ones.

tests/memory/test_replayed_settings.py pins each private name.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")
Settings = tuple[Any, ...]
"""The values of the first so many settings."""
_Setting = tuple[Callable[[], Any], Callable[[Any], object]]

_C: Any = torch._C


def _flag(name: str, setter: str | None = None) -> _Setting:
    write = getattr(_C, f"_set_{setter or name}")
    # A few have two parts.
    return getattr(_C, f"_get_{name}"), lambda v: write(*v) if type(v) is tuple else write(v)


def _precision(backend: str, op: str) -> _Setting:
    read = partial(_C._get_fp32_precision_getter, backend, op)

    def write(value: str) -> None:
        # "none" inherits from the back end, which has to go on if that is how it got its value.
        _C._set_fp32_precision_setter(backend, op, "none")
        if read() != value:
            _C._set_fp32_precision_setter(backend, op, value)

    return read, write


def _set_deterministic(mode: bool) -> None:
    _C._set_deterministic_algorithms(mode, warn_only=_C._get_deterministic_algorithms_warn_only())


_EVERY_OP: list[_Setting] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
]
_CPU_KERNELS = [
    (_C._get_deterministic_algorithms, _set_deterministic),
    *map(_flag, ("mkldnn_enabled", "nnpack_enabled")),
    *(_precision("mkldnn", op) for op in ("matmul", "conv", "rnn")),
]
_GPU_KERNELS = [
    *map(_flag, ("cudnn_enabled", "cudnn_deterministic", "cudnn_benchmark")),
    *(_flag(f"cublas_allow_{half}_reduced_precision_reduction") for half in ("fp16", "bf16")),
    _flag("cublas_allow_fp16_accumulation"),
    *(_precision("cuda", op) for op in ("matmul", "conv", "rnn")),
]
_CHOICES_OF_OP = [
    _flag(f"{kind}_sdp_enabled", f"sdp_use_{kind}")
    for kind in ("flash", "mem_efficient", "math", "cudnn")
]
_ALL = [*_EVERY_OP, *_CPU_KERNELS, *_GPU_KERNELS, *_CHOICES_OF_OP]

# How many of the settings matter: to a pointwise op, to any op on each device, and to Python code.
POINTWISE = len(_EVERY_OP)
ON_CPU = POINTWISE + len(_CPU_KERNELS)
ON_GPU = ON_CPU + len(_GPU_KERNELS)
EVERYTHING = len(_ALL)
READERS = [tuple(read for read, _ in _ALL[:count]) for count in range(EVERYTHING + 1)]


def current(count: int) -> Settings:
    return tuple([read() for read in READERS[count]])


def run_under(wanted: Settings, work: Callable[[], Result]) -> Result:
    """Changes only those that differ, and puts them back."""
    former = current(len(wanted))
    if former == wanted:
        return work()
    try:
        _apply(wanted)
        return work()
    finally:
        try:
            _apply(former)
        except KeyboardInterrupt:
            _apply(former)
            raise


def _apply(values: Settings) -> None:
    for (read, write), value in zip(_ALL, values, strict=False):
        if read() != value:
            write(value)
