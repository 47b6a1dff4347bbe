"""`AuxNet`, `LiftedBregman` and `Multilevel` on Fashion-MNIST, beside backpropagation with Adam.

Each method and its rival train one network from the same weights, until their matrix products have
done the same arithmetic. The score is that of the ordinary chained network on the test set.
"""

import argparse
import copy
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, cross_entropy
from torch.utils.flop_counter import FlopCounterMode

from bench.data import FASHION_MNIST, load_fashion_mnist
from bench.figures import spread
from bench.models import perceptron
from scrimp.bench.report import Row
from scrimp.methods import AuxNet, LiftedBregman, Multilevel

Data = tuple[Tensor, Tensor]
Step = Callable[[Tensor, Tensor, float], None]
"""Takes a batch, its labels, and the share of the run that is over."""
Trainer = Callable[[Data, float], float]
"""Takes the training set and a budget of operations, and returns how many it spent."""

_BATCH = 128


@cache
def fashion(quick: bool) -> tuple[Data, Data]:
    """The training set and the test set."""
    images, labels = load_fashion_mnist(FASHION_MNIST, "t10k")
    if quick:
        return (images[:64], labels[:64]), (images[-64:], labels[-64:])
    return load_fashion_mnist(FASHION_MNIST, "train"), (images, labels)


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    guesses = torch.cat([model.eval()(part).argmax(1) for part in images.split(250)])
    return 100 * float((guesses == labels).float().mean())


def learner(model: Any, lr: float) -> Step:
    """Adam, with a rate that falls to zero, on the model's own `backward` or else on autograd's."""
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step(x: Tensor, target: Tensor, progress: float) -> None:
        optimizer.param_groups[0]["lr"] = lr * (1 - progress)
        optimizer.zero_grad()
        if hasattr(model, "backward"):
            model.backward(x, target)
        else:
            cross_entropy(model(x), target).backward()
        optimizer.step()

    return step


def _in_batches(step: Step) -> Trainer:
    def train(data: Data, budget: float) -> float:
        def take(progress: float) -> None:
            rows = torch.randint(len(data[0]), (_BATCH,))
            step(data[0][rows], data[1][rows], progress)

        with FlopCounterMode(display=False) as counter:
            take(0)
        steps = max(1, int(budget / counter.get_total_flops()))
        for number in range(1, steps):
            take(number / steps)
        return float(steps * counter.get_total_flops())

    return train


class _Residual(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.branch = perceptron((width, hidden, width), nn.ReLU)

    def forward(self, x: Tensor) -> Any:
        return x + self.branch(x)


def _auxnet(lr: float, **options: Any) -> tuple[nn.Module, Trainer]:
    """Three stages, each of two residual blocks. With no options, it is the plain network."""
    stages = [nn.Sequential(_Residual(128, 128), _Residual(128, 128)) for _ in range(3)]
    stages[0].insert(0, nn.Linear(784, 128))
    stages[-1].append(nn.Linear(128, 10))
    guessers = [perceptron((784, 32, 128), nn.ReLU), _Residual(128, 32)]
    model = (
        AuxNet(stages, guessers, cross_entropy, **options) if options else nn.Sequential(*stages)
    )
    return model, _in_batches(learner(model, lr))


def _lifted(lr: float, iterations: int | None = None) -> tuple[nn.Module, Trainer]:
    """A perceptron with two hidden layers. With no iterations, Adam trains it."""
    plain = perceptron((784, 128, 64, 10), nn.ReLU)
    if iterations is None:
        return plain, _in_batches(learner(plain, lr))
    model = LiftedBregman(plain.append(nn.Softmax(1)), iterations=iterations)

    def step(x: Tensor, target: Tensor, progress: float) -> None:
        model.lr = lr * (1 - progress)
        model.step(x, target)

    return model, _in_batches(step)


class _Halved(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return avg_pool2d(x.view(-1, 28, 28), 2).flatten(1)


def _multilevel(lr: float | None = None, **options: Any) -> tuple[nn.Module, Trainer]:
    """Sixteen residual blocks that start alike, on halved images. With a rate, Adam trains it."""
    block = nn.Sequential(nn.Linear(32, 32), nn.Tanh())
    first, blocks = nn.Sequential(_Halved(), nn.Linear(196, 32)), map(copy.deepcopy, [block] * 16)
    model = Multilevel(first, blocks, nn.Linear(32, 10), cross_entropy, step_size=0.25, **options)
    if lr is not None:
        return model, _in_batches(learner(model, lr))
    spent = 0

    def count(layer: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        """The work of a cycle varies, so each product is counted, with those of its backward."""
        nonlocal spent
        products = 1 + output.requires_grad + inputs[0].requires_grad
        spent += 2 * products * len(output) * layer.weight.numel()

    def train(data: Data, budget: float) -> float:
        layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
        hooks = [layer.register_forward_hook(count) for layer in layers]
        while spent < budget:
            model.epoch(*data)
        for hook in hooks:
            hook.remove()
        return spent

    return model, train


_AUGMENTED: dict[str, Any] = {"penalty": 10, "rounds": 3, "input_lr": 0.5, "augmented": True}
# Each has its training images, its operations and its contenders. Their rates and penalties were
# chosen on another seed, by the accuracy on training images that were held out.
TASKS: dict[str, tuple[int, float, dict[str, Callable[[], tuple[nn.Module, Trainer]]]]] = {
    "three stages": (
        60_000,
        2e11,
        {
            "Adam": partial(_auxnet, 3e-3),
            "AuxNet": partial(_auxnet, 3e-3, penalty=0.1),
            "AuxNet, augmented": partial(_auxnet, 3e-3, **_AUGMENTED),
        },
    ),
    "perceptron": (
        60_000,
        2e11,
        {"Adam": partial(_lifted, 3e-3), "LiftedBregman": partial(_lifted, 10, 15)},
    ),
    "16 blocks": (
        10_000,
        6e10,
        {
            "Adam": partial(_multilevel, 3e-3),
            "Multilevel, 1 level": partial(_multilevel, levels=1),
            "Multilevel, 3 levels": partial(_multilevel, levels=3),
        },
    ),
}


def compare(task: str, name: str, seeds: int, quick: bool) -> Row:
    (count, budget, contenders), ((images, labels), test) = TASKS[task], fashion(quick)
    runs = []
    for seed in range(seeds):
        torch.manual_seed(seed)
        model, train = contenders[name]()
        start = time.process_time()
        spent = train((images[:count], labels[:count]), 1 if quick else budget)
        runs.append((time.process_time() - start, spent / 1e9, accuracy(model, *test)))
    times, work, scores = zip(*runs, strict=True)
    row = {"task": f"{task}, {name}", "accuracy": spread(scores)}
    return {**row, "GFLOP": spread(work, 0), "core seconds": spread(times, 1)}


def run(arguments: argparse.Namespace) -> list[Row]:
    pairs = [(task, name) for task, (*_, contenders) in TASKS.items() for name in contenders]
    return [compare(*pair, arguments.seeds, arguments.quick) for pair in pairs]
