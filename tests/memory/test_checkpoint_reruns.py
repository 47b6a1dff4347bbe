"""A checkpoint's rerun starts where the forward did, and runs no further than it has to."""

import contextlib
import dataclasses
import random
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from scrimp import memory
from scrimp._torch_private import recording
from scrimp.autograd import checkpoint
from tests.memory.savers import WIDTH, assert_as_plain, blocks
from tests.support import cuda_stand_in
from tests.support.tensors import assert_equal

on_cpu_and_gpu = pytest.mark.parametrize("where", [contextlib.nullcontext, cuda_stand_in.use])


def with_state(block):
    block.register_buffer("table", torch.zeros(1, WIDTH))
    block.table.gain, block.is_ready, block.rows = 2.0, False, 1


def sets_itself_once(block, x):
    if not block.is_ready:
        block.table.copy_(x.detach().mean(0))
        block.is_ready = True
    return block.linear(x - block.table)


def grows_a_cache(block, x):
    if block.rows < len(x):
        block.rows, block.table = len(x), torch.arange(len(x))[:, None].cos()
    return block.linear(x * block.table)


@pytest.mark.parametrize("act", [sets_itself_once, grows_a_cache])
def test_flags_that_guard_a_buffer_are_rewound_with_it(act, tmp_path):
    assert_as_plain("checkpoint", blocks(act, with_state), tmp_path)


def test_a_buffers_copy_has_its_attributes(tmp_path):
    [block] = blocks(lambda block, x: block.linear(x * block.table.gain), with_state, depth=1)
    x = torch.randn(8, WIDTH)
    outputs = checkpoint(block, x, to=tmp_path), block(x)
    assert_equal(*(torch.autograd.grad(y.sum(), block.weight) for y in outputs))


def test_a_view_of_a_buffer_stays_one(tmp_path):
    def act(block, x):
        block.upper.add_(x.detach().mean(0)[WIDTH // 2 :])
        return block.linear(x - block.table)

    def gradient(call):
        torch.manual_seed(0)
        [block] = blocks(act, with_state, depth=1)
        block.upper = block.table[0, WIDTH // 2 :]
        return torch.autograd.grad(call(block, torch.randn(8, WIDTH)).sum(), block.weight)

    assert_equal(gradient(lambda *a: checkpoint(*a, to=tmp_path)), gradient(lambda f, x: f(x)))


def test_a_large_constant_buffer_is_not_copied(tmp_path):
    def setup(block):
        block.register_buffer("table", torch.ones(1 << 15, WIDTH))

    model = blocks(lambda block, x: block.linear(x + block.table[: len(x)]), setup, depth=1)
    with torch.profiler.profile(profile_memory=True) as profile:
        checkpoint(model, torch.randn(8, WIDTH), to=tmp_path).sum().backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 1 << 20


@on_cpu_and_gpu
def test_what_follows_the_last_saved_tensor_runs_once(where, tmp_path):
    layer, x, skips = nn.Linear(WIDTH, WIDTH), torch.randn(8, WIDTH).requires_grad_(), [1.0]
    with where():
        y = checkpoint(lambda: layer(x).tanh() + skips.pop() + random.random(), to=tmp_path)
        ours = torch.autograd.grad(y.sum(), layer.weight)
    assert_equal(ours, torch.autograd.grad(layer(x).tanh().sum(), layer.weight))


def fills_after_saving(x):
    return F.rrelu(x, training=True)


def writes_after_saving(x):
    z = (y := x + 1).sin()
    y.data.neg_().sub_(2)
    return z


@pytest.mark.parametrize(
    ("where", "function"),
    [
        (contextlib.nullcontext, fills_after_saving),
        (contextlib.nullcontext, writes_after_saving),
        (cuda_stand_in.use, fills_after_saving),
    ],
)
def test_a_rerun_goes_on_if_a_saved_tensor_is_written_later(where, function, tmp_path):
    def gradient(call):
        torch.manual_seed(0)
        weight = torch.randn(64, WIDTH, requires_grad=True)
        return torch.autograd.grad(call(lambda: function(weight)).sum(), weight)

    with where():
        ours = gradient(lambda f: checkpoint(f, to=tmp_path))
    assert_equal(ours, gradient(lambda f: f()))


@pytest.mark.parametrize("wrap", [dataclasses.make_dataclass("Out", ["y"]), types.SimpleNamespace])
def test_a_change_is_noticed_whatever_holds_the_results(wrap, tmp_path):
    layer, shift = nn.Linear(WIDTH, WIDTH), [1.0]
    out = checkpoint(lambda x: wrap(y=(layer(x) + shift[0]).tanh()), torch.ones(WIDTH), to=tmp_path)
    shift[0] = 2.0
    with pytest.raises(RuntimeError, match="got other results"):
        out.y.sum().backward()


def test_nothing_that_the_function_saved_outlives_it(tmp_path):
    layer, inner = nn.Linear(WIDTH, WIDTH), []

    def function(x):
        inner.append(weakref.ref((y := layer(x)).untyped_storage()))
        return y.sin().cos()

    loss = checkpoint(function, torch.randn(8, WIDTH), to=tmp_path).sum()
    assert inner[0]() is None
    loss.backward()
    assert inner[1]() is None


def test_one_context_may_serve_two_threads(tmp_path):
    context = memory.compress_activations(8)

    def leave():
        context.__exit__(None, None, None)
        return recording.innermost_saved_hooks()

    # The first to enter is also the first to leave.
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for thread in (first, second):
            thread.submit(context.__enter__).result()
        assert [thread.submit(leave).result() for thread in (first, second)] == [None, None]


def test_modules_that_a_forward_makes_do_not_keep_the_profile_function_on():
    profiles = []

    def act(block, x):
        y = nn.ReLU()(block.linear(x))
        profiles.append(sys.getprofile())
        return y

    model, context = blocks(act, depth=1), memory.compress_activations(8)
    for _ in range(2):
        with context:
            model(torch.randn(8, WIDTH))
    assert profiles[0] is not None and profiles[1] is None
