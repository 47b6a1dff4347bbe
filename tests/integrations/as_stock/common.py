"""What the checks of all three trainers share."""

from functools import partial

import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.data import DataLoader

import scrimp
from scrimp import integrations
from scrimp.codecs import Exact
from scrimp.distributed import ShardedOptimizer
from tests.support.tensors import assert_equal

ADVICE = "python -m scrimp.integrations CHECKPOINT NEW_CHECKPOINT"
assert_near = partial(assert_close, rtol=1e-4, atol=1e-6)


class Stop(Exception):
    pass


def sgd(params, is_ours, **options):
    if is_ours:
        return ShardedOptimizer(params, scrimp.optim.SGD, codec=Exact(), lr=0.1, **options)
    return torch.optim.SGD(params, lr=0.1)


def adamw(params, is_ours, **options):
    settings = {"lr": 0.01, "eps": 1e-3}
    if is_ours:
        return ShardedOptimizer(params, scrimp.optim.AdamW, codec=Exact(), **settings, **options)
    return torch.optim.AdamW(params, **settings)


def weights_of(model):
    return [param.detach().clone() for param in model.parameters()]


def assert_nothing_in_flight(model, optimizer, seen=None):
    seen = seen or weights_of(model)
    optimizer.flush()
    assert_equal(weights_of(model), seen)


def export_on_the_first_rank(source, destination):
    dist.barrier()
    if dist.get_rank() == 0:
        integrations.export_checkpoint(source, destination)
    dist.barrier()
    return str(destination)


def images():
    return DataLoader(torch.randn(16, 1, 4, 4, generator=torch.Generator().manual_seed(1)), 2)
