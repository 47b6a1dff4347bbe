"""The stand-in changes torch's kernels for good, so it gets a process of its own."""

import subprocess
import sys

from tests.support.backends import ROOT

SCRIPT = """
import torch
from bench.convergence import bf16_products

torch.manual_seed(0)
a, b, bias = torch.randn(40, 300), torch.randn(300, 24), torch.randn(24)
before = a @ b, torch.addmm(bias, a, b)
bf16_products.install()
torch.testing.assert_close((a @ b, torch.addmm(bias, a, b)), before, rtol=0, atol=0)

a, b, bias = (each.bfloat16() for each in (a, b, bias))
product = (a.double()[:, :, None] * b.double()).sum(1)
with torch.profiler.profile() as profile:
    found = a @ b, torch.addmm(bias, a, b, beta=2, alpha=0.5)
assert "aten::_to_copy" in {event.name for event in profile.events()}
for result, exact in zip(found, (product, 2 * bias.double() + product / 2), strict=True):
    assert result.dtype == torch.bfloat16
    torch.testing.assert_close(result.double(), exact, rtol=2**-8, atol=1e-5)
"""


def test_bf16_products_round_once_and_leave_fp32_alone():
    command = [sys.executable, "-c", SCRIPT]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
