import subprocess
import sys

import pytest
import torch

from scrimp import _C, _ops
from scrimp._selfcheck import CHECKS


@pytest.mark.kernels
@pytest.mark.parametrize("name", CHECKS)
def test_each_check_passes(each_device, name):
    CHECKS[name](each_device)


@pytest.mark.parametrize("name", CHECKS)
def test_each_check_fails_if_its_kernel_does_nothing(name, monkeypatch):
    class Idle:
        def __getattr__(self, _):
            return lambda *arguments: None

    monkeypatch.setattr(_ops, "library", Idle())
    with pytest.raises(AssertionError):
        CHECKS[name](torch.device("cpu"))


def test_the_command_prints_the_build():
    output = subprocess.check_output([sys.executable, "-m", "scrimp"], text=True)
    assert f"{_C.instruction_set()} in use" in output and _C.cuda_architectures in output
    assert all(f"ok      {name}" in output for name in CHECKS)
