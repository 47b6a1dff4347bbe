"""A fault on one rank is an exception, or a skip, on all of them. Nobody hangs."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import scrimp
from scrimp.distributed import ShardedOptimizer
from tests.distributed.helpers import new_params, set_gradients, sharded, train
from tests.support import backends
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal, assert_same_tree


def with_bad_gradients(device):
    params, clean = new_params(device), new_params(device)
    optimizer = sharded(params, max_consecutive_skips=4)

    def bad_step(value):
        set_gradients(params, 99)
        if dist.get_rank() == 1:
            params[3].grad[-1] = value
        optimizer.step()

    train(optimizer, params, range(2))
    before = copy.deepcopy((params, optimizer.state_dict()["state"]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for value in (torch.inf, torch.nan, 1e30):
            bad_step(value)
    assert len([w for w in caught if "every rank skipped a step" in str(w.message)]) == 1
    assert_same_tree((params, optimizer.state_dict()["state"]), before)
    assert_equal(train(optimizer, params, [2]), train(sharded(clean), clean, range(3)))

    for _ in range(3):
        bad_step(-torch.inf)
    with pytest.raises(FloatingPointError, match="skipped 4 steps in a row"):
        bad_step(torch.nan)
    return optimizer.stats()


@pytest.mark.parametrize("backend", backends.parameters(backends.KINDS))
def test_a_bad_gradient_on_one_rank_reaches_nothing(backend):
    for stats in on_ranks(with_bad_gradients, 3, backend=backend):
        assert (stats["steps"], stats["skipped_steps"]) == (3, 7)


def with_a_scaler(device):
    params, plain = new_params(), new_params()
    optimizer, scaler = sharded(params), torch.amp.GradScaler("cpu", 256.0, growth_interval=2)
    for step in (0, 99, 1, 2, 3):
        set_gradients(params, step)
        for param in params:
            param.grad = scaler.scale(param.grad)
        if step == 99 and dist.get_rank() == 0:
            params[0].grad[0, 0] = torch.inf
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            scaler.step(optimizer)
        scaler.update()
    return params, train(sharded(plain), plain, range(4))


def test_an_overflow_under_a_scaler_strands_nobody():
    for scaled, plain in on_ranks(with_a_scaler, 2):
        assert_close(scaled, plain)


# What the error says, and how the second rank's parameters or options differ.
MISMATCHES = {
    "rank 0 has 5 parameters, and rank 1 has 4 parameters": lambda p: p[:4],
    r"\(700,\).*rank 1 has a parameter 3 of shape \(701,\)": lambda p: [
        *p[:3],
        torch.ones(701, requires_grad=True),
        p[4],
    ],
    r"float32.*rank 1 has .*bfloat16": lambda p: new_params(dtype=torch.bfloat16),
    r"usual layout.*order \(1, 0\)": lambda p: [torch.ones(45, 37).t().requires_grad_(), *p[1:]],
    "has dtype torch.float64": lambda p: new_params(dtype=torch.float64),
    "empty parameter list": lambda p: [],
    r"parameter 1 is on meta": lambda p: [p[0], torch.ones(1, device="meta")],
    r"rank 1 has .*Exact\(\)": {"codec": scrimp.codecs.Exact()},
    r"lr 0\.1.*rank 1 has .*lr 0\.2": {"lr": 0.2},
    "Invalid learning rate": {"lr": -1},
    "bucket_size is 0": {"bucket_size": 0},
    "does not take step_in_backward=True": {"step_in_backward": True},
    "pass an instance": {"codec": "onebit"},
}


def built_with_a_mismatch(device, message):
    own, change = (
        new_params(seed=dist.get_rank()),
        MISMATCHES[message] if dist.get_rank() == 1 else {},
    )
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        sharded(change(own)) if callable(change) else sharded(own, **change)
    assert_equal(own, new_params(seed=dist.get_rank()))
    return train(sharded(own), own, [0])


@pytest.mark.parametrize("message", MISMATCHES)
def test_ranks_that_build_different_optimizers_all_raise_and_can_go_on(message):
    results = on_ranks(built_with_a_mismatch, 3, message)
    assert_equal(results, [results[0]] * 3)


def with_mismatches(device):
    is_odd_one = dist.get_rank() == 1
    params, clean = new_params(), new_params()
    optimizer = sharded(params)
    with pytest.raises(ValueError, match="the ranks differ"):
        optimizer.add_param_group({"params": [torch.ones(3 + is_odd_one)]})
    set_gradients(params, 0)
    if is_odd_one:
        params[3].grad = params[3].grad.to_sparse()
    with pytest.raises((TypeError, RuntimeError), match="parameter 3 has a sparse gradient"):
        optimizer.step()
    optimizer.param_groups[0]["lr"] = 0.5 if is_odd_one else 0.1
    with pytest.raises(ValueError, match=r"rank 1 has .*lr 0\.5"):
        train(optimizer, params, [0])
    optimizer.param_groups[0]["lr"] = 0.1
    return train(optimizer, params, [0]), train(sharded(clean), clean, [0])


def test_ranks_that_differ_all_raise_and_can_go_on():
    for after_faults, clean in on_ranks(with_mismatches, 3):
        assert_equal(after_faults, clean)


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ShardedOptimizer(new_params(), scrimp.optim.SGD)
