"""`memory.fit` against block checkpoints, when each batch has a new length."""

import argparse
import contextlib
import random
from functools import partial

import torch

from bench.memory import models
from bench.memory.contender import Contender, Make, Measured, tensor_peak
from scrimp.bench.report import Row, positive

_MODELS = {"llama": models.varying_llama, "t5": models.varying_t5}
_FIRST_STEPS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lengths-models", nargs="+", choices=_MODELS, default=list(_MODELS))
    parser.add_argument(
        "--lengths-widths",
        nargs="+",
        type=positive,
        default=[128, 256],
        help="each is also the longest batch's length",
    )
    parser.add_argument(
        "--lengths-steps", type=positive, default=60, help=f"after the first {_FIRST_STEPS}"
    )


def run(arguments: argparse.Namespace) -> list[Row]:
    return [
        {"op": f"{model}, width {width}", **row}
        for model in arguments.lengths_models
        for width in arguments.lengths_widths
        for row in _race(
            partial(_MODELS[model], width=width), arguments.device, arguments.lengths_steps
        )
    ]


def _race(make: Make, device: torch.device, steps: int) -> list[Row]:
    """The budget is what checkpoints allocate for the longest batch. Times are sums over steps."""
    budget, order = tensor_peak(make, device, "checkpoint"), random.Random(0)
    runs = {name: list[Measured]() for name in ("plain", "checkpoint", "fit")}
    with contextlib.ExitStack() as stack:
        rivals = {n: stack.enter_context(Contender(make, device, n, budget)) for n in runs}
        for number in range(1, 1 + _FIRST_STEPS + steps):
            for name in order.sample(list(runs), len(runs)):
                runs[name].append(rivals[name].step(number))
        if rivals["fit"].gradient_digest() != rivals["plain"].gradient_digest():
            raise AssertionError("fit changed the gradients")

    def ratio(name: str, field: str, start: int = 0) -> float:
        own, other = (sum(getattr(m, field) for m in runs[n][start:]) for n in (name, "checkpoint"))
        return float(own / other)

    return [
        {
            "contender": name,
            "ms": 1e3 * sum(each.seconds for each in run[_FIRST_STEPS:]) / steps,
            "x checkpoint": ratio(name, "seconds", _FIRST_STEPS),
            "in CPU time": ratio(name, "cpu_seconds", _FIRST_STEPS),
            "with the first steps": ratio(name, "cpu_seconds"),
            "peak, MiB": max(each.peak for each in run) / 2**20,
            "budget, MiB": budget / 2**20 if name == "fit" else None,
        }
        for name, run in runs.items()
    ]
