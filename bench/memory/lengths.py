"""`memory.fit` against block checkpoints, when each batch has a new length."""

import argparse
import contextlib
from functools import partial

import torch

from bench.figures import extremes
from bench.memory import models
from bench.memory.contender import Contender, Make, in_turns
from scrimp.bench.report import Row, positive

_MODELS = {"llama": models.varying_llama, "t5": models.varying_t5}
_FIRST_STEPS, _STRETCH = 8, 10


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
    """Times are sums over the steps.

    The budgets come from checkpoints on the longest batch: how far their process rises, less the
    tenth by which ours may pass its budget, and what they allocate. On a GPU those are one.
    """
    with Contender(make, device, "checkpoint") as trial:
        rise = max(trial.step().peak for _ in range(3))
        budgets = {"plain": 0, "checkpoint": 0, "fit at their tensors' peak": trial.tensor_peak()}
    if device.type == "cpu":
        budgets["fit at their process's peak"] = int(rise / 1.1)
    with contextlib.ExitStack() as stack:
        rivals = {n: stack.enter_context(Contender(make, device, n, budgets[n])) for n in budgets}
        taken = in_turns(list(rivals.values()), range(1, 1 + _FIRST_STEPS + steps))
        runs = dict(zip(rivals, taken, strict=True))
        if len({rivals[name].gradient_digest() for name in rivals if name != "checkpoint"}) > 1:
            raise AssertionError("fit changed the gradients")

    def ratio(name: str, field: str, start: int = 0, stop: int | None = None) -> float:
        parts = (runs[n][start:stop] for n in (name, "checkpoint"))
        own, other = (sum(getattr(each, field) for each in part) for part in parts)
        return float(own / other)

    starts = range(_FIRST_STEPS, _FIRST_STEPS + steps, _STRETCH)
    return [
        {
            "contender": name,
            "ms": 1e3 * sum(each.seconds for each in run[_FIRST_STEPS:]) / steps,
            "x checkpoint": ratio(name, "seconds", _FIRST_STEPS),
            f"in {_STRETCH} steps": extremes(
                [ratio(name, "seconds", start, start + _STRETCH) for start in starts]
            ),
            "in CPU time": ratio(name, "cpu_seconds", _FIRST_STEPS),
            "with the first steps": ratio(name, "cpu_seconds"),
            "peak, MiB": max(each.peak for each in run) / 2**20,
            "budget, MiB": budgets[name] / 2**20 or None,
        }
        for name, run in runs.items()
    ]
