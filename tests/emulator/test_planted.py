import subprocess

import pytest
import torch

from scrimp.codecs import OneBit
from tests.support import backends

FAULTS = {
    "missing-barrier": "wrong answer",
    "block-order": "wrong answer",
    "divergent-barrier": "divergent barrier: thread 0 waits at line",
    "divergent-shuffle": "but thread 40 has exited",
    "overrun": "heap-buffer-overflow",
    "misaligned-load": "misaligned address",
    "large-block": "invalid configuration",
    "empty-grid": "invalid configuration",
    "large-arguments": "invalid argument",
    "missing-stream-wait": "wrong answer",
    "event-recorded-too-soon": "wrong answer",
    "early-free": "wrong answer",
    "pinned-source-reused": "wrong answer",
    "result-read-too-soon": "wrong answer",
    "default-stream-assumed": "wrong answer",
}
# These hide under one order, which is why there are three.
RIGHT_WHEN_FORWARD = ("missing-barrier", "block-order")


def run(case, version, order):
    command = [backends.emulator_file("planted"), case, version, str(backends.ORDERS.index(order))]
    environment = {"ASAN_OPTIONS": "detect_leaks=0:symbolize=0"}
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=60)


@pytest.mark.parametrize("order", backends.ORDERS)
@pytest.mark.parametrize("case", FAULTS)
def test_a_planted_fault_is_caught_and_its_cure_passes(case, order):
    fixed, broken = run(case, "fixed", order), run(case, "broken", order)
    assert (fixed.returncode, fixed.stderr) == (0, "")
    if case in RIGHT_WHEN_FORWARD and order == "forward":
        assert broken.returncode == 0
    else:
        assert broken.returncode == 1
        assert FAULTS[case] in broken.stderr


@pytest.mark.parametrize(
    ("error", "version", "message"),
    [
        (35, 11080, r"driver is too old: it supports CUDA 11\.8, and scrimp was built with CUDA 1"),
        (35, 0, "No NVIDIA driver is installed"),
        (209, 13000, "no code for this GPU.*SCRIMP_CUDA_ARCHITECTURES"),
    ],
)
def test_a_driver_or_card_that_does_not_fit_is_named(error, version, message):
    residual = torch.zeros(10)
    with backends.use("emulated-forward"):
        backends.emulator().emulator_pretend_driver(error, version)
        try:
            with pytest.raises(RuntimeError, match=message) as raised:
                OneBit().encode(torch.randn(10), residual)
        finally:
            backends.emulator().emulator_pretend_driver(0, 13000)
    assert not residual.any() and not isinstance(raised.value, ValueError)
