"""How far memory rises during an optimizer's step."""

import argparse
from collections.abc import Callable
from functools import partial

import torch

from bench.memory.peak import peak_rise
from bench.ranks import on_ranks
from scrimp.bench.report import Row, positive
from scrimp.bench.workload import DEFAULT_SIZE, gpt2_tensors
from scrimp.distributed import ShardedOptimizer
from scrimp.optim import AdamW

_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "torch AdamW, foreach": partial(torch.optim.AdamW, foreach=True),
    "AdamW": AdamW,
    "AdamW, clipping": partial(AdamW, max_grad_norm=1.0),
    "AdamW, 8 bits": partial(AdamW, state_bits=8),
    "AdamW, 4 bits": partial(AdamW, state_bits=4),
    "ShardedOptimizer, 2 ranks": partial(ShardedOptimizer, optimizer_class=AdamW),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--size", type=positive, default=DEFAULT_SIZE, help="parameters")


def run(arguments: argparse.Namespace) -> list[Row]:
    return on_ranks(_measure, 2, arguments.device, arguments.size)


def _measure(device: torch.device, size: int) -> list[Row]:
    params = [tensor.requires_grad_() for tensor in gpt2_tensors(size, device)]
    for param in params:
        param.grad = torch.randn_like(param)
    rows: list[Row] = []
    for name, build in _OPTIMIZERS.items():
        optimizer = build(params)
        first, *later = (peak_rise(optimizer.step, device) for _ in range(4))
        rows.append(
            {
                "optimizer": name,
                "first step, B/param": first / size,
                "later steps, MB": max(later) / 1e6,
                "% of the weights": 100 * max(later) / (4 * size),
            }
        )
    return rows
