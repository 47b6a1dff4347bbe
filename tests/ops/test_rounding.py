"""Small state and 16-bit weights: both have to be right on average."""

import math

import pytest
import torch
from hypothesis import given, strategies
from torch.testing import assert_close

from scrimp import _ops, reference
from scrimp.optim._state import flat_length
from tests.support.tensors import Arena, assert_equal, awkward

pytestmark = pytest.mark.kernels
formats = pytest.mark.parametrize(
    ("bits", "signed"), [(8, True), (8, False), (4, True), (4, False)]
)


def pack(values, bits, signed, arena):
    packed = arena.put(torch.zeros(flat_length(len(values), bits), dtype=torch.uint8))
    _ops.convert_state(arena.put(values), 32, packed, bits, len(values), signed)
    return packed


@formats
@given(values=awkward(torch.float32), offset=strategies.integers(0, 5))
def test_state_packs_to_a_neighbouring_level(each_device, bits, signed, values, offset):
    values = values / 2 if signed else values.abs() / 2
    arena, size = Arena(each_device), len(values)
    packed, unpacked = pack(values, bits, signed, arena), arena.put(torch.ones(size), offset)
    _ops.convert_state(packed, bits, unpacked, 32, size, signed)
    unpacked = unpacked.cpu()
    assert_close(
        unpacked, reference.unpack_state(packed.cpu(), size, bits, signed), rtol=1e-6, atol=0
    )
    arena.assert_intact()

    levels = reference.state_levels(bits, signed)
    largest = torch.nn.functional.pad(values.abs(), (0, -size % 64)).view(-1, 64).amax(1)
    unit = (largest.double() / levels[-1]).clamp(min=2**-126).repeat_interleave(64)[:size]
    wanted, got = values.abs() / unit, unpacked.abs() / unit
    above = torch.searchsorted(levels, wanted * (1 + 1e-6)).clamp(max=len(levels) - 1)
    below = (torch.searchsorted(levels, wanted * (1 - 1e-6)) - 1).clamp(min=0)
    assert (got <= levels[above.clamp(min=1)] * (1 + 1e-6)).all()
    assert (got >= levels[below] * (1 - 1e-6)).all()
    assert (unpacked.sign() * values.sign() >= 0).all()
    assert not unpacked[values == 0].any()
    assert signed or (unpacked[values > 0] > 0).all()


@formats
def test_packing_is_unbiased(device, bits, signed):
    levels, copies = reference.state_levels(bits, signed), 4000
    group = torch.logspace(math.log10(levels[1] / levels[-1]), 0, 64)
    if signed:
        group[::2] *= -1
    packed = pack(group.repeat(copies), bits, signed, Arena(device)).cpu()
    rounded = reference.unpack_state(packed, 64 * copies, bits, signed).view(copies, 64)
    assert (rounded.std(0) > 0).sum() > 50
    # Independent draws would be within about 0.8% in 4 bits.
    assert_close(rounded.double().mean(0).float(), group, rtol=0.02 if bits == 4 else 0.004, atol=0)


def add_stochastically(weights, update, step=0):
    packet = update.to(weights.device).view(torch.uint8)
    _ops.decode_add([packet], [weights], "float32", stochastic=True, step=step)


@pytest.mark.parametrize(
    ("dtype", "start"),
    [
        (torch.bfloat16, 1.0),
        (torch.bfloat16, -3e20),
        (torch.float16, -700.0),
        (torch.float16, 3e-6),
    ],
)
@pytest.mark.parametrize("share", [0.01, 0.3, 0.97])
def test_weights_round_up_as_often_as_they_should(each_device, dtype, start, share):
    low = torch.tensor(start, dtype=dtype)
    high = (low.view(torch.int16) + 1).view(dtype)
    weights = low.repeat(20_000).to(each_device)
    add_stochastically(weights, ((high.float() - low.float()) * share).repeat(20_000))
    assert ((weights == low) | (weights == high)).all()
    assert (weights == high).float().mean().item() == pytest.approx(share, abs=0.002)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_leaves_exact_values_alone(each_device, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    weights = values.to(each_device, copy=True)
    add_stochastically(weights, torch.zeros(2**16))
    assert_close(weights.cpu(), values, rtol=0, atol=0, equal_nan=True)


def test_rounding_never_overflows_by_chance(each_device):
    weights = torch.full((1000,), 65504.0, dtype=torch.float16, device=each_device)
    add_stochastically(weights, torch.full((1000,), 15.0))
    assert_equal(weights, torch.full((1000,), 65504.0, dtype=torch.float16))


def test_an_elements_draws_are_independent_between_steps():
    weights = torch.ones(4096, dtype=torch.bfloat16)
    for step in range(400):
        add_stochastically(weights, torch.full((4096,), 0.1 / 128), step)
    ups = (weights.float() - 1) * 128
    assert ups.mean().item() == pytest.approx(40, rel=0.01)
    assert ups.std().item() == pytest.approx(math.sqrt(400 * 0.1 * 0.9), rel=0.2)
