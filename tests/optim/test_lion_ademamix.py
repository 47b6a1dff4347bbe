"""The rules that torch lacks, against their papers' formulas in float64."""

import copy
import math

import pytest
import torch
from torch.testing import assert_close

import scrimp
from scrimp.codecs import Exact
from scrimp.distributed import ShardedOptimizer
from tests.optim.helpers import BITS, give_gradients, new_params, train
from tests.support.tensors import assert_equal
from tests.support.threads import on_threads

CASES = {
    "Lion": (scrimp.optim.Lion, {"lr": 0.01, "weight_decay": 0.5}),
    "Lion, maximizing": (scrimp.optim.Lion, {"betas": (0.5, 0.7), "maximize": True}),
    "AdEMAMix": (scrimp.optim.AdEMAMix, {"lr": 0.01, "betas": (0.8, 0.9, 0.95), "eps": 1e-3}),
    "AdEMAMix, warming up": (scrimp.optim.AdEMAMix, {"t_alpha": 3, "t_beta3": 5, "eps": 1e-3}),
}
each_case = pytest.mark.parametrize("case", CASES)
each_rule = pytest.mark.parametrize("case", ["Lion", "AdEMAMix"])


def build(case, params, **options):
    kind, own = CASES[case]
    return kind(params, **own | options)


def by_the_paper(case, steps, dtype=torch.float32):
    group, params = build(case, new_params()).defaults, new_params(dtype=dtype)
    real = torch.view_as_real if dtype.is_complex else lambda x: x
    weights = [real(param.detach()).double() for param in params]
    states = [[torch.zeros_like(w) for _ in range(3)] for w in weights]
    for t in range(1, steps + 1):
        give_gradients(params, t - 1)
        for w, param, (m, v, slow) in zip(weights, params, states, strict=True):
            g = real(param.grad).double() * (-1 if group["maximize"] else 1)
            b1, b2, *rest = group["betas"]
            if rest:
                alpha, [b3] = (
                    min(t * group["alpha"] / (group["t_alpha"] or 1), group["alpha"]),
                    rest,
                )
                s, ln1, ln3 = t / (group["t_beta3"] or t), math.log(b1), math.log(b3)
                b3 = min(math.exp(ln1 * ln3 / ((1 - s) * ln3 + s * ln1)), b3)
                m[...], v[...] = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
                slow[...] = b3 * slow + (1 - b3) * g
                u = (m / (1 - b1**t) + alpha * slow) / ((v / (1 - b2**t)).sqrt() + group["eps"])
            else:
                u = (b1 * m + (1 - b1) * g).sign()
                m[...] = b2 * m + (1 - b2) * g
            w -= group["lr"] * (u + group["weight_decay"] * w)
    return [w.to(dtype.to_real()) for w in weights]


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.float64, torch.complex128])
def test_it_follows_its_paper(device, case, dtype):
    ours = train(build(case, new_params(device, dtype)), range(8))
    ours = [torch.view_as_real(w) if dtype.is_complex else w for w in ours]
    tolerance = 1e-12 if dtype.to_real() == torch.float64 else 1e-6
    expected = by_the_paper(case, 8, dtype)
    assert_close(ours, expected, rtol=tolerance, atol=tolerance, check_device=False)


@each_rule
@pytest.mark.parametrize("bits", BITS)
def test_each_width_learns_and_resumes_bit_for_bit(case, bits):
    def run(optimizer, steps):
        [param] = optimizer.param_groups[0]["params"]
        for step in steps:
            noise = torch.randn(4096, generator=torch.Generator().manual_seed(step))
            param.grad = param.detach() + 0.1 * noise
            optimizer.step()
        return param.detach().clone()

    first = build(case, [torch.linspace(-1, 1, 4096).requires_grad_()], state_bits=bits, lr=0.01)
    second = build(case, [run(first, range(100)).requires_grad_()], state_bits=bits)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert_equal(run(second, range(100, 200)), end := run(first, range(100, 200)))
    assert end.std() < 0.1


@pytest.mark.parametrize("bits", BITS)
def test_the_slow_mean_keeps_its_sign_and_does_not_stall(bits):
    param = torch.zeros(2, 4096, requires_grad=True)
    optimizer = scrimp.optim.AdEMAMix([param], state_bits=bits)
    param.grad = torch.rand(2, 4096).add(0.5) * torch.tensor([[1.0], [-1.0]])
    for _ in range(2000):
        optimizer.step()
    slow = optimizer.export_state_dict()["state"][0]["exp_avg_slow"]
    assert_close(slow.mean(1), param.grad.mean(1) * (1 - 0.9999**2000), rtol=0.05, atol=0)


def test_lion_leaves_an_element_with_no_gradient_and_shows_a_nan(device):
    param = torch.ones(3, device=device, requires_grad=True)
    param.grad = torch.tensor([0.0, torch.nan, -1e-30], device=device)
    scrimp.optim.Lion([param], lr=0.5).step()
    assert_close(param.cpu(), torch.tensor([1.0, torch.nan, 1.5]), equal_nan=True)


@each_case
def test_sharded_with_exact_traffic_it_is_the_plain_optimizer(case):
    def run(comm):
        kind, options = CASES[case]
        options = options | {"codec": Exact(), "process_group": comm, "bucket_size": 512}
        optimizer = ShardedOptimizer(new_params(), kind, state_bits=32, **options)
        weights, full = train(optimizer, range(4)), optimizer.full_state_dict()
        plain = build(case, [w.requires_grad_() for w in weights])
        plain.load_state_dict(full)
        return train(optimizer, range(4, 8)), train(plain, range(4, 8))

    expected = by_the_paper(case, 8)
    assert_close(on_threads(run, 2), [(expected, expected)] * 2)


@each_rule
def test_a_differentiable_step_has_the_right_derivatives(case):
    def stepped(start, gradient, lr):
        param = start.clone()
        optimizer = build(case, [param], lr=lr, differentiable=True)
        for factor in (1, -2):
            param.grad = gradient * factor
            optimizer.step()
        return param

    inputs = [
        torch.rand(5).double() + 0.5,
        torch.rand(5).double() + 0.5,
        torch.tensor(0.1).double(),
    ]
    assert torch.autograd.gradcheck(stepped, [x.requires_grad_() for x in inputs])


@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        ("Lion", {"betas": (0.9, 0.99, 0.999)}, "pass 2 numbers"),
        ("Lion", {"betas": (0.9, 1.0)}, "index 1: 1.0"),
        ("AdEMAMix", {"betas": (0.9, 0.999)}, "pass 3 numbers"),
        ("AdEMAMix", {"alpha": -1}, "Invalid alpha"),
        ("AdEMAMix", {"t_alpha": -5}, "Invalid t_alpha"),
        ("AdEMAMix", {"betas": (0.0, 0.9, 0.9), "t_beta3": 10}, "cannot be 0"),
    ],
)
def test_bad_options_are_refused(case, options, message):
    with pytest.raises(ValueError, match=message):
        build(case, new_params(), **options)


@pytest.mark.parametrize("saver", ["AdamW", "Lion", "AdEMAMix"])
@pytest.mark.parametrize("loader", ["AdamW", "Lion", "AdEMAMix"])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_checkpoint_loads_only_into_its_own_rule(saver, loader, steps):
    first, second = (getattr(scrimp.optim, name)(new_params()) for name in (saver, loader))
    train(first, range(steps))
    if saver == loader:
        second.load_state_dict(first.state_dict())
        assert len(second.state) == len(first.state)
    else:
        with pytest.raises(ValueError, match="another rule"):
            second.load_state_dict(first.state_dict())
