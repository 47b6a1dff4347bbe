"""A small training run, and the same on all ranks at once in plain torch."""

import torch
import torch.distributed as dist
from torch import nn

import scrimp
from scrimp.distributed import LocalSteps
from tests.support.tensors import assert_equal


def network(seed=0):
    generator = torch.Generator().manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(24, 70), nn.Tanh(), nn.Linear(70, 33), nn.Tanh(), nn.Linear(33, 1)
    )
    for param in model.parameters():
        param.data.normal_(std=0.2, generator=generator)
    return model


def loss_of(model, step, rank):
    x = torch.randn(32, 24, generator=torch.Generator().manual_seed(1000 * step + rank))
    x = x.to((first := next(model.parameters())).device, first.dtype)
    return (model(x)[:, 0] - x[:, 0] * x[:, 1].tanh() - x[:, 2]).square().mean()


def train(model, optimizer, steps, rank=None):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        losses.append(loss_of(model, step, dist.get_rank() if rank is None else rank))
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]


def start(every=4, seed=0, **options):
    model = network(seed)
    return model, LocalSteps(scrimp.optim.AdamW(model.parameters(), lr=0.01), every, **options)


def weights(model):
    params = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return [param.detach().clone() for param in params]


def assert_all_equal(values):
    for value in values[1:]:
        assert_equal(value, values[0])


def simulate(everies, rounds, lr=1.0, momentum=0.5, inner=torch.optim.AdamW, sites=None):
    """DiLoCo with exact deltas. A site's loss is the mean over the ranks that `sites` lists."""
    sites = sites or [[rank] for rank in range(len(everies))]
    anchor, models = network(), [network() for _ in everies]
    optimizers = [inner(model.parameters(), lr=0.01) for model in models]
    outer = torch.optim.SGD(anchor.parameters(), lr, momentum, nesterov=momentum > 0)
    works = [every * len(ranks) for every, ranks in zip(everies, sites, strict=True)]
    for number in range(rounds):
        for model, optimizer, every, ranks in zip(models, optimizers, everies, sites, strict=True):
            model.load_state_dict(anchor.state_dict())
            for step in range(number * every, (number + 1) * every):
                optimizer.zero_grad()
                (sum(loss_of(model, step, rank) for rank in ranks) / len(ranks)).backward()
                optimizer.step()
        for shared, *own in zip(anchor.parameters(), *map(weights, models), strict=True):
            moved = (work * (shared.detach() - w) for work, w in zip(works, own, strict=True))
            shared.grad = sum(moved) / sum(works)
        outer.step()
    return weights(anchor)
