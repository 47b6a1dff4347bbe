"""The host's time for an AdamW step, plain and sharded, where the kernels have little to do."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import scrimp
from scrimp.bench._figures import figure
from scrimp.bench.report import Row, positive
from scrimp.bench.timing import interleaved_times, seconds
from scrimp.distributed._comm.communicator import NullCommunicator

_TENSORS, _RANKS, _WIDTH = 300, 8, 8


def _sharded_step() -> Callable[[], object]:
    """As the first of eight ranks, with no traffic, over GPT-2's 148 tensors at a width of 8."""
    w = _WIDTH
    matrices = [(3 * w, w), (w, w), (4 * w, w), (w, 4 * w)]
    layer = [*matrices, *((rows,) for rows, _ in matrices), *[(w,)] * 4]
    params = [
        torch.randn(s, requires_grad=True)
        for s in [(8 * w, w), (4 * w, w), *layer * 12, (w,), (w,)]
    ]
    for param in params:
        param.grad = torch.randn_like(param)
    alone: Any = NullCommunicator(torch.device("cpu"), _RANKS)
    optimizer = scrimp.distributed.ShardedOptimizer(params, scrimp.optim.AdamW, process_group=alone)
    return partial(optimizer.step)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=positive, default=1000)


def run(arguments: argparse.Namespace) -> list[Row]:
    if arguments.device.type != "cpu":
        raise SystemExit(
            "for a GPU, run: python -m scrimp.bench --device cuda --ops adamw-300-tensors"
        )
    params = [torch.zeros(0, requires_grad=True) for _ in range(_TENSORS)]
    for param in params:
        param.grad = torch.zeros(0)
    steps = {
        "scrimp": scrimp.optim.AdamW(params).step,
        "scrimp with max_grad_norm": scrimp.optim.AdamW(params, max_grad_norm=1.0).step,
        "torch fused": torch.optim.AdamW(params, fused=True).step,
        "sharded, 148 small tensors": _sharded_step(),
    }
    times = interleaved_times(steps, arguments.rounds, partial(seconds, device=arguments.device))
    return [
        {"contender": name, **figure("ms", [1e3 * time for time in values])}
        for name, values in times.items()
    ]
