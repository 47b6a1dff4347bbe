"""`odeint` beside torchdiffeq: time, memory and the gradient's error, and a stiff problem."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torchdiffeq
from torch import Tensor, nn

from bench.figures import spread
from bench.memory.peak import Baseline
from scrimp.autograd import odeint
from scrimp.bench.report import Row
from scrimp.bench.timing import seconds

_CPU = torch.device("cpu")
_STEPS, _BATCH, _WIDTH = (16, 64, 256), 512, 64
_STIFF_END, _STIFF_STEPS = 4.0, 40
Solve = Callable[[], Tensor]


class _Field(nn.Module):
    """A network whose weights are large enough to bend the paths."""

    def __init__(self) -> None:
        super().__init__()
        self.inner, self.outer = nn.Linear(_WIDTH, 4 * _WIDTH), nn.Linear(4 * _WIDTH, _WIDTH)

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        slope: Tensor = 4 * self.outer((2 * self.inner(y)).tanh())
        return slope


class _Robertson(nn.Module):
    """Three reactions whose rates are nine orders apart, with a factor on each rate to learn."""

    def __init__(self) -> None:
        super().__init__()
        self.factors = nn.Parameter(torch.ones(3, dtype=torch.float64))

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        a, b, c = self.factors * torch.stack([0.04 * y[0], 3e7 * y[1] ** 2, 1e4 * y[1] * y[2]])
        return torch.stack([c - a, a - b - c, b])


def _compare(task: str, f: nn.Module, solves: dict[str, Solve], rounds: int) -> list[Row]:
    """Times a forward and a backward in each way, in turn. The first way is the reference."""
    gradients: dict[str, Tensor] = {}
    measured: dict[str, list[tuple[float, float]]] = {name: [] for name in solves}

    def step(name: str) -> None:
        parts = torch.autograd.grad(solves[name]()[-1].square().sum(), list(f.parameters()))
        gradients[name] = nn.utils.parameters_to_vector(parts)

    for name in list(solves) * rounds:
        baseline = Baseline(_CPU)
        measured[name].append((seconds(partial(step, name), _CPU), baseline.rise() / 1e6))
    reference = next(iter(gradients.values()))
    return [
        {
            "task": task,
            "solver": name,
            "seconds": spread([time for time, _ in runs]),
            "peak MB": spread([peak for _, peak in runs], 0),
            "gradient error": f"{(gradients[name] - reference).norm() / reference.norm():.0e}",
        }
        for name, runs in measured.items()
    ]


def neural(steps: int, batch: int, rounds: int) -> list[Row]:
    """The midpoint rule, which is the same in both libraries, as their "rk4" is not."""
    torch.manual_seed(0)
    f, y0, t = _Field(), torch.randn(batch, _WIDTH), torch.tensor([0.0, 1.0])
    theirs = {"method": "midpoint", "options": {"step_size": 1 / steps}}
    ours = partial(odeint, f, y0, t, method="midpoint", step_size=1 / steps)
    solves: dict[str, Solve] = {
        "torchdiffeq, unrolled": partial(torchdiffeq.odeint, f, y0, t, **theirs),
        "torchdiffeq, adjoint": partial(torchdiffeq.odeint_adjoint, f, y0, t, **theirs),
        "scrimp": ours,
        "scrimp, a checkpoint a step": partial(ours, checkpoints=steps),
    }
    return _compare(f"neural, {steps} steps", f, solves, rounds)


def stiff(end: float, steps: int, rounds: int) -> list[Row]:
    """The implicit steps grow geometrically, since the problem is fast only at its start."""
    f, y0 = _Robertson(), torch.tensor([1.0, 0.0, 0.0], dtype=torch.float64)
    times: Sequence[float] = [0, *(end * torch.logspace(-4, 0, steps)).tolist()]
    ends = y0.new_tensor([0, times[-1]])
    solves: dict[str, Solve] = {
        "torchdiffeq, adaptive dopri5": partial(torchdiffeq.odeint, f, y0, ends),
        **{
            f"scrimp, {method}": partial(odeint, f, y0, times, method=method, step_size=end)
            for method in ("backward_euler", "crank_nicolson", "rk4")
        },
    }
    return _compare(f"Robertson, to t = {end}", f, solves, rounds)


def run(arguments: argparse.Namespace) -> list[Row]:
    # The first calls load code, which would count as their time and memory.
    small = neural(2, 4, 1) + stiff(0.001, 3, 1)
    if arguments.quick:
        return small
    rows = [row for steps in _STEPS for row in neural(steps, _BATCH, arguments.seeds)]
    return rows + stiff(_STIFF_END, _STIFF_STEPS, arguments.seeds)
