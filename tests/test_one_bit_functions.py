"""`relu` and `dropout` give torch's results, and save one bit an element."""

from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from scrimp.autograd import dropout, relu
from tests.memory.test_packing import LAYOUTS, allocations
from tests.support.tensors import DTYPES, assert_equal

pytestmark = pytest.mark.kernels

PAIRS = {
    "relu": (relu, torch.relu),
    "dropout": (partial(dropout, p=0.3), partial(functional.dropout, p=0.3)),
}
each_pair = pytest.mark.parametrize(("ours", "torchs"), PAIRS.values(), ids=PAIRS)


def outcome(function, x, gradient):
    torch.manual_seed(1)
    y = function(x)
    return y, *torch.autograd.grad(y, x, gradient), torch.rand(3, device=x.device)


@each_pair
@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_gradients_and_the_generator_match_torch(device, ours, torchs, layout):
    for dtype in DTYPES:
        x = LAYOUTS[layout](torch.randn(3, 4, 9, 11, device=device).to(dtype)).requires_grad_()
        gradient = torch.randn(x.shape, device=device).to(dtype)
        assert_equal(outcome(ours, x, gradient), outcome(torchs, x, gradient))


@each_pair
def test_inf_and_nan_go_where_torch_sends_them(device, ours, torchs):
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, -0.0, 1e-45, -1, 2], device=device)
    x, gradient = values.repeat(32).requires_grad_(), values.repeat_interleave(32)
    actual, expected = outcome(ours, x, gradient), outcome(torchs, x, gradient)
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@each_pair
def test_second_derivatives_and_a_later_change_in_place(device, ours, torchs):
    x, results = torch.randn(300, device=device, requires_grad=True), []
    for function in (lambda x: ours(x).mul_(2), lambda x: torchs(x) * 2):
        torch.manual_seed(1)
        [slope] = torch.autograd.grad(function(x).pow(3).sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.sum(), x))
    assert_equal(*results)


@each_pair
def test_one_bit_is_saved_and_channels_stay_last(ours, torchs):
    x = torch.randn(4, 16, 8, 8).to(memory_format=torch.channels_last).requires_grad_()
    _, _, held = allocations(lambda: ours(x * 1).sum())
    assert held <= x.numel() // 8 + 16
    assert ours(x).stride() == torchs(x).stride()


@pytest.mark.parametrize(("p", "training"), [(0, True), (1, True), (0.5, False)])
def test_dropout_with_nothing_to_draw(p, training):
    x, gradient = torch.randn(300, requires_grad=True), torch.randn(300)
    functions = (partial(f, p=p, training=training) for f in (dropout, functional.dropout))
    assert_equal(*(outcome(function, x, gradient) for function in functions))


def test_both_compile_into_one_graph():
    compiled = torch.compile(lambda x: dropout(relu(x), 0.5), fullgraph=True, backend="aot_eager")
    x = torch.randn(20, 30, requires_grad=True)
    y = compiled(x)
    assert 100 < y.count_nonzero() < 200
    assert_equal([y, *torch.autograd.grad(y.sum(), x)], [2 * x * (y > 0), 2.0 * (y > 0)])


def test_bad_arguments_are_refused():
    for p in (-0.1, 1.5, torch.nan):
        with pytest.raises(ValueError, match=f"p is {p}, but must be a probability"):
            dropout(torch.ones(3), p)
    with pytest.raises(TypeError, match=r"dtype torch\.float64; convert it"):
        relu(torch.ones(3).double())
