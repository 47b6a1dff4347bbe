"""Run under a CPU-only build: a CUDA tensor has to get an error that says how to rebuild."""

import ctypes
from unittest import mock

import pytest
import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from scrimp import _ops

DEVICE_TYPE_OFFSET, DLPACK_CUDA = 8, 2


def labelled_cuda(tensor):
    """Host memory that torch takes for a GPU's. Nothing may read it."""
    capsule = to_dlpack(tensor)
    get_pointer = ctypes.pythonapi.PyCapsule_GetPointer
    get_pointer.restype, get_pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    address = get_pointer(capsule, b"dltensor") + DEVICE_TYPE_OFFSET
    ctypes.c_int32.from_address(address).value = DLPACK_CUDA
    with mock.patch("torch.cuda._lazy_init"):
        return from_dlpack(capsule)


packet, output = labelled_cuda(torch.zeros(40, dtype=torch.uint8)), labelled_cuda(torch.zeros(9))
with pytest.raises(
    RuntimeError, match=r"on cuda:0, but this scrimp was built without CUDA.*rebuild"
):
    _ops.decode([packet], [output], "onebit")
