"""Masks and indices come back exactly, and every form keeps the tensor's layout."""

import gc

import pytest
import torch
from torch.nn import functional
from torch.profiler import profile

from scrimp.memory._saved.packing import pack_indices, pack_mask, quantize
from tests.support.tensors import DTYPES, assert_equal, assert_same_bits

pytestmark = pytest.mark.kernels

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(0, 2),
    "offset": lambda x: x.view(-1)[3:],
    "gaps": lambda x: x[:, 1:, :, ::2].transpose(1, 3),
    "expanded": lambda x: x[:, :1].expand(-1, 5, -1, -1),
    "expanded with gaps": lambda x: x[:, :1, :, :3].expand(-1, 5, -1, -1),
    "overlapping": lambda x: x.view(-1).unfold(0, 8, 2),
    "scalar": lambda x: x[1, 1, 1, 1],
    "empty": lambda x: x[:, :0],
}


def assert_same_layout(actual, expected):
    facts = [(t.shape, t.dtype, t.stride(), t.device) for t in (actual, expected)]
    assert facts[0] == facts[1]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_comes_back(device, layout):
    x = torch.randn(3, 4, 9, 11, device=device)
    for mask in map(LAYOUTS[layout], (x > 0, (x > 0) * 1.25)):
        unpacked = pack_mask(mask).unpack()
        assert_same_layout(unpacked, mask)
        assert_equal(unpacked, mask)
    x = LAYOUTS[layout](x)
    for packed in (quantize(x, bits=8), quantize(x, error_bound=0.04)):
        assert_same_layout(packed.unpack(), x)
        assert ((packed.unpack() - x).abs() <= 0.04).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_dropouts_mask_takes_one_bit(device, dtype):
    mask = functional.dropout(torch.ones(10, 1024, dtype=dtype, device=device), 0.1)
    mask[:3] = 0
    for x in (mask, -mask + 0, mask * 0, mask.bool()):
        packed = pack_mask(x)
        assert packed.nbytes == x.numel() // 8
        assert_same_bits(packed.unpack(), x)


@pytest.mark.parametrize("intruder", [2.0, 0.5, -1.0, -0.0, torch.nan, torch.inf])
@pytest.mark.parametrize("where", [0, 2500, slice(2048, 4096), -1])
def test_one_other_value_is_no_mask(device, intruder, where):
    x = (torch.rand(5000, device=device) > 0.5).float()
    x[where] = intruder
    assert pack_mask(x) is None


def test_other_tensors_are_no_masks():
    late = torch.ones(100_000)
    late[-1] = 2
    others = late, torch.randn(100_000), late[:9].double(), late[:9].long(), late[:9].to("meta")
    assert [pack_mask(x) for x in others] == [None] * 5


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_pooling_indices_take_the_bits_of_a_window(device, layout):
    x = torch.randn(8, 16, 14, 14, device=device).contiguous(memory_format=layout)
    _, indices = functional.max_pool2d(x, 2, return_indices=True)
    packed = pack_indices(indices)
    assert_same_layout(packed.unpack(), indices)
    assert_equal(packed.unpack(), indices)
    assert packed.nbytes < indices.numel() * 4.5 / 8


@pytest.mark.parametrize("shape", [(), (700,), (40, 7), (1, 1, 1, 300), (2, 3, 4, 5, 6)])
def test_any_small_indices_come_back(device, shape):
    for bits in (0, 1, 7, 13, 22):
        x = torch.randint(2**24 - 2**bits, 2**24, shape, device=device)
        assert_equal(pack_indices(x).unpack(), x)


def test_other_integers_are_declined():
    x = torch.arange(600)
    others = x - 1, x + 2**24 - 599, x * 2**14, x + 2**32, x.int(), x[::2], x[:0]
    assert [pack_indices(other) for other in others] == [None] * 7


def allocations(work):
    """The result, and the bytes that the profiler saw allocated at the peak and at the end."""
    gc.collect()  # An earlier test's garbage must not be freed inside the count.
    with profile(profile_memory=True) as profiler:
        result = work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).cumsum(0)
    return result, int(held.max()), int(held[-1])


@pytest.mark.parametrize("has_gaps", [False, True])
@pytest.mark.parametrize(
    "pack", [pack_mask, lambda x: quantize(x, bits=2), lambda x: quantize(x, error_bound=0.1)]
)
def test_nbytes_is_true_and_nothing_large_or_random_is_used(pack, has_gaps):
    x = (torch.rand(2, 1024, 1026 if has_gaps else 1024) > 0.5).float()[..., :1024]
    state = torch.get_rng_state()
    packed, peak, held = allocations(lambda: pack(x))
    assert held == packed.nbytes < x.nbytes / 14
    assert peak - held < x.nbytes / (3 if has_gaps else 100)
    assert_equal(torch.get_rng_state(), state)
    assert_equal(packed.unpack(), x)
