"""`KFAC` beside tuned SGD and Adam on Fashion-MNIST: steps to a given loss, time and bytes."""

import argparse
import math
import time
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from bench.data import FASHION_MNIST, load_fashion_mnist
from bench.figures import spread
from bench.ranks import on_ranks, require_identical_replicas
from scrimp.autograd import odeint
from scrimp.bench.report import Row
from scrimp.optim import KFAC

_BATCH, _JUDGED, _JUDGE_EVERY, _MOST_STEPS = 128, 2000, 20, 3000
# The rates are chosen on a seed that is not among those reported.
_TUNING_SEED = 1000


class _Flow(nn.Module):
    """A neural ODE, whose two layers are called eight times in a forward."""

    def __init__(self) -> None:
        super().__init__()
        self.field = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32))

    def forward(self, y: Tensor) -> Tensor:
        ys = odeint(lambda _, y: self.field(y), y, [0, 1], method="midpoint", step_size=0.25)
        end: Tensor = ys[-1]
        return end


def _convolutional() -> nn.Module:
    first, second = nn.Conv2d(1, 8, 5, 2), nn.Conv2d(8, 16, 3, 2)
    head = nn.Flatten(), nn.Linear(400, 64), nn.ReLU(), nn.Linear(64, 10)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), *head)


def _flowing() -> nn.Module:
    stem = nn.AvgPool2d(2), nn.Flatten(), nn.Linear(196, 32)
    return nn.Sequential(*stem, _Flow(), nn.Linear(32, 10))


def _sgd(model: nn.Module, lr: float) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr, 0.9, fused=True)


# Each is a model, and the training loss that it has to reach.
TASKS = {"convolutional": (_convolutional, 0.33), "neural ODE": (_flowing, 0.38)}
# Each is an optimizer with its defaults, and the middle of the rates that it tries.
OPTIMIZERS: dict[str, tuple[Callable[..., torch.optim.Optimizer], float]] = {
    "SGD": (_sgd, 0.04),
    "Adam": (lambda model, lr: torch.optim.Adam(model.parameters(), lr, fused=True), 0.008),
    "KFAC": (lambda model, lr: KFAC(model, _sgd(model, lr)), 0.005),
    "KFAC as SNOpt": (
        lambda model, lr: KFAC(model, _sgd(model, lr), every=100, curvature_decay=0.75),
        0.005,
    ),
}
_MULTIPLES = 1, 1 / 2, 2, 1 / 4, 4, 1 / 8


class Result(NamedTuple):
    steps: float
    """Infinite if the loss was not reached."""
    seconds: float
    state_bytes: int
    broadcast_bytes: float
    """From this rank, in a step."""


@cache
def _data(part: str) -> tuple[Tensor, Tensor]:
    images, labels = load_fashion_mnist(FASHION_MNIST, part)
    return images.view(-1, 1, 28, 28), labels


def train(task: str, name: str, lr: float, seed: int, most_steps: int, quick: bool) -> Result:
    """Steps until the loss on some fixed training images is reached. Judging is not timed."""
    torch.manual_seed(seed)
    (build, target), (images, labels) = TASKS[task], _data("t10k" if quick else "train")
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    model = build()
    caller = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    optimizer, spent, reached = OPTIMIZERS[name][0](caller, lr), 0.0, math.inf
    for step in range(1, most_steps + 1):
        batch = torch.randint(len(images), (_BATCH,))[rank::ranks]
        x, y, start = images[batch], labels[batch], time.perf_counter()
        optimizer.zero_grad()
        cross_entropy(caller(x), y).backward()
        optimizer.step()
        spent += time.perf_counter() - start
        if step % _JUDGE_EVERY == 0:
            with torch.no_grad():
                loss = cross_entropy(model(images[:_JUDGED]), labels[:_JUDGED])
            if not target < loss < 10:
                reached = step if loss <= target else math.inf
                break
    if ranks > 1:
        require_identical_replicas(model)
    stats = optimizer.stats() if isinstance(optimizer, KFAC) else {}
    own = sum(tensor.nbytes for state in optimizer.state.values() for tensor in state.values())
    sent = stats.get("bytes_sent", 0) / step
    return Result(reached, spent, own + stats.get("state_bytes", 0), sent)


def tuned_rate(task: str, name: str) -> float:
    """The rate that takes the fewest steps. A run stops once it cannot win."""
    steps: dict[float, float] = {}
    for lr in (OPTIMIZERS[name][1] * multiple for multiple in _MULTIPLES):
        most_steps = int(min([_MOST_STEPS, *steps.values()]))
        steps[lr] = train(task, name, lr, _TUNING_SEED, most_steps, False).steps
    return min(steps, key=steps.__getitem__)


def _row(task: str, name: str, lr: float, results: list[Result]) -> dict[str, str | float]:
    steps, state = spread([each.steps for each in results], 0), results[0].state_bytes / 1e3
    return {"task": task, "optimizer": name, "lr": lr, "steps": steps, "state kB": state}


def alone(task: str, name: str, lr: float, seeds: int, quick: bool) -> Row:
    most_steps = 2 if quick else _MOST_STEPS
    results = [train(task, name, lr, seed, most_steps, quick) for seed in range(seeds)]
    return _row(task, name, lr, results) | {"seconds": spread([each.seconds for each in results])}


def on_a_rank(_: torch.device, task: str, lr: float, seeds: int) -> Row:
    """DP-KFAC, at the same batch in all. The bytes are means over the ranks."""
    run = partial(train, task, "KFAC", lr, most_steps=_MOST_STEPS, quick=False)
    results, ranks = [run(seed) for seed in range(seeds)], dist.get_world_size()
    totals = torch.tensor([results[0].state_bytes, results[0].broadcast_bytes])
    dist.all_reduce(totals)
    state, broadcast = (totals / ranks / 1e3).tolist()
    # A ring all-reduce sends this share of the gradient twice.
    reduced = 2 * (ranks - 1) / ranks * sum(p.nbytes for p in TASKS[task][0]().parameters()) / 1e3
    sizes = {"state kB": state, "DDP's kB a step": reduced, "broadcast kB a step": broadcast}
    return _row(task, f"KFAC on {ranks} ranks", lr, results) | sizes


def run(arguments: argparse.Namespace) -> list[Row]:
    rows, quick = [], arguments.quick
    for task in TASKS:
        rates = {name: 0.01 if quick else tuned_rate(task, name) for name in OPTIMIZERS}
        rows += [alone(task, name, lr, arguments.seeds, quick) for name, lr in rates.items()]
        if not quick:
            rows.append(
                on_ranks(on_a_rank, 2, arguments.device, task, rates["KFAC"], arguments.seeds)
            )
    return rows
