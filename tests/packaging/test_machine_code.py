"""Reads the GPU code in the built library."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from scrimp import _C
from tests.support.backends import ROOT, missing

ARCHITECTURES = ("sm_80", "sm_90")
LOAD, STORE = r"LDG\.E[.\w]*\.128", r"STG\.E[.\w]*\.128"
# Every kernel, and the wide accesses that it must have.
KERNELS = {
    "Encode": (LOAD, STORE, "VOTE", "SHFL"),
    "Decode": (LOAD, STORE),
    "DecodeAdd": (LOAD, STORE),
    "Step": (LOAD, STORE),
    "OwnerStep": (LOAD, STORE, "VOTE", "SHFL"),
    "ConvertState": (LOAD, STORE),
    "SumSquares": (LOAD,),
    "MeanSquares": (LOAD,),
    "PackMask": (LOAD, "VOTE"),
    "UnpackMask": (STORE,),
    "Relu": (LOAD, STORE, "VOTE"),
    "ApplyMask": (LOAD, STORE),
    "ChooseWidths": (LOAD, "SHFL"),
    "Quantize": (LOAD, "VOTE", "SHFL"),
    "Dequantize": (STORE,),
    "PackIndices": (LOAD,),
    "UnpackIndices": (STORE,),
    "PrepareStep": (),
    "add_up": (),
}


def dump(option, architecture, library=_C.__file__):
    """cuobjdump's text for each function."""
    folders = [
        *map(str, Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin")),
        os.environ["PATH"],
    ]
    path = os.pathsep.join(folders)
    tool = shutil.which("cuobjdump", path=path)
    if not (tool and _C.cuda_version):
        missing("cuobjdump, or a build with CUDA,")
    command = [tool, option, "-arch", architecture, library]
    text = subprocess.check_output(command, text=True, env={"PATH": path})
    _, *parts = re.split(r"Function :? ?(\w+)", text)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def by_kernel(functions):
    named = {
        k: text for name, text in functions.items() for k in KERNELS if f"{len(k)}{k}E" in name
    }
    assert len(named) == len(functions) == len(KERNELS), (
        f"list each of {list(functions)} in KERNELS"
    )
    return named


def uses_local_memory(usage, code):
    return not re.search(r"STACK:0 .*LOCAL:0 ", usage) or bool(re.search(r"\b(LDL|STL)\b", code))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_kernels_stay_in_registers_and_move_sixteen_bytes(architecture):
    usage, code = (by_kernel(dump(option, architecture)) for option in ("-res-usage", "-sass"))
    for kernel, patterns in KERNELS.items():
        assert not uses_local_memory(usage[kernel], code[kernel]), kernel
        for pattern in patterns:
            assert re.search(pattern, code[kernel]), f"{kernel} has no {pattern}"


def test_the_check_catches_a_kernel_that_does_neither(tmp_path):
    if not shutil.which("nvcc"):
        missing("nvcc")
    cubin = tmp_path / "spilling.cubin"
    source = ROOT / "tests/packaging/spilling.cu"
    subprocess.run(["nvcc", "-cubin", "-arch=sm_80", source, "-o", cubin], check=True)
    [usage], [code] = (dump(option, "sm_80", cubin).values() for option in ("-res-usage", "-sass"))
    assert uses_local_memory(usage, code)
    assert not re.search(f"{LOAD}|{STORE}", code)
