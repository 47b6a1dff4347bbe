"""A KeyboardInterrupt at any point leaves torch as it was."""

import gc
import os
import random
import sys

import pytest
import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.overrides import _get_current_function_mode
from torch.utils._python_dispatch import _get_current_dispatch_mode, is_in_torch_dispatch_mode

import scrimp
from scrimp import memory
from scrimp._planner import Effort
from tests.memory.savers import WIDTH, blocks, caller
from tests.support.tensors import assert_equal

POINTS = int(os.environ.get("SCRIMP_TEST_INTERRUPTS", "24"))
_PACKAGE = os.path.dirname(scrimp.__file__)


def state_of_torch():
    node = torch.ones(1, requires_grad=True).exp().grad_fn  # Its saved tensor does not hold it.
    return {
        "gradients": torch.is_grad_enabled(),
        "dispatch mode": (_get_current_dispatch_mode(), is_in_torch_dispatch_mode()),
        "function mode": _get_current_function_mode(),
        "hooks": node._raw_saved_result.unpack_hook,
        "module hooks": [*modules._global_forward_hooks, *modules._global_forward_pre_hooks],
        "profiler": torch.autograd._profiler_enabled(),
    }


def interrupted(work, at):
    """Raises at that event in scrimp's code, of those where Python looks for signals.

    Returns how many it has seen. Python may also interrupt a `with` block's `__exit__` before that
    has run a line, which no context manager survives, so those points are left out.
    """
    count = 0

    def on_event(frame, event, _):
        nonlocal count
        code = frame.f_code
        if event in ("call", "c_return") and code.co_filename.startswith(_PACKAGE):
            if event == "call" and code.co_name == "__exit__":
                return
            count += 1
            if count == at:
                raise KeyboardInterrupt

    try:
        sys.setprofile(on_event)
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return count


def _dropping(block, x):
    return nn.functional.dropout(block.linear(x), 0.1) + block.norm(x)


def _with_norm(block):
    block.norm = nn.BatchNorm1d(WIDTH)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "saver", ["first step", "fit", "block", "offload", "compress", "checkpoint"]
)
def test_an_interrupt_leaves_torch_as_it_was(saver, tmp_path):
    model, x = blocks(_dropping, _with_norm, depth=2), torch.randn(256, WIDTH)
    before, buffers = state_of_torch(), list(model.buffers())
    if saver in ("first step", "block"):
        plan, call = memory.Plan(model, "70%", effort=Effort.GRID), model
    else:
        call = caller(saver, model, tmp_path, "70%")

    def step():
        torch.manual_seed(1)
        if saver == "block":
            with plan.step():
                loss = call(x).sum()
        else:
            if saver == "first step":
                plan._cache._entries.clear()
            loss = call(x).sum()
        return torch.autograd.grad(loss, model[0].weight)

    step(), step()
    expected, total = step(), interrupted(step, -1)
    # Hooks and modes go on near the start, and come off near the middle.
    choose = random.Random(0)
    for at in [
        *choose.sample(range(1, 80), min(POINTS // 3, 79)),
        *choose.sample(range(total), min(POINTS, total)),
    ]:
        interrupted(step, at)
        if state_of_torch() != before:
            gc.collect()
        assert state_of_torch() == before, at
        assert all(map(torch.Tensor.is_set_to, model.buffers(), buffers)), at
        step()
    if saver != "compress":
        assert_equal(step(), expected)


def test_an_interrupt_that_a_shell_keeps_is_cleared_by_the_next_saved_tensor(monkeypatch):
    def interrupt(block, x):
        raise KeyboardInterrupt

    before, model = state_of_torch(), blocks(interrupt)
    memory.fit(model, "50%")
    with pytest.raises(KeyboardInterrupt) as raised:
        model(torch.ones(WIDTH))
    monkeypatch.setattr(sys, "last_value", raised.value, raising=False)
    torch.ones(1, requires_grad=True).sin()
    assert state_of_torch() == before
