"""`memory.fit` on a compiled model, against torch's `activation_memory_budget` at the same peak."""

import argparse
import statistics
from functools import partial

import torch

from bench.figures import spread_columns
from bench.memory import models
from bench.memory.contender import Contender, Make, in_turns
from scrimp.bench.report import Row, positive

_MODELS: dict[str, Make] = {
    "bert": partial(models.small_bert, num_hidden_layers=4),
    "llama": partial(models.varying_llama, width=256, depth=4),
    "resnet": models.small_resnet,
}
_RIVALS = ["whole:100", "whole:40", "compile:10"]
_FIRST_STEPS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--compiled-models", nargs="+", choices=_MODELS, default=["bert", "llama"])
    parser.add_argument(
        "--compiled-rivals",
        nargs="+",
        default=_RIVALS,
        help="whole:N compiles the model, and compile:N each block, with torch's budget at N%%",
    )
    parser.add_argument("--compiled-rounds", type=positive, default=9)


def run(arguments: argparse.Namespace) -> list[Row]:
    rows: list[Row] = []
    device = arguments.device
    for model in arguments.compiled_models:
        make = _MODELS[model]
        with Contender(make, device, "compiled-fit") as ours:
            for rival in arguments.compiled_rivals:
                name = rival.replace(":", " ")
                race = _race(make, device, name, ours, arguments.compiled_rounds)
                rows += [{"op": f"{model}, {name}%", **row} for row in race]
    return rows


def _race(make: Make, device: torch.device, rival: str, ours: Contender, rounds: int) -> list[Row]:
    """`fit` gets what the rival allocates, and then how far the rival's process rises.

    The second is less the 3% by which our process may pass its budget. On a GPU they are one.
    """
    rows: list[Row] = []
    with Contender(make, device, rival) as theirs:
        rise = max(theirs.step().peak for _ in range(_FIRST_STEPS + 1))
        budgets = {"fit at its tensors' peak": theirs.tensor_peak()}
        rows.append(
            {
                "contender": "torch",
                "tensors, MiB": max(budgets.values()) / 2**20,
                "process, MiB": rise / 2**20,
            }
        )
        if device.type == "cpu":
            budgets["fit at its process's peak"] = int(rise / 1.03)
        for name, budget in budgets.items():
            ours.rebuild("compiled-fit", budget)
            first = [ours.step() for _ in range(_FIRST_STEPS)]
            own, other = in_turns([ours, theirs], [0] * rounds)
            ratios = [a.seconds / b.seconds for a, b in zip(own, other, strict=True)]
            cpu_ratios = [a.cpu_seconds / b.cpu_seconds for a, b in zip(own, other, strict=True)]
            rows.append(
                {
                    "contender": name,
                    "tensors, MiB": ours.tensor_peak() / 2**20,
                    "process, MiB": max(each.peak for each in first + own) / 2**20,
                    "budget, MiB": budget / 2**20,
                    "ms": 1e3 * statistics.median(each.seconds for each in own),
                    **spread_columns("x torch", ratios),
                    "in CPU time": statistics.median(cpu_ratios),
                }
            )
    return rows
