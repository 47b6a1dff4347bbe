"""What a percentage is a share of, and which gradients a budget is charged for."""

import contextlib
import copy
import re

import pytest
import torch
from torch import nn

import scrimp
from scrimp import memory
from tests.memory.fit import zoo
from tests.memory.fit.helpers import (
    TOLERANCE,
    Case,
    assert_exact,
    assert_identical,
    plain_peak,
    profiled_peak,
    totals,
)


def _encoder_on(lengths):
    batches = [torch.randn(8, length, 32) for length in lengths]
    return Case(zoo.encoder().model, lambda model, number: model(batches[number]))


@pytest.mark.filterwarnings("error:this step could not be foreseen")
def test_a_shorter_batch_never_lowers_the_limit():
    case = _encoder_on([64, 48, 1, 1])
    plain = plain_peak(case)
    plan = assert_exact(case, "40%", steps=4)
    assert plan._limit.nbytes == pytest.approx(0.4 * plain, rel=0.03)
    assert profiled_peak(lambda: case.step(number=2)) < 0.1 * plain
    assert 0.35 * plain < profiled_peak(lambda: case.step(number=1)) <= TOLERANCE * 0.4 * plain
    assert "the budget is 40% of" in plan.report() and "checkpointing" not in plan.report()


def test_a_longer_batch_raises_the_limit():
    case = _encoder_on([32, 96])
    case.step()
    plain = profiled_peak(lambda: case.step(number=1))
    assert_exact(case, "40%", steps=2)
    assert 0.35 * plain < profiled_peak(lambda: case.step(number=1)) <= TOLERANCE * 0.4 * plain


@pytest.mark.parametrize("name", ["own_checkpoints", "reentrant_checkpoints"])
def test_a_share_of_a_checkpointed_peak_is_called_that(name):
    case = zoo.CASES[name]()
    plan = assert_exact(case, "70%", steps=2)
    assert "70% of" in plan.report() and "with the model's own checkpointing on" in plan.report()
    memory.fit(case.model, "2%")
    with pytest.raises(memory.BudgetError, match=r"2% of .*own checkpointing on.*turn .* off"):
        case.step()


@pytest.mark.parametrize("name", ["chain", "u_net"])
def test_a_refusal_names_a_share_that_can_be_met(name):
    torch.manual_seed(0)
    case = zoo.CASES[name]()
    memory.fit(case.model, "2%")
    with pytest.raises(memory.BudgetError) as refusal:
        case.step()
    share = int(re.search(r'Raise the share to "(\d+)%"', str(refusal.value))[1])
    assert 2 < share < 100
    memory.fit(case.model, f"{share}%")
    for number in range(3):
        case.step(number=number)


def _wide():
    """4 MiB of gradients, and 2 MiB of activations."""
    model = zoo.Repeated(lambda x, layer: layer(x).tanh().sin(), 16, 256)
    return zoo.on_rows(model, shape=(64, 256))


def _ours(model):
    return scrimp.optim.SGD(model.parameters(), lr=0.1, step_in_backward=True).step


def _by_hand(model):
    def step(param):
        param.detach().sub_(param.grad, alpha=0.1)
        param.grad = None

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(step)
    return lambda: None


@pytest.mark.filterwarnings("error:this step could not be foreseen")
@pytest.mark.parametrize("attach", [_ours, _by_hand])
def test_gradients_that_the_backward_frees_are_not_charged(attach):
    case, budget = _wide(), 3 << 19
    twin = copy.deepcopy(case.model)
    finishers = {model: attach(model) for model in (case.model, twin)}
    plan = memory.fit(case.model, budget)
    for model in (case.model, twin) * 3:
        case.step(model)
        finishers[model]()
    assert_identical(case.model.state_dict(), twin.state_dict())
    assert totals(plan)["recomputed"] != "-" and profiled_peak(case.step) <= TOLERANCE * budget


def test_a_hook_that_keeps_its_gradient_is_found_out():
    case = _wide()
    for param in case.model.parameters():
        param.register_post_accumulate_grad_hook(lambda _: None)
    memory.fit(case.model, 3 << 19)
    with pytest.warns(UserWarning, match="counted on a hook"):
        case.step()
    assert all(len(param._post_accumulate_grad_hooks) == 1 for param in case.model.parameters())
    case.model.zero_grad()
    with pytest.raises(memory.BudgetError, match="for gradients"):
        case.step()


@pytest.mark.parametrize("is_forward_inside", [False, True])
def test_gradients_that_accumulate_are_charged(is_forward_inside):
    case = _wide()
    optimizer = scrimp.optim.SGD(case.model.parameters(), lr=0.1, step_in_backward=True)
    memory.fit(case.model, 3 << 19)
    for _ in range(2):
        case.step()
        optimizer.step()
    with pytest.raises(memory.BudgetError, match="for gradients"), contextlib.ExitStack() as stack:
        if is_forward_inside:
            stack.enter_context(optimizer.accumulate())
        loss = case.loss(case.model, 0)
        with optimizer.accumulate():
            loss.backward()


def test_the_gradients_of_another_optimizer_are_charged():
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8)))
    optimizer = scrimp.optim.SGD(model[:2].parameters(), lr=0.1, step_in_backward=True)
    memory.fit(model, 1 << 20)
    with pytest.raises(memory.BudgetError, match="for gradients"):
        model(torch.randn(4, 256)).sum().backward()
    optimizer.step()
