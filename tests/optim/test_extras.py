"""Clipping, 16-bit weights and small state."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import scrimp
from scrimp.bench._optimizer_cases import state_bytes
from tests.optim.helpers import FULL, give_gradients, new_params, ours, torchs, train
from tests.support.tensors import assert_equal


@pytest.mark.parametrize("name", FULL)
@pytest.mark.parametrize("max_norm", [0.5, 1000])
def test_clipping_is_by_the_norm_over_all_groups(device, name, max_norm):
    own, theirs = new_params(device), new_params(device)
    optimizer = ours(name, [{"params": own[:4]}, {"params": own[4:]}], max_grad_norm=max_norm)
    oracle = torchs(name, theirs)
    for step in range(3):
        give_gradients(theirs, step)
        unclipped = [p.grad.clone() for p in theirs]
        norm = nn.utils.clip_grad_norm_(theirs, max_norm)
        oracle.step()
        assert_close(train(optimizer, [step]), theirs)
        assert_close(optimizer.grad_norm, norm)
        assert_equal([p.grad for p in own], unclipped)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_updates_far_below_the_last_place_add_up(device, dtype):
    def run(**options):
        param = torch.full((2048,), 1.5, dtype=dtype, device=device)
        param.grad = torch.ones_like(param)
        optimizer = scrimp.optim.SGD([param], lr=torch.finfo(dtype).eps / 50, **options)
        for _ in range(500):
            optimizer.step()
        return (1.5 - param.float()) / torch.finfo(dtype).eps

    before = torch.get_rng_state()
    assert run().mean().item() == pytest.approx(10, rel=0.03)
    assert not run(stochastic_rounding=False).any()
    assert_equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("bits", "most"), [(32, 8.01), (16, 4.01), (8, 2.2), (4, 1.2)])
def test_state_takes_the_bytes_promised(bits, most):
    optimizer = ours("AdamW", new_params(shapes=[(300, 77), (1000,)]), state_bits=bits)
    train(optimizer, [0])
    assert bits / 4 <= state_bytes(optimizer) / 24_100 <= most


def test_state_bits_belong_to_the_group_and_may_change():
    a, b = new_params(shapes=[(512,), (512,)])
    optimizer = ours("AdamW", [{"params": [a], "state_bits": 4}, {"params": [b]}])
    train(optimizer, [0])
    assert [optimizer.state[p]["exp_avg"].nbytes for p in (a, b)] == [288, 2048]
    optimizer.param_groups[1]["state_bits"] = 8
    expected = train(torchs("AdamW", new_params(shapes=[(512,), (512,)])), range(2))[1]
    assert_close(train(optimizer, [1])[1], expected, rtol=0, atol=1e-3)
    assert optimizer.state[b]["exp_avg"].nbytes == 544


@pytest.mark.parametrize("name", FULL)
@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_small_state_solves_what_fp32_solves(name, bits, dtype):
    def loss_after_training(bits):
        [param] = new_params(dtype=dtype, shapes=[(1000,)])
        optimizer = ours(name, [param], state_bits=bits)
        for _ in range(150):
            param.grad = param.detach().clone()
            optimizer.step()
        return param.abs().square().mean().item()

    assert loss_after_training(bits) < 1.3 * loss_after_training(32) + 1e-3


def test_a_centred_variance_stays_positive_under_a_constant_gradient():
    [param] = new_params(shapes=[(256,)])
    param.grad = torch.linspace(0.5, 1, 256)
    optimizer = scrimp.optim.RMSprop([param], lr=1e-3, alpha=0.5, centered=True, state_bits=8)
    for _ in range(100):
        optimizer.step()
    assert param.abs().max() < 5


STEPS = 10_000
PATTERNS = {
    "grow": lambda t, noise: noise * 100 ** (t / STEPS),
    "shrink": lambda t, noise: noise / 100 ** (t / STEPS),
    "go sparse": lambda t, noise: noise * (t < 2000 or torch.rand(len(noise)) < 0.02),
}
# Of the root of the second moment, which is what a step divides by: how far its median may be from
# fp32's, and the factor within which 98% of the elements must lie.
LIMITS = {16: (0.02, 1.2), 8: (0.03, 1.35), 4: (0.2, 3.5)}


@pytest.mark.parametrize(("name", "key"), [("Adagrad", "sum"), ("Adam", "exp_avg_sq")])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_second_moments_do_not_stall(name, key, pattern):
    size = 1024
    # Neighbours' gradients differ up to a hundredfold.
    spread = 100 ** -torch.rand(size)
    params = [torch.zeros(size) for _ in LIMITS]
    groups = [{"params": [p], "state_bits": bits} for p, bits in zip(params, LIMITS, strict=True)]
    optimizer, exact = getattr(scrimp.optim, name)(groups), torch.zeros(size, dtype=torch.float64)
    for t in range(STEPS):
        gradient = PATTERNS[pattern](t, torch.randn(size) * spread)
        for param in params:
            param.grad = gradient
        optimizer.step()
        exact = exact + gradient**2 if name == "Adagrad" else 0.999 * exact + 0.001 * gradient**2
    states = optimizer.export_state_dict()["state"].values()
    for (bits, (bias, factor)), state in zip(LIMITS.items(), states, strict=True):
        low, median, high = (
            (state[key] / exact).sqrt().quantile(torch.tensor([0.01, 0.5, 0.99]).double())
        )
        assert abs(median - 1) < bias and 1 / factor < low and high < factor, (
            bits,
            low,
            median,
            high,
        )


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_momentum_dies_away_beside_a_busy_neighbour(bits):
    param = torch.zeros(256)
    optimizer = scrimp.optim.SGD([param], momentum=0.9, state_bits=bits)
    param.grad = torch.ones(256)
    for _ in range(300):
        optimizer.step()
        param.grad[1::2] = 0
    buffer = optimizer.export_state_dict()["state"][0]["momentum_buffer"]
    assert buffer[1::2].abs().max() < 1e-6
    assert buffer[::2].mean().item() == pytest.approx(10, rel=0.05)
