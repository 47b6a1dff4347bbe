"""What `quantize` promises of each element."""

import math

import pytest
import torch
from hypothesis import given, strategies

from scrimp.memory._saved.packing import quantize
from tests.support.tensors import DTYPES, assert_equal, awkward

pytestmark = pytest.mark.kernels

BOUNDS = (1e-300, 1e-42, 1e-7, 1e-3, 0.1, 0.5, 3.0, 1e4, 1e37, 1e300)


def assert_within(x, bound):
    unpacked, is_finite = quantize(x, error_bound=bound).unpack(), x.isfinite()
    assert ((unpacked.double() - x.double())[is_finite].abs() <= bound).all()
    torch.testing.assert_close(unpacked[~is_finite], x[~is_finite], rtol=0, atol=0, equal_nan=True)


@given(awkward(), strategies.sampled_from(BOUNDS))
def test_the_bound_holds_for_awkward_values(device, x, bound):
    assert_within(x.to(device), bound)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_bound_holds_at_every_width_and_beside_inf_and_nan(each_device, dtype):
    x = torch.randn(60, 256) * 2 ** torch.arange(-15, 15, 0.5)[:, None]
    x[::3] = x[::3].relu()
    x[1::6] += 100
    x[4, 5], x[10, 0], x[20, 255], x[-1, 7] = math.inf, -math.inf, math.nan, 3e38
    for bound in (1e-4, 0.03):
        assert_within(x.view(-1)[:-9].to(each_device, dtype), bound)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_the_bound_holds_for_every_16_bit_value(dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)
    for bound in BOUNDS:
        assert_within(x, bound)
        assert_within(x[torch.randperm(len(x))], bound)


@pytest.mark.parametrize(("bound", "bits"), [(1.1, 0), (0.51, 1), (0.2, 2), (0.01, 6), (1e-9, 32)])
def test_a_bound_takes_the_bits_that_it_needs(device, bound, bits):
    x = torch.rand(8, 256, device=device) + 1
    assert quantize(x, error_bound=bound).nbytes == 8 * (12 + 32 * bits)


def test_an_outlier_costs_only_its_own_block(device):
    x = torch.rand(8, 256, device=device) + 1
    x[3, 3] = math.inf
    assert quantize(x, error_bound=0.2).nbytes == 7 * (12 + 64) + 12 + 1024


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("subtract_noise", [False, True])
def test_random_rounding_is_right_on_average(bits, subtract_noise):
    x, draws = torch.cat([torch.randn(256), torch.randn(256).relu()]), 2000
    mean = sum(quantize(x, bits=bits).unpack(subtract_noise).double() for _ in range(draws)) / draws
    step = (x.max() - x.min()) / (2**bits - 1)
    assert ((mean - x).abs() < 5 * step / 2 / draws**0.5).all()


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_subtracting_the_noise_leaves_at_most_half_a_step(each_device, bits):
    x = torch.randn(8, 256, device=each_device)
    x[4:] = x[4:].relu()
    steps = x.new_tensor([2**bits - 1] * 4 + [2**bits - 2] * 4)
    step = ((x.amax(1) - x.amin(1)) / steps)[:, None]
    errors = (quantize(x, bits=bits).unpack(subtract_noise=True) - x) / step
    assert (errors.abs() <= 0.501).all() and (errors[x == 0] == 0).all()
    assert errors[x != 0].square().mean().item() == pytest.approx(1 / 12, rel=0.1)


@given(awkward())
def test_subtracting_the_noise_never_overflows(device, x):
    assert quantize(x.to(device), bits=2).unpack(subtract_noise=True).isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{"bits": 2}, {"bits": 8}, {"error_bound": 100.0}])
def test_a_relus_pattern_survives(device, dtype, options):
    info = torch.finfo(dtype)
    x = torch.randn(2000).relu().to(device, dtype)
    x[5], x[300], x[600], x[601] = info.tiny * info.eps, info.max, -0.0, info.tiny
    x[1024:1280] += info.tiny
    x[1280:1536] = 0
    assert_equal(quantize(x, **options).unpack().sign(), x.sign())


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_at_a_fixed_width_an_inf_or_nan_spoils_its_block_alone(device, value):
    x = torch.randn(3, 256, device=device).relu()
    x[1, 100] = value
    unpacked = quantize(x, bits=4).unpack()
    assert unpacked[1].isnan().all() and unpacked[::2].isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "pass exactly one"),
        ({"bits": 2, "error_bound": 0.1}, "bits=2 and error_bound=0.1"),
        ({"bits": 3}, "bits is 3, but must be 2, 4 or 8"),
        ({"bits": 2.0}, "bits is 2.0"),
        *[({"error_bound": b}, "positive, finite") for b in (0, -1, math.nan, math.inf, "1", True)],
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        quantize(torch.ones(3), **options)


def test_other_dtypes_are_refused():
    with pytest.raises(TypeError, match=r"dtype torch\.float64; convert it"):
        quantize(torch.ones(3).double(), bits=2)
