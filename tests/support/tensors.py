"""Inputs and comparisons that the tests share."""

import torch
from hypothesis import strategies
from torch.testing import assert_close

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Around a vector, a group, a block, a warp's chunk, a thread block's and a second CPU thread's.
SIZES = (0, 1, 3, 15, 17, 63, 65, 255, 256, 257, 1023, 1024, 1025, 4096, 4097, 70_001)

_MARGIN = 64
_CANARY = 0xA5


class Arena:
    """Copies tensors between canaries, at any offset from an aligned address."""

    def __init__(self, device):
        self.device, self.margins = device, []

    def put(self, tensor, offset=0):
        start = _MARGIN + offset * tensor.element_size()
        end = start + tensor.nbytes
        memory = torch.full((end + _MARGIN,), _CANARY, dtype=torch.uint8, device=self.device)
        self.margins += [memory[:start], memory[end:]]
        return memory[start:end].view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def assert_intact(self):
        assert all((margin == _CANARY).all() for margin in self.margins)


def assert_equal(actual, expected):
    """Elementwise and exact, through lists and dicts. NaN fails."""
    assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    assert_equal(*(t.contiguous().view(-1).view(torch.uint8) for t in (actual, expected)))


def assert_same_tree(actual, expected):
    """For state dicts, which hold strings and None beside their tensors."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same_tree(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for a, b in zip(actual, expected, strict=True):
            assert_same_tree(a, b)
    elif isinstance(expected, torch.Tensor):
        assert_equal(actual, expected)
    else:
        assert actual == expected


@strategies.composite
def awkward(draw, dtype=None):
    """A flat finite tensor: ordinary, zero, sparse, one-sided, denormal, huge or all at once."""
    dtype = dtype or draw(strategies.sampled_from(DTYPES))
    size = draw(strategies.sampled_from(SIZES[:-1]) | strategies.integers(0, 3000))
    generator = torch.Generator().manual_seed(draw(strategies.integers(0, 2**16)))
    unit, info = torch.rand(size, generator=generator) * 2 - 1, torch.finfo(dtype)
    kinds = [
        unit,
        unit * 0,
        unit * (unit.abs() > 0.95),
        -unit.abs(),
        unit * info.tiny,
        unit * info.max,
        torch.full((size,), info.max),
    ]
    picks = torch.randint(len(kinds), (1, size), generator=generator)
    kinds.append(torch.stack(kinds).gather(0, picks)[0])
    return kinds[draw(strategies.integers(0, len(kinds) - 1))].to(dtype)
