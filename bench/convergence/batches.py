"""A fixed small batch against AutoBatchSize, on Fashion-MNIST with four ranks."""

import sys

import torch
import torch.distributed as dist
from torch import Tensor, nn

import scrimp
from bench.convergence.images import load
from bench.convergence.runs import OnRanks, Result, Settings, result
from bench.models import perceptron
from bench.ranks import require_identical_replicas
from scrimp.distributed import AutoBatchSize, ShardedOptimizer

_FIXED = "fixed batch"
# How many times the fixed run's rows each run sees.
_LENGTHS = {_FIXED: 1.0, "AutoBatchSize": 1.0, "AutoBatchSize, 1.5x the rows": 1.5}
_ROWS, _STEPS, _RATE = 8, 3750, 0.01
_SEARCHES_AT = (0.02, 0.06, 0.12, 0.25, 0.5)
"""Shares of the run. The first steps bear the least, and change the most."""


def _train(device: torch.device, settings: Settings, name: str, seed: int) -> Result:
    """All runs take the rows in one order. The exchanges that trials take are counted."""
    torch.manual_seed(seed)
    images, labels = (t.to(device) for t in load(settings.fashion_mnist, "train"))
    model = perceptron((784, 256, 256, 10), nn.ReLU).to(device)
    optimizer = ShardedOptimizer(model.parameters(), scrimp.optim.SGD, lr=_RATE, momentum=0.9)
    auto = AutoBatchSize(model, optimizer, _ROWS)
    ranks, total = dist.get_world_size(), int((settings.steps or _STEPS) * _ROWS * _LENGTHS[name])
    epochs = [torch.randperm(len(images)) for _ in range(2 + total * ranks // len(images))]
    order = torch.cat(epochs)[dist.get_rank() :: ranks]

    def backward(rows: Tensor) -> Tensor:
        loss = nn.functional.cross_entropy(model(images[rows]), labels[rows])
        torch.autograd.backward(loss)
        return loss

    searches = [share * total for share in _SEARCHES_AT if name != _FIXED]
    seen, exchanges, losses, sizes = 0, 0, [], []
    while seen < total:
        optimizer.param_groups[0]["lr"] = _RATE * (1 - seen / total)
        if searches and seen >= searches[0]:
            sizes.append(auto.search(backward, order[seen : seen + auto.rows_needed]))
            exchanges += sum(trial.steps for trial in auto.trials)
            del searches[0]
        optimizer.zero_grad()
        losses.append(backward(order[seen : seen + auto.size]).item())
        optimizer.step()
        seen, exchanges = seen + auto.size, exchanges + 1
    require_identical_replicas(model)
    if sizes and dist.get_rank() == 0:
        print(f"rows a rank after each search: {sizes}", file=sys.stderr)
    images, labels = (t.to(device) for t in load(settings.fashion_mnist, "t10k"))
    with torch.no_grad():
        score = float(nn.functional.cross_entropy(model(images), labels))
    return result(score, optimizer.stats()["bytes_sent"], losses, exchanges)


SUITES = {"batch-size": OnRanks(_train, _LENGTHS)}
