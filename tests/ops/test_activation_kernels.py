"""The mask, index and quantization kernels against their references, on every back end."""

import pytest
import torch
from hypothesis import given, strategies

from scrimp import _ops, reference
from tests.support import backends
from tests.support.tensors import DTYPES, Arena, assert_equal, assert_same_bits, awkward

pytestmark = pytest.mark.kernels

# Partial and whole blocks and chunks, from aligned and unaligned addresses.
CASES = ((0, 0), (1, 1), (255, 0), (256, 1), (2049, 0), (4099, 3))


@pytest.mark.parametrize("dtype", [*DTYPES, torch.bool])
def test_masks_pack_and_unpack(each_device, dtype):
    arena, constant = Arena(each_device), 1.0 if dtype == torch.bool else 1.5
    for size, offset in CASES:
        x = ((torch.rand(size) > 0.5) * constant).to(dtype)
        mask, constants = _ops.pack_mask(arena.put(x, offset))
        assert_equal(mask, reference.pack_mask(x))
        chunks = [] if dtype == torch.bool or not size else x.split(2048)
        assert constants.tolist() == [float(chunk.max()) for chunk in chunks]
        output = arena.put(torch.ones_like(x), offset)
        _ops.unpack_mask(mask, constant, output)
        assert_same_bits(output, x)
    arena.assert_intact()


@pytest.mark.parametrize("dtype", DTYPES)
def test_relu_and_masking(each_device, dtype):
    arena = Arena(each_device)
    for size, offset in CASES:
        x, gradient = torch.randn(2, size).to(dtype)
        x[::7] = 0
        output = arena.put(torch.ones_like(x), offset)
        mask = _ops.relu(arena.put(x, offset), output)
        assert_equal([output, mask], [x.relu(), reference.pack_mask(x > 0)])
        for scale in (None, 1.25):
            _ops.apply_mask(arena.put(gradient, offset), output, mask, scale)
            assert_equal(output, gradient * (x > 0) * (scale or 1))
    arena.assert_intact()


def assert_on_a_neighbouring_level(x, bits, records):
    values = reference.dequantize(records.cpu(), len(x), bits).double()
    below, above = reference.activation_levels(x, bits)
    # A few fp32 roundings, or a range too small for fp32 to divide.
    slack = 2**-21 * x.double().abs().max() + 2**-125 * 2**bits
    assert (torch.minimum((values - below).abs(), (values - above).abs()) <= slack).all()


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_quantize_and_dequantize(each_device, bits):
    arena = Arena(each_device)
    for (size, offset), dtype in zip(CASES[1:], DTYPES * 2, strict=False):
        x = (torch.randn(size) + 5).to(dtype)
        x[256:1024] = (x[256:1024] - 5).relu()
        x[1024:] *= -1
        records = _ops.quantize(arena.put(x, offset), bits, key=7)
        assert_on_a_neighbouring_level(x, bits, records)
        output = arena.put(torch.ones_like(x), offset)
        _ops.dequantize(records, bits, output)
        assert_equal(output, reference.dequantize(records.cpu(), size, bits).to(dtype))
    arena.assert_intact()


@given(awkward().filter(len), strategies.sampled_from([2, 4, 8]))
def test_awkward_values_stay_finite_and_near(device, x, bits):
    assert_on_a_neighbouring_level(x, bits, _ops.quantize(x.to(device), bits, key=1))


def test_every_back_end_writes_the_same_records(each_device):
    x = (torch.randn(12, 256) * 4 ** torch.arange(12)[:, None]).view(-1)[:-5]
    x[:600] = x[:600].relu()

    def records(x):
        return [_ops.quantize(x, 2, key=3), _ops.quantize(x, 4, key=3), _ops.quantize_within(x, 1)]

    with backends.baseline():
        expected = records(x)
    assert_equal(records(x.to(each_device)), expected)


def test_indices(each_device):
    arena, bases = Arena(each_device), torch.randint(1000, (37,)).repeat(200)
    period = bases[: 37 + 256].float().to(each_device)
    for (size, offset), bits in zip(CASES, (3, 0, 22, 8, 5, 15), strict=True):
        offsets = torch.randint(2**bits, (size,))
        planes = _ops.pack_indices(arena.put(bases[:size] + offsets, offset), period, bits)
        rows = planes.cpu().view(_ops.block_count(size), 32 * bits)
        assert_equal(reference.unpack_codes(rows, bits).view(-1)[:size].long(), offsets)
        output = arena.put(torch.full((size,), -1), offset)
        _ops.unpack_indices(planes, period, bits, output)
        assert_equal(output, bases[:size] + offsets)
    arena.assert_intact()


@pytest.mark.parametrize("ends", [(-5, 3), (27, 54), (8, 100), (2**31 - 1, -(2**31))])
def test_senseless_widths_touch_nothing_outside_the_records(device, ends):
    arena, ends = Arena(device), torch.tensor(ends, dtype=torch.int32, device=device)
    x, records = torch.randn(512, device=device), arena.put(torch.zeros(528, dtype=torch.uint8))
    _ops.library.quantize(x, records, 0, ends, 0)
    _ops.dequantize(records, ends, x)
    assert x[256:].isnan().all()
    arena.assert_intact()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, b: _ops.unpack_mask(b[:63], 1, x), "mask 0 has 63 elements, but must have 64"),
        (lambda x, b: _ops.unpack_mask(b[1:65], 1, x), "multiple of 4 bytes"),
        (lambda x, b: _ops.unpack_mask(b[:64], 2, x.bool()), "for bools, pass 1"),
        (lambda x, b: _ops.pack_mask(x.long()), "input 0 has dtype int64"),
        (lambda x, b: _ops.relu(x, x), "shares memory"),
        (lambda x, b: _ops.apply_mask(x, x[:9].clone(), b[:64], 1), "output 0 has 9 elements"),
        (lambda x, b: _ops.quantize(x, 3, 0), "bits is 3"),
        (lambda x, b: _ops.quantize_within(x, torch.nan), "must be positive"),
        (lambda x, b: _ops.dequantize(b, 2, x), "records 0 has 200 elements, but must have 144"),
        (lambda x, b: _ops.dequantize(b, x[:3].int(), x), "plane_ends 0 has 3 elements"),
        (lambda x, b: _ops.dequantize(b, x[:2].int(), x, key=1), "a key with plane_ends"),
        (lambda x, b: _ops.pack_indices(x.long(), x[:256], 2), "bases has 256 elements"),
        (lambda x, b: _ops.pack_indices(x.long(), x, 23), "bits is 23"),
        (lambda x, b: _ops.unpack_indices(b, x, 2, x.long()), "planes 0 has 200 elements"),
    ],
)
def test_bad_operands_are_refused(device, call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(300, device=device), torch.zeros(200, dtype=torch.uint8, device=device))
