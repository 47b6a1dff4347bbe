"""Runs one model plainly and under each of the four ways of saving memory."""

import contextlib
import copy
from unittest import mock

import torch
from torch import nn

from bench.memory.exactness import exact_copy
from scrimp import memory
from scrimp._planner import Effort
from scrimp.autograd import checkpoint
from scrimp.memory._saved import packing

SAVERS = ("fit", "offload", "compress", "checkpoint")
WIDTH = 32


class Block(nn.Linear):
    """`act(block, x)` is its forward, and `setup(block)` gives it what that needs."""

    def __init__(self, act, setup=None):
        super().__init__(WIDTH, WIDTH)
        self.act = act
        if setup is not None:
            setup(self)

    def linear(self, x):
        return super().forward(x)

    def forward(self, x):
        return self.act(self, x).sin().cos().sin()


def blocks(act, setup=None, depth=6):
    return nn.Sequential(*(Block(act, setup) for _ in range(depth)))


def caller(saver, model, directory, budget="60%"):
    """A function that calls the model under the saver, which is None for a plain run."""
    context = contextlib.nullcontext()
    if saver == "fit":
        memory.Plan(model, budget, effort=Effort.GRID)
    elif saver == "offload":
        context = memory.offload_activations(directory, max_in_flight=0)
    elif saver == "compress":
        context = memory.compress_activations(bits=8)

    def call(x):
        with context:
            return checkpoint(model, x, to=directory) if saver == "checkpoint" else model(x)

    return call


def two_steps(saver, model, directory, between=None, budget="60%"):
    """The gradients, buffers and random state after each. `between` runs before each backward."""
    model, results = copy.deepcopy(model), []
    call = caller(saver, model, directory, budget)
    torch.manual_seed(1)
    for x in torch.randn(2, 256, WIDTH):
        model.zero_grad(set_to_none=False)
        loss = (output := call(x.clone())).sum()
        if between is not None:
            between(model, output)
        loss.backward()
        gradients = torch.cat([param.grad.flatten() for param in model.parameters()])
        results.append((gradients, [b.clone() for b in model.buffers()], torch.get_rng_state()))
    return results


def assert_as_plain(saver, model, directory, between=None, budget="60%"):
    """Bit for bit. Compression makes exact copies here, so that its rounding hides nothing."""
    with mock.patch.object(packing, "quantize", exact_copy):
        results = [two_steps(each, model, directory, between, budget) for each in (saver, None)]
    torch.testing.assert_close(*results, rtol=0, atol=0)
