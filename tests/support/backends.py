"""Chooses which build of the kernels the package calls."""

import contextlib
import ctypes
import functools
import os
from pathlib import Path
from unittest import mock

import pytest
import torch

from scrimp import _C, _ops

ROOT = Path(__file__).parents[2]
BUILD = ROOT / os.environ.get("SCRIMP_TEST_BUILD", "build/dev")
ORDERS = ("forward", "reversed", "shuffled")
INSTRUCTION_SETS = ("baseline", "avx2", "avx512")

ALL = (*INSTRUCTION_SETS, *(f"emulated-{order}" for order in ORDERS), "cuda")
KINDS = ("cpu", "emulated-shuffled", "cuda")


def parameters(names):
    return [
        pytest.param(name, marks=[pytest.mark.cuda] * name.startswith("cuda")) for name in names
    ]


def missing(what):
    """Skips, except in CI, which has to run everything that needs no GPU."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing")


def emulator_file(name):
    path = BUILD / "tests/emulator" / name
    if not path.exists():
        missing(f"the emulator (built by `make build` on x86-64 with nvcc; looked for {path})")
    return path


@functools.cache
def emulator():
    return ctypes.CDLL(str(emulator_file("libscrimp_emulated.so")))


def require(name):
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")
    if name in INSTRUCTION_SETS and name not in _C.instruction_sets():
        pytest.skip(f"this processor has no {name}")
    if name.startswith("emulated"):
        emulator()


@contextlib.contextmanager
def use(name):
    """Yields the device to put tensors on. The emulator's device memory is CPU tensors."""
    require(name)
    with contextlib.ExitStack() as stack:
        if name in INSTRUCTION_SETS:
            stack.callback(_C.use_instruction_set, _C.instruction_set())
            _C.use_instruction_set(name)
        elif name.startswith("emulated"):
            emulator().emulator_set_order(ORDERS.index(name.partition("-")[2]), 1)
            stack.enter_context(mock.patch.object(_ops, "library", torch.ops.scrimp_emulated))
        elif name == "cuda":
            stack.enter_context(mock.patch.object(_ops, "library", torch.ops.scrimp))
        yield torch.device("cuda", 0) if name == "cuda" else torch.device("cpu")


@contextlib.contextmanager
def baseline():
    """The plainest CPU kernels, whichever back end is in use outside."""
    with mock.patch.object(_ops, "library", torch.ops.scrimp), use("baseline") as device:
        yield device
