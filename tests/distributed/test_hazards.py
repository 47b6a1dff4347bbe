"""Situations in which a run could go wrong, or leak, with nothing to show for it."""

import gc
import os
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from scrimp.codecs import QSGD, Balanced, Exact, Float8, OneBit, Rotated
from scrimp.distributed import LowRank, Recipe, compress, compress_fsdp
from tests.distributed.helpers import Net, new_params, sharded, train, weights_of
from tests.support.own_codec import Halves
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal
from tests.support.threads import on_threads


def held():
    gc.collect()
    hooks = torch.nn.modules.module._global_module_registration_hooks
    return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")], len(hooks)


def drop_optimizers(_, option):
    dist.barrier()
    before = held()
    for _ in range(3):
        params = new_params()
        train(sharded(params, **{option: True}), params, range(2))
    dist.barrier()
    # A thread takes a moment to end, once it has been told to.
    deadline = time.monotonic() + 30
    while (after := held()) != before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert after == before, (before, after)
    # Making our groups must not put torch's names for the user's out of step.
    dist.barrier(dist.new_group())


@pytest.mark.parametrize("option", ["overlap", "double_buffer"])
def test_a_dropped_optimizer_leaves_no_group_thread_descriptor_or_hook(option):
    on_ranks(drop_optimizers, 2, option, fresh=True)


def near_the_limit(_, wrap, codec, scaler):
    torch.manual_seed(0)
    layer, x = nn.Linear(256, 16, bias=False).half(), 60000 * torch.randn(1, 256).sign().half()
    options = {"grad_scaler": torch.amp.GradScaler("cpu", 4.0)} if scaler else {}
    if wrap == "ddp":
        compress(model := DistributedDataParallel(layer), codec, **options)
    else:
        compress_fsdp(model := fully_shard(layer), codec, **options)
    gradients = []
    for _ in range(4):
        model.zero_grad()
        model(x).backward(torch.ones(1, 16).half())
        gradient = layer.weight.grad
        gradients.append(gradient.full_tensor() if wrap == "fsdp" else gradient)
    gradients = torch.stack(gradients).float()
    assert gradients.isfinite().all() and (gradients.mean(0) * x.sign()).mean() > 30000


@pytest.mark.parametrize("scaler", [False, True])
@pytest.mark.parametrize(
    ("wrap", "codec"),
    [
        *[
            ("ddp", c)
            for c in (Exact(), Rotated(1), Balanced(), Recipe(Rotated(1), Exact()), LowRank(2))
        ],
        *[("fsdp", codec) for codec in (Rotated(1), Balanced(), OneBit())],
    ],
    ids=str,
)
def test_fp16_gradients_near_the_limit_stay_finite(wrap, codec, scaler):
    on_ranks(near_the_limit, 2, wrap, codec, scaler)


@pytest.mark.parametrize(
    "codec", [Rotated(1), Rotated(4), Balanced(), Float8(), QSGD(3), Halves()], ids=repr
)
def test_a_packet_of_finite_fp16_decodes_to_finite_fp16_and_an_inf_does_not(codec):
    x = 65504 * torch.randn(1024).sign().half()
    assert codec.decode(codec.encode(x)).isfinite().all()
    x[0] = torch.inf
    assert not codec.decode(codec.encode(x))[0].isfinite()


def beside_another_optimizer(_, other):
    model = Net()
    rest = [p for p in model.parameters() if p is not model.last.weight]
    optimizers = [sharded(rest, lr=1e-3)]
    if other == "sharded":
        optimizers.append(sharded([model.last.weight], lr=1e-3))
    elif other != "none":
        optimizers.append(torch.optim.SGD([model.last.weight], lr=1e-3))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(9):
            model.zero_grad()
            model(step).backward()
            if other == "averaged by hand":
                dist.all_reduce(model.last.weight.grad)
            for optimizer in optimizers:
                optimizer.step()
    return [str(warning.message) for warning in caught]


def test_parameters_that_drift_apart_are_named_once_on_every_rank():
    for [message] in on_ranks(beside_another_optimizer, 2, "plain"):
        assert "1 of the model's parameters, such as Net.last.weight" in message


@pytest.mark.parametrize("other", ["sharded", "averaged by hand", "none"])
def test_parameters_that_stay_equal_raise_no_alarm(other):
    assert on_ranks(beside_another_optimizer, 2, other) == [[], []]


def wrapped_midway(_):
    net = Net()
    optimizer = sharded(net.parameters())
    unrelated = DistributedDataParallel(Net())
    with mock.patch.object(gc, "get_objects", side_effect=AssertionError):
        for step in range(2):
            net(step).backward()
            optimizer.step()
        wrapper = DistributedDataParallel(net)
        with pytest.raises(RuntimeError, match="travel twice"):
            optimizer.step()
        del wrapper, unrelated
        optimizer.step()


def test_a_wrapper_is_noticed_in_the_next_step_with_no_search_of_all_objects():
    on_ranks(wrapped_midway, 2)


def scaled_run(unscales, **options):
    model, scaler = Net(), torch.amp.GradScaler("cpu", 256.0)
    if options:
        options["grad_scaler"] = scaler
    optimizer = sharded(model.parameters(), "SGD", codec=Exact(), **options)
    for step in range(3):
        optimizer.zero_grad()
        # The unused layer holds its bucket back until step().
        scaler.scale(model(step, uses_optional=False)).backward()
        if unscales:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    return weights_of(model)


def unscaling(_):
    expected = scaled_run(False)
    assert_equal(scaled_run(True), expected)
    assert_close(scaled_run(True, overlap=True), expected)


def test_gradients_that_a_scaler_unscales_before_they_leave_are_not_unscaled_twice():
    on_ranks(unscaling, 2)


def scaler_with_no_gradients(_):
    params, scaler = new_params(), torch.amp.GradScaler("cpu", 1.0)
    optimizer = sharded(params, "SGD", codec=Exact())
    loss = scaler.scale(params[0].sum())
    if dist.get_rank() == 0:
        loss.backward()
    scaler.step(optimizer)
    assert_close(params[0], new_params()[0] - 0.05)


def test_a_rank_with_no_gradients_steps_under_a_scaler():
    on_ranks(scaler_with_no_gradients, 2)


def test_after_an_error_in_the_owners_step_no_packet_is_taken_for_an_update():
    def run(comm):
        params = new_params()
        optimizer = sharded(params, torch.optim.SGD, codec=Exact(), process_group=comm)
        for param in params:
            param.grad = torch.ones_like(param)
        failing = mock.patch.object(torch.optim.SGD, "step", side_effect=MemoryError)
        with failing, pytest.raises(MemoryError):
            optimizer.step()
        optimizer.flush()
        assert_equal(params, new_params())
        for param in params:
            param.grad.fill_(2.0)
        optimizer.step()
        assert_close(params, [param - 0.2 for param in new_params()])

    on_threads(run, 1)


def with_an_ignored_parameter(_):
    model = nn.Sequential(nn.Identity(), nn.Linear(4, 4))
    model[0].elsewhere = nn.Parameter(torch.ones(3, device="meta"))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["0.elsewhere"])
    compress(wrapper := DistributedDataParallel(model), Exact())
    wrapper(torch.full((4,), float(dist.get_rank()))).sum().backward()
    assert_equal(model[1].weight.grad, torch.full((4, 4), 0.5))


def test_compress_leaves_alone_a_parameter_that_ddp_ignores():
    on_ranks(with_an_ignored_parameter, 2)
