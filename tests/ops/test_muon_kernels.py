import pytest
import torch
from torch.testing import assert_close

from scrimp import _muon_ops, _ops, reference
from scrimp.optim._state import convert_flat
from tests.support import backends
from tests.support.tensors import DTYPES, SIZES, Arena, assert_equal, assert_same_bits

pytestmark = pytest.mark.kernels


def momentum(gradients, buffers, directions, bits=32, nesterov=True, max_norm=0, **scales):
    hyper, count = [0, 0, True, False, max_norm, 0.9, nesterov], len(gradients)
    call = _ops.RuleCall("muon", hyper, bits, directions, (buffers, [], []))
    call.keys, call.starts = list(range(count)), [0] * count
    counters = list(torch.zeros(count, device=gradients[0].device))
    _muon_ops.momentum(call, gradients, counters, **scales)
    return counters


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
def test_momentum_matches_its_reference(each_device, dtype, nesterov):
    arena, sizes = Arena(each_device), SIZES[:-1]
    gradients, expected = [torch.randn(n).to(dtype) for n in sizes], list(map(torch.randn, sizes))
    placed, buffers, directions = (
        [arena.put(t, offset=i % 3) for i, t in enumerate(tensors)]
        for tensors in (gradients, expected, gradients)
    )
    counters = momentum(placed, buffers, directions, nesterov=nesterov)
    wanted = [
        reference.muon_momentum(g, b, 0.9, nesterov).to(dtype)
        for g, b in zip(gradients, expected, strict=True)
    ]
    assert_close([directions, buffers], [wanted, expected], check_device=False)
    assert_equal([placed, torch.stack(counters)], [gradients, torch.ones(len(sizes))])
    arena.assert_intact()


@pytest.mark.parametrize(("bits", "gap"), [(16, 2**-7), (8, 2**-4), (4, 1 / 2)])
def test_small_state_is_rounded_after_the_direction_and_alike_everywhere(each_device, bits, gap):
    gradient, packed = torch.randn(5000), convert_flat(torch.randn(5000), 32, bits, 5000, True)
    exact = convert_flat(packed, bits, 32, 5000, True)
    wanted, results = reference.muon_momentum(gradient, exact, 0.9), []

    def run(device):
        buffer, direction = packed.to(device, copy=True), torch.empty(5000, device=device)
        momentum([gradient.to(device)], [buffer], [direction], bits)
        assert_close(direction, wanted, check_device=False)
        results.append(buffer.cpu())

    run(each_device)
    with backends.baseline() as cpu:
        run(cpu)
        kept = convert_flat(results[0], bits, 32, 5000, True)
    assert_same_bits(*results)
    assert_close(kept, exact, rtol=gap, atol=gap / 4)


def test_momentum_unscales_clips_and_skips(each_device):
    gradient, buffer, direction = torch.randn(3, 700, device=each_device)
    expected, scalar = buffer.clone(), gradient.new_tensor
    scales = {"grad_norm": scalar(8.0), "loss_scale": scalar(16.0)}
    momentum([gradient], [buffer], [direction], max_norm=2, **scales)
    assert_close(direction, reference.muon_momentum(gradient / 64, expected, 0.9))
    before = buffer.clone()
    [counter] = momentum([gradient / 0], [buffer], [direction], found_inf=scalar(1.0))
    assert_equal([buffer, direction, counter], [before, torch.zeros(700), torch.tensor(0.0)])


@pytest.mark.parametrize("shape", [(3, 7, 5), (2, 64, 64), (70, 3, 3), (3, 97, 131), (0, 4, 4)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_matrix_is_divided_by_its_own_norm(each_device, shape, dtype):
    arena = Arena(each_device)
    values = (torch.randn(shape) * torch.arange(shape[0])[:, None, None]).to(dtype)
    source, output = arena.put(values, offset=1), arena.put(values)
    _muon_ops.normalize(source, output, 1e-3)
    assert_close(output, reference.normalize(values, 1e-3), check_device=False)
    assert_equal(source, values)
    _muon_ops.normalize(source, source, 1e-3)
    assert_equal(source, output)
    arena.assert_intact()


def test_a_nan_spoils_only_its_own_matrix(each_device):
    values = torch.ones(2, 4, 4, device=each_device)
    values[0, 1, 2] = torch.nan
    _muon_ops.normalize(values, values, 1e-7)
    assert values[0].isnan().all() and (values[1] == 0.25).all()


def test_refusals(device):
    values = torch.ones(3, 2, 300, device=device)
    a, b, c = values[:, 0]
    for message, call in {
        "2 dimensions": lambda: _muon_ops.normalize(values[0], values[1], 1),
        "output 0 has 600 elements": lambda: _muon_ops.normalize(values, values[0], 1),
        "shares memory": lambda: _muon_ops.normalize(values[:2], values[1:], 1),
        "direction 0 has 299 elements": lambda: momentum([a], [b], [c[1:]]),
        "direction 0 shares memory": lambda: momentum([a], [b], [a]),
        "got 2 states": lambda: momentum([a], [b, b], [c]),
        "grad_norm must be given": lambda: momentum([a], [b], [c], max_norm=1),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert_equal(values, torch.ones(3, 2, 300))
