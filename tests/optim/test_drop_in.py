import copy
import inspect
import json
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

import scrimp
from tests.optim.helpers import (
    BITS,
    FULL,
    give_gradients,
    new_params,
    ours,
    params_of,
    torchs,
    train,
)
from tests.support import backends
from tests.support.tensors import assert_equal

names = pytest.mark.parametrize("name", FULL)


@pytest.fixture(scope="module", params=backends.parameters(backends.KINDS))
def optim_db_outcomes(request):
    backends.require(request.param)
    command = [sys.executable, "-m", "tests.optim.against_optim_db", request.param]
    return json.loads(subprocess.check_output(command, cwd=backends.ROOT))


@names
@pytest.mark.parametrize("kind", ["float32", "complex64", "float64", "complex128", "errors"])
def test_every_configuration_and_error_of_torchs_own_tests(optim_db_outcomes, name, kind):
    assert optim_db_outcomes.keys() == FULL.keys()
    outcomes = optim_db_outcomes[name][kind]
    assert len(outcomes) >= 5 and not any(outcomes), "\n".join(filter(None, outcomes))


@names
def test_the_signature_extends_torchs(name):
    own, theirs = (
        inspect.signature(getattr(m, name)).parameters for m in (scrimp.optim, torch.optim)
    )
    described = [[(p.name, p.kind, p.default) for p in ps.values()] for ps in (own, theirs)]
    assert described[0][: len(theirs)] == described[1]
    assert all(kind == inspect.Parameter.KEYWORD_ONLY for _, kind, _ in described[0][len(theirs) :])


def test_adagrad_momentum_follows_the_normalisation(device):
    [param] = new_params(device, shapes=[(500,)])
    optimizer = scrimp.optim.Adagrad([param], lr=0.1, eps=1e-3, momentum=0.9)
    expected, total, buffer = param.detach().double(), 0, 0
    for step in range(5):
        train(optimizer, [step])
        total = total + param.grad.double() ** 2
        buffer = 0.9 * buffer + param.grad / (total.sqrt() + 1e-3)
        expected = expected - 0.1 * buffer
    assert_close(param, expected.float())


@names
def test_groups_schedulers_closures_and_missing_gradients(device, name):
    def run(build):
        a, b, c, late = new_params(device, shapes=[(300,)] * 4)
        groups = [{"params": [("a", a), ("b", b)]}, {"params": [("c", c)], "weight_decay": 0.3}]
        optimizer = build(name, groups)
        optimizer.add_param_group({"params": [("late", late)], "maximize": True})
        schedule = lr_scheduler.OneCycleLR(optimizer, 0.05, 10, cycle_momentum=name != "Adagrad")
        losses = []
        for step in range(8):

            def closure(used=(a, c, late) if step % 3 == 0 else (a, b, c)):
                optimizer.zero_grad()
                loss = sum(p.sin().mean() for p in used) * 100
                loss.backward()
                return loss

            losses.append(optimizer.step(closure))
            schedule.step()
        return params_of(optimizer), losses

    assert_close(run(ours), run(torchs), rtol=1e-5, atol=1e-5)


def test_momentum_switched_on_later_starts_undamped(device):
    def run(build):
        optimizer = build("SGD", new_params(device), momentum=0)
        train(optimizer, range(2))
        optimizer.param_groups[0]["momentum"] = 0.9
        return train(optimizer, range(2, 5))

    assert_close(run(ours), run(torchs))


@names
@pytest.mark.parametrize("bits", BITS)
def test_any_strides_give_the_weights_of_a_contiguous_copy(device, name, bits):
    base = torch.randn(40, 30, device=device)
    original = base.clone()
    params = [
        torch.randn(4, 8, 5, 5, device=device).to(memory_format=torch.channels_last),
        torch.randn(30, 20, device=device).t(),
        base[::2, 3:20],
    ]
    orders = [(0, 2, 3, 1), (1, 0), (0, 1)]
    twins = [
        p.permute(order).clone(memory_format=torch.contiguous_format)
        for p, order in zip(params, orders, strict=True)
    ]
    optimizers = [ours(name, tensors, state_bits=bits) for tensors in (params, twins)]
    for step in range(3):
        give_gradients(params, step)
        for param, twin, order in zip(params, twins, orders, strict=True):
            twin.grad = param.grad.permute(order).contiguous()
        for optimizer in optimizers:
            optimizer.step()
    assert_equal([p.permute(order) for p, order in zip(params, orders, strict=True)], twins)
    assert_equal([base[1::2], base[:, :3]], [original[1::2], original[:, :3]])
    for array in optimizers[0].state[params[0]].values():
        if bits >= 16 and isinstance(array, torch.Tensor) and array.dim() == 4:
            assert array.is_contiguous(memory_format=torch.channels_last)


def test_a_change_of_memory_format_in_mid_training(device):
    def run(build):
        [param] = new_params(device, shapes=[(4, 8, 5, 5)])
        optimizer = build("Adam", [param])
        train(optimizer, range(2))
        param.data = param.data.to(memory_format=torch.channels_last)
        return train(optimizer, range(2, 4))

    assert_close(run(ours), run(torchs))


@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {"momentum": 0}), ("SGD", {"maximize": True}), ("Adagrad", {})]
)
def test_sparse_gradients(device, name, options):
    def run(build, **extras):
        torch.manual_seed(0)
        embedding = nn.Embedding(50, 12, sparse=True).to(device)
        optimizer = build(name, embedding.parameters(), **options, **extras)
        for _ in range(4):
            optimizer.zero_grad()
            embedding(torch.randint(50, (30,)).to(device)).sin().sum().backward()
            optimizer.step()
        return embedding.weight

    assert_close(run(ours), run(torchs))
    assert_close(run(ours, state_bits=8), run(torchs), rtol=0, atol=0.06)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("AdamW", {}, "does not support sparse"),
        ("RMSprop", {}, "does not support sparse"),
        ("Adagrad", {"weight_decay": 0.1}, "not compatible with sparse"),
    ],
)
def test_sparse_gradients_are_refused_where_torch_refuses_them(name, options, message):
    [param] = new_params(shapes=[(5,)])
    param.grad = torch.ones(5).to_sparse()
    with pytest.raises(RuntimeError, match=message):
        ours(name, [param], **options).step()


def test_a_parameter_listed_twice_steps_twice(device):
    def run(build):
        with pytest.warns(UserWarning, match="duplicate parameters"):
            return train(build("Adam", new_params(device, shapes=[(70_000,)]) * 2), range(2))

    assert_close(run(ours), run(torchs))


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"max_grad_norm": 1.0}])
@pytest.mark.parametrize("unscales_first", [False, True])
def test_grad_scaler(device, options, unscales_first):
    def run(optimizer, clips):
        params = params_of(optimizer)
        scaler = torch.amp.GradScaler(device.type, init_scale=1024.0, growth_interval=2)
        for step in range(6):
            optimizer.zero_grad()
            loss = sum(p.sin().sum() for p in params) * (torch.inf if step in (0, 3) else 1)
            scaler.scale(loss).backward()
            if unscales_first or clips:
                scaler.unscale_(optimizer)
            if clips:
                nn.utils.clip_grad_norm_(params, 1.0)
            scaler.step(optimizer)
            scaler.update()
        return params, scaler.get_scale()

    expected = run(torchs("SGD", new_params(device)), "max_grad_norm" in options)
    assert_close(run(ours("SGD", new_params(device), **options), False), expected)


def test_only_options_that_need_it_take_unscaling_from_the_scaler():
    assert not ours("AdamW", new_params())._step_supports_amp_scaling


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
@pytest.mark.parametrize("bits", BITS)
def test_a_copy_continues_like_the_original(duplicate, bits):
    optimizer = ours("Adam", new_params(), state_bits=bits, max_grad_norm=1.0)
    train(optimizer, range(2))
    twin = duplicate(optimizer)
    assert_equal(train(twin, range(2, 4)), train(optimizer, range(2, 4)))


def test_a_compiled_training_step():
    def run(wrap):
        params = new_params()
        optimizer = ours("AdamW", params, state_bits=8)

        @wrap
        def step():
            optimizer.zero_grad()
            sum(p.sin().sum() for p in params).backward()
            optimizer.step()

        for _ in range(3):
            step()
        return params

    assert_equal(run(torch.compile(backend="aot_eager")), run(lambda f: f))


def test_a_stale_backward_raises(device):
    [param] = new_params(device, shapes=[(5,)])
    loss = param.square().sum()
    train(ours("SGD", [param]), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_capturable_step_reads_nothing_back(device):
    lr, *betas = (torch.tensor(value, device=device) for value in (0.01, 0.9, 0.99))
    optimizer = ours(
        "AdamW", new_params(device), lr=lr, betas=betas, capturable=True, max_grad_norm=1.0
    )
    train(optimizer, [0])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    called = {event.name.partition("::")[2] for event in profile.events()}
    assert {"step_listed", "sum_squares"} <= called
    assert not called & {"item", "_local_scalar_dense", "is_nonzero"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": float("nan")}, "Invalid learning rate: nan"),
        ({"eps": -1.0}, "Invalid epsilon value: -1.0"),
        ({"betas": (0.9, 1.5)}, "index 1: 1.5"),
        ({"state_bits": 2}, "Invalid state_bits: 2"),
        ({"state_bits": 8.0}, "Invalid state_bits: 8.0"),
        ({"max_grad_norm": 0}, "Invalid max_grad_norm: 0"),
        ({"differentiable": True, "state_bits": 8}, "rules out state_bits=8"),
        ({"max_grad_norm": 1.0, "step_in_backward": True}, "rules out step_in_backward"),
    ],
)
def test_bad_options_are_refused_in_groups_too(options, message):
    with pytest.raises(ValueError, match=message):
        ours("AdamW", new_params(), **options)
    optimizer = ours("AdamW", new_params())
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": new_params(), **options})
    assert len(optimizer.param_groups) == 1


def test_a_bad_parameter_in_a_later_group_stops_the_whole_step():
    good, bad = new_params(), new_params(dtype=torch.float64)
    with pytest.raises(ValueError, match=r"parameter 5 is torch\.float64"):
        train(ours("SGD", [{"params": good}, {"params": bad}], state_bits=8), [0])
    assert_equal(good, new_params())
