"""`fixed_point`'s gradients in an equilibrium model of Fashion-MNIST: angle, time and memory."""

import argparse
import statistics
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear
from torch.nn.utils.parametrizations import spectral_norm

from bench.data import FASHION_MNIST, load_fashion_mnist
from bench.figures import spread
from bench.memory.peak import Baseline
from scrimp.autograd import fixed_point
from scrimp.bench.report import Row
from scrimp.bench.timing import interleaved_times, seconds

_CPU = torch.device("cpu")
_KINDS = "spectral norm", "orthogonal"
_GRADIENTS = "exact", "unroll", "neumann"
_WIDTH, _CONTRACTION, _BATCH, _STEPS = 256, 0.9, 128, 468
_MEASURED_BATCH, _TOLERANCES = 2048, (1e-2, 1e-4, 1e-6)
Data = tuple[Tensor, Tensor]


class Equilibrium(nn.Module):
    """Classifies by the z with z = relu(0.9 Wz + Ux + b), where W's norm is held at 1.

    An orthogonal W has that gain in every direction, so its iterations settle more slowly.
    """

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind, self.recurrent = kind, nn.Linear(_WIDTH, _WIDTH, bias=False)
        if kind == "orthogonal":
            nn.init.orthogonal_(self.recurrent.weight)
        else:
            spectral_norm(self.recurrent)
        self.input, self.head = nn.Linear(28 * 28, _WIDTH), nn.Linear(_WIDTH, 10)
        self.calls = 0

    def forward(self, x: Tensor, grad: str, **options: Any) -> Tensor:
        """With grad="backprop", it records the iterations that `fixed_point` would take."""
        weight, injected = _CONTRACTION * self.recurrent.weight, self.input(x)

        def f(z: Tensor) -> Tensor:
            self.calls += 1
            return torch.relu(linear(z, weight) + injected)

        self.calls, z = 0, torch.zeros_like(injected)
        if grad == "backprop":
            while ((image := f(z)) - z).detach().norm() > options["tolerance"] * image.norm():
                z = image
        else:
            image = fixed_point(f, z, **{"grad": grad} | options)
        logits: Tensor = self.head(image)
        return logits


def trained(kind: str, grad: str, seed: int, data: Data, steps: int) -> Equilibrium:
    torch.manual_seed(seed)
    (images, labels), model = data, Equilibrium(kind)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for batch in torch.randperm(len(images)).split(_BATCH)[:steps]:
        optimizer.zero_grad()
        cross_entropy(model(images[batch], grad), labels[batch]).backward()
        optimizer.step()
        schedule.step()
        if kind == "orthogonal":
            # A step of Newton and Schulz's iteration takes W back to the orthogonal matrices.
            weight = model.recurrent.weight.detach()
            weight.copy_(1.5 * weight - 0.5 * weight @ weight.T @ weight)
    return model.eval()


@torch.no_grad()
def accuracy(model: Equilibrium, data: Data) -> float:
    return 100 * float((model(data[0], "exact").argmax(1) == data[1]).float().mean())


def _loss(model: Equilibrium, data: Data, grad: str, **options: Any) -> Tensor:
    model.zero_grad()
    return cross_entropy(model(data[0], grad, **options), data[1])


def cosine(model: Equilibrium, data: Data, grad: str) -> float:
    """The least among the tensors in f. The head's gradient is always exact, so it is left out."""
    params = [*model.recurrent.parameters(), *model.input.parameters()]
    sides = [torch.autograd.grad(_loss(model, data, each), params) for each in (grad, "exact")]
    pairs = zip(*sides, strict=True)
    return min(float(torch.cosine_similarity(a.flatten(), b.flatten(), 0)) for a, b in pairs)


def speeds(models: list[Equilibrium], data: Data, rounds: int) -> list[Row]:
    """Of the whole model. Each model gives its median, and the spread is over the models."""

    def backward_seconds(forward: Any) -> float:
        return seconds(forward().backward, _CPU)

    def step_seconds(forward: Any) -> float:
        return seconds(lambda: forward().backward(), _CPU)

    rows: dict[str, dict[str, Any]] = {g: {"task": "time", "gradient": g} for g in _GRADIENTS}
    for part, timer in (("backward", backward_seconds), ("step", step_seconds)):
        medians = []
        for model in models:
            forwards = {grad: partial(_loss, model, data, grad) for grad in _GRADIENTS}
            times = interleaved_times(forwards, rounds, timer)
            medians.append({grad: statistics.median(times[grad]) for grad in _GRADIENTS})
        for grad, row in rows.items():
            row[f"{part} ms"] = spread([1e3 * each[grad] for each in medians], 1)
            row[f"{part} x"] = spread([each["exact"] / each[grad] for each in medians])
    return list(rows.values())


def memory(model: Equilibrium, data: Data, rounds: int) -> list[Row]:
    """A tighter tolerance takes more iterations."""
    rows: list[Row] = []
    for grad in ("backprop", *_GRADIENTS):
        for tolerance in _TOLERANCES:
            peaks = []
            for _ in range(rounds):
                baseline = Baseline(_CPU)
                _loss(model, data, grad, tolerance=tolerance).backward()
                peaks.append(baseline.rise() / 1e6)
            row = {"task": f"tolerance {tolerance:.0e}", "gradient": grad}
            rows.append({**row, "calls": model.calls, "peak MB": spread(peaks, 0)})
    return rows


def qualities(
    kind: str, count: int, quick: bool, test: Data
) -> tuple[list[Row], list[Equilibrium]]:
    """Trains `count` models with each gradient. It also returns the exact one's."""
    train = test if quick else load_fashion_mnist(FASHION_MNIST, "train")
    steps, seeds = 1 if quick else _STEPS, range(count)
    models = {
        grad: [trained(kind, grad, seed, train, steps) for seed in seeds] for grad in _GRADIENTS
    }
    batches = list(zip(test[0].split(_BATCH), test[1].split(_BATCH), strict=True))[:8]
    rows: list[Row] = [
        {
            "task": "an epoch",
            "gradient": grad,
            "accuracy": spread([accuracy(model, test) for model in own]),
            "cosine": spread([cosine(m, b, grad) for m in own for b in batches], 3),
        }
        for grad, own in models.items()
    ]
    return rows, models["exact"]


def run(arguments: argparse.Namespace) -> list[Row]:
    images, labels = load_fashion_mnist(FASHION_MNIST, "t10k")
    count, rounds = (16, 1) if arguments.quick else (len(images), 3)
    images, labels = images[:count], labels[:count]
    timed, measured = ((images[:n], labels[:n]) for n in (_BATCH, _MEASURED_BATCH))
    rows: list[Row] = []
    for kind in _KINDS:
        own, models = qualities(kind, arguments.seeds, arguments.quick, (images, labels))
        own += speeds(models, timed, 7 * rounds) + memory(models[0], measured, rounds)
        rows += [{"W": kind, **row} for row in own]
    return rows
