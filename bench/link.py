"""Step time and bytes of Seide et al.'s speech network over a rate-limited link."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import scrimp
from bench import slow_link
from bench.figures import spread_columns
from bench.models import PAPER_WIDTHS, perceptron
from bench.ranks import on_ranks, require_identical_replicas
from scrimp.bench.report import Row, positive
from scrimp.bench.timing import seconds
from scrimp.codecs import Exact, OneBit
from scrimp.distributed import ShardedOptimizer

_ALONE = "no-traffic"
_CONTENDERS = (
    "ddp",
    "ddp-fp16",
    "ddp-powersgd",
    "scrimp-exact",
    "scrimp-onebit",
    "scrimp-default",
    "scrimp-overlap",
    "ddp-compress",
)
# It gains only over several steps in a row.
_DOUBLE_BUFFER = "scrimp-double-buffer"
_SHARDED: dict[str, dict[str, Any]] = {
    "scrimp-exact": {"codec": Exact()},
    "scrimp-onebit": {"codec": OneBit()},
    "scrimp-default": {},
    "scrimp-overlap": {"overlap": True},
    _DOUBLE_BUFFER: {"double_buffer": True},
}
# DDP regroups its buckets after a step, and PowerSGD starts after two.
_WARM_UP_STEPS = 3
_LR, _MOMENTUM = 1e-4, 0.9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rate", default="1gbit", help="as tc writes it; default: %(default)s")
    parser.add_argument("--ranks", type=positive, default=2)
    parser.add_argument("--rows", type=positive, default=256, help="of each rank's batch")
    parser.add_argument("--rounds", type=positive, default=9)
    parser.add_argument("--steps", type=positive, default=1, help="timed together in each round")
    choices = [*_CONTENDERS, _DOUBLE_BUFFER]
    parser.add_argument("--contenders", nargs="+", choices=choices, default=list(_CONTENDERS))


def run(arguments: argparse.Namespace) -> list[Row]:
    slow_link.enter(arguments.rate)
    names = [_ALONE, *dict.fromkeys(arguments.contenders)]
    sizes = arguments.rows, arguments.steps, arguments.rounds
    return on_ranks(_measure, arguments.ranks, arguments.device, names, *sizes)


def _build(
    name: str, device: torch.device, widths: tuple[int, ...]
) -> tuple[nn.Module, torch.optim.Optimizer]:
    """Every contender gets the same fused Adagrad with momentum."""
    torch.manual_seed(0)
    model: nn.Module = perceptron(widths, nn.Sigmoid).to(device)
    if name in _SHARDED:
        return model, ShardedOptimizer(
            model.parameters(), scrimp.optim.Adagrad, lr=_LR, momentum=_MOMENTUM, **_SHARDED[name]
        )
    if name == "ddp-powersgd":
        # With several buckets this hook can hang on gloo.
        model = DistributedDataParallel(model, gradient_as_bucket_view=True, bucket_cap_mb=1024)
        state = powerSGD_hook.PowerSGDState(
            None, matrix_approximation_rank=4, start_powerSGD_iter=2
        )
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif name != _ALONE:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        if name == "ddp-fp16":
            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        elif name == "ddp-compress":
            scrimp.distributed.compress(model)
    return model, scrimp.optim.Adagrad(model.parameters(), lr=_LR, momentum=_MOMENTUM)


def warmed_up_steps(
    name: str,
    device: torch.device,
    rows: int,
    widths: tuple[int, ...] = PAPER_WIDTHS,
) -> Callable[[int], list[float]]:
    """A function that takes some steps, and returns when all ranks have applied them."""
    model, optimizer = _build(name, device, widths)
    torch.manual_seed(dist.get_rank())
    x = torch.randn(rows, widths[0], device=device)
    y = torch.randint(widths[-1], (rows,), device=device)

    def step() -> float:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    def steps(count: int) -> list[float]:
        losses = [step() for _ in range(count)]
        if isinstance(optimizer, ShardedOptimizer):
            optimizer.flush()
        dist.barrier()
        return losses

    losses = steps(_WARM_UP_STEPS)
    if not losses[-1] < losses[0]:
        raise AssertionError(f"{name} is not learning: its losses are {losses}")
    if name != _ALONE:
        require_identical_replicas(model)
    return steps


def _measure(
    device: torch.device, names: list[str], rows: int, count: int, rounds: int
) -> list[Row]:
    runs = {name: warmed_up_steps(name, device, rows) for name in names}
    times: dict[str, list[float]] = {name: [] for name in names}
    carried: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        for name, steps in runs.items():
            dist.barrier()
            before = slow_link.bytes_carried()
            times[name].append(seconds(partial(steps, count), device) / count)
            carried[name].append((slow_link.bytes_carried() - before) / count)
    time = {name: statistics.median(values) for name, values in times.items()}
    sent = {name: statistics.median(values) for name, values in carried.items()}
    return [
        {
            "contender": name,
            **spread_columns("ms a step", times[name], 1e3),
            "x no traffic": time[name] / time[_ALONE],
            "MB a step": None if name == _ALONE else sent[name] / 1e6,
            "x fewer than ddp": sent["ddp"] / sent[name]
            if "ddp" in sent and name != _ALONE
            else None,
        }
        for name in names
    ]
