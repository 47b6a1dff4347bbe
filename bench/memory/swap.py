"""BERT-base with its activations swapped out, and the engine's own speed."""

import argparse
import contextlib
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench.figures import extremes
from bench.memory.contender import Contender
from bench.memory.models import Workload
from scrimp.bench import swapping
from scrimp.bench.report import Row, positive
from scrimp.memory import offload_activations

_ENGINE_BYTES = 768 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--swap-rounds", type=positive, default=7)


def run(arguments: argparse.Namespace) -> list[Row]:
    device, directory, rounds = arguments.device, arguments.directory, arguments.swap_rounds
    rows = _steps(device, directory, rounds)
    for to in [directory, *["cpu"] * (device.type == "cuda")]:
        rows += swapping.measure(to, _ENGINE_BYTES, device, rounds)
    return rows


def _steps(device: torch.device, directory: str, rounds: int) -> list[Row]:
    """Each contender has an ordinary process, and they take turns."""
    contexts: dict[str, Callable[[], Any]] = {
        "plain": contextlib.nullcontext,
        "save_on_cpu": partial(torch.autograd.graph.save_on_cpu, device.type == "cuda"),
        "files": partial(offload_activations, directory),
    }
    if device.type == "cuda":
        contexts["pinned"] = partial(offload_activations, "cpu")
    with contextlib.ExitStack() as stack:
        contenders = [
            stack.enter_context(Contender(partial(_bert, context), device, "plain"))
            for context in contexts.values()
        ]
        turns = [[contender.step(number) for contender in contenders] for number in range(rounds)]
    steps = dict(zip(contexts, zip(*turns, strict=True), strict=True))
    peaks = {name: max(step.peak for step in own) for name, own in steps.items()}
    times = {name: statistics.median(step.seconds for step in own) for name, own in steps.items()}
    cpu = {name: statistics.median(step.cpu_seconds for step in own) for name, own in steps.items()}
    return [
        {
            "op": "BERT-base, 8x128",
            "contender": name,
            "ms": 1e3 * times[name],
            "peak, MiB": peaks[name] / 2**20,
            "% of plain": 100 * peaks[name] / peaks["plain"],
            "x plain": times[name] / times["plain"],
            "round by round": extremes(
                [a.seconds / b.seconds for a, b in zip(steps[name], steps["plain"], strict=True)]
            ),
            "x plain, CPU": cpu[name] / cpu["plain"],
        }
        for name in contexts
    ]


def _bert(context: Callable[[], Any], device: torch.device) -> Workload:
    from transformers import BertConfig, BertModel

    tokens = torch.randint(1000, (8, 128), device=device)

    def loss(model: nn.Module) -> Tensor:
        with context():
            result: Tensor = model(tokens).last_hidden_state.square().mean()
        return result

    return Workload(BertModel(BertConfig()).to(device).train(), loss, lambda _: False)
