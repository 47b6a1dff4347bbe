import copy
import gc

import pytest
import torch
from torch import nn

from tests.optim.helpers import FULL, ours
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal


def new_model(device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 20), nn.Tanh(), nn.Linear(20, 20), nn.Linear(20, 3))
    model[2].weight = model[0].weight
    return model.to(device)


def backward(model):
    model(torch.randn(4, 20).to(next(model.parameters()).device)).square().mean().backward()


@pytest.mark.parametrize("name", FULL)
def test_it_gives_the_bits_of_a_step_after_the_backward(device, name):
    def run(early):
        model = new_model(device)
        model[3].bias.requires_grad_(False)
        optimizer = ours(name, model.parameters(), step_in_backward=early, state_bits=8)
        for step in range(4):
            with optimizer.accumulate():
                backward(model)
            backward(model)
            assert (model[0].weight.grad is None) == early
            optimizer.step()
            optimizer.zero_grad()
            optimizer.load_state_dict(optimizer.state_dict())
            optimizer.param_groups[0]["lr"] /= 2
            model[3].bias.requires_grad_(step > 0)
        return list(model.parameters())

    assert_equal(run(True), run(False))


def test_each_gradient_is_gone_before_the_next_layers_is_made():
    model, alive = new_model(), []
    optimizer = ours("SGD", model.parameters(), step_in_backward=True)
    model[0].bias.register_hook(lambda _: alive.append(model[3].weight.grad))
    backward(model)
    assert alive == [None] and len(optimizer.state) == 5


def test_an_unannounced_second_backward_raises_and_moves_nothing():
    model = new_model()
    optimizer = ours("SGD", model.parameters(), step_in_backward=True)
    backward(model)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="second gradient before step"):
        backward(model)
    assert_equal(model.state_dict(), before)
    del optimizer


def test_closures_scalers_and_edits_are_refused():
    model = new_model()
    optimizer = ours("SGD", model.parameters(), step_in_backward=True)
    with pytest.raises(RuntimeError, match="closure"):
        optimizer.step(lambda: backward(model))
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.ones(20)).sum()).backward()
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(optimizer)

    model = new_model()
    optimizer = ours("SGD", model.parameters(), step_in_backward=True)
    backward(model)
    model[3].bias.grad = torch.ones(3)
    with pytest.raises(RuntimeError, match="was given a gradient after"):
        optimizer.step()


def test_a_copy_keeps_its_hooks_and_a_dropped_optimizer_loses_them():
    model = new_model()
    optimizer = ours("SGD", model.parameters(), step_in_backward=True)
    twin, twins_optimizer = copy.deepcopy((model, optimizer))
    del optimizer
    gc.collect()
    backward(model)
    backward(twin)
    assert_equal(model.state_dict(), new_model().state_dict())
    assert twin[3].weight.grad is None and len(twins_optimizer.state) == 5


def under_ddp(device):
    model = new_model()
    optimizer = ours("SGD", model.parameters(), step_in_backward=True)
    wrapped = nn.parallel.DistributedDataParallel(model)
    with pytest.raises(RuntimeError, match="before DistributedDataParallel has averaged"):
        backward(wrapped)
    assert not optimizer.state
    return model.state_dict()


def test_ddp_is_refused_before_a_weight_moves():
    assert_equal(on_ranks(under_ddp, 2), [new_model().state_dict()] * 2)


@pytest.mark.parametrize("early", [False, True])
def test_a_new_optimizer_takes_over_from_one_that_is_still_alive(early):
    model = new_model()
    old = ours("SGD", model.parameters(), step_in_backward=True)
    new = ours("SGD", model.parameters(), lr=0.0, step_in_backward=early)
    for _ in range(2):
        backward(model)
        new.step()
    assert not old.state and len(new.state) == 5
    assert_equal(model.state_dict(), new_model().state_dict())
