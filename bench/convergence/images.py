"""Fashion-MNIST on four ranks."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import scrimp
from bench.convergence.runs import OnRanks, Result, Settings, result
from bench.data import load_fashion_mnist
from bench.models import convolutional, perceptron, warm_up_and_decay
from bench.ranks import require_identical_replicas
from scrimp.codecs import Exact, OneBit
from scrimp.distributed import Recipe, ShardedOptimizer

# As the paper has it: the same rows, in twice the steps.
_HALVES = "double buffer, half batches"
_EXCHANGES: dict[str, dict[str, Any]] = {
    "Exact": {"codec": Exact()},
    "default": {},
    "default, double buffer": {"double_buffer": True},
    _HALVES: {"double_buffer": True},
    "OneBit": {"codec": OneBit()},
    "OneBit, no residual": {"codec": OneBit(), "error_feedback": False},
}
_HIGH_MOMENTUM: dict[str, dict[str, Any]] = {
    "Exact": {"codec": Exact()},
    "OneBit": {"codec": OneBit()},
    "OneBit up only": {"codec": Recipe(OneBit(), Exact())},
    "OneBit down only": {"codec": Recipe(Exact(), OneBit())},
    "default": {},
}
load = functools.cache(load_fashion_mnist)


def _train_mlp(device: torch.device, settings: Settings, name: str, seed: int) -> Result:
    torch.manual_seed(seed)
    model = perceptron((784, 256, 256, 10), nn.ReLU).to(device)
    optimizer = ShardedOptimizer(
        model.parameters(), scrimp.optim.Adagrad, lr=0.006, momentum=0.5, **_EXCHANGES[name]
    )
    parts = 2 if name == _HALVES else 1
    return _train(model, optimizer, settings, device, rows=64 // parts, parts=parts)


def _train_with_high_momentum(
    device: torch.device, settings: Settings, name: str, seed: int
) -> Result:
    torch.manual_seed(seed)
    model = perceptron((784, 256, 256, 10), nn.ReLU).to(device)
    optimizer = ShardedOptimizer(
        model.parameters(), scrimp.optim.Adagrad, lr=0.002, momentum=0.9, **_HIGH_MOMENTUM[name]
    )
    return _train(model, optimizer, settings, device, rows=64)


def _train_convnet(device: torch.device, settings: Settings, name: str, seed: int) -> Result:
    torch.manual_seed(seed)
    model = convolutional().to(device)
    optimizer = ShardedOptimizer(
        model.parameters(), scrimp.optim.SGD, lr=0.05, momentum=0.9, **_EXCHANGES[name]
    )
    return _train(model, optimizer, settings, device, rows=32)


def _train(
    model: nn.Module,
    optimizer: ShardedOptimizer,
    settings: Settings,
    device: torch.device,
    rows: int,
    parts: int = 1,
) -> Result:
    images, labels = (t.to(device) for t in load(settings.fashion_mnist, "train"))
    steps, losses = (settings.steps or 1000) * parts, []
    schedule = warm_up_and_decay(optimizer, steps)
    for _ in range(steps):
        chosen = torch.randint(len(images), (dist.get_world_size(), rows))[dist.get_rank()]
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[chosen]), labels[chosen])
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    optimizer.flush()
    require_identical_replicas(model)
    images, labels = (t.to(device) for t in load(settings.fashion_mnist, "t10k"))
    with torch.no_grad():
        guesses = torch.cat([model(part).argmax(1) for part in images.split(500)])
    return result(
        100 * float((guesses == labels).float().mean()), optimizer.stats()["bytes_sent"], losses
    )


SUITES = {
    "mlp": OnRanks(_train_mlp, _EXCHANGES),
    "mlp-momentum": OnRanks(_train_with_high_momentum, _HIGH_MOMENTUM),
    "convnet": OnRanks(_train_convnet, ("Exact", "default")),
}
