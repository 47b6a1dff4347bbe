"""distilgpt2 under ShardedOptimizer and a budget, on two ranks, beside stock torch at its best."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import scrimp
from bench import pretrained, slow_link
from bench.figures import spread_columns
from bench.memory.peak import process_peak
from bench.models import warm_up_and_decay
from bench.ranks import on_ranks, require_identical_replicas
from scrimp.bench.report import Row, positive
from scrimp.bench.timing import seconds

_CONTENDERS = ("torch", "scrimp")
_LR, _CLIP = 1e-4, 1.0
# DDP regroups its buckets after a step, and a budget is planned after one.
_UNTIMED_STEPS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rate", default="1gbit", help="as tc writes it; default: %(default)s")
    parser.add_argument("--rows", type=positive, default=2, help="of 128 tokens, on each rank")
    parser.add_argument("--steps", type=positive, default=30, help="that are timed")
    parser.add_argument("--budget", default="640MiB", help="default: %(default)s")
    parser.add_argument("--no-peaks", action="store_true", help="leave out the runs for memory")


def run(arguments: argparse.Namespace) -> list[Row]:
    # While the network can still be reached.
    pretrained.download()
    slow_link.enter(arguments.rate)
    settings = arguments.device, arguments.rows, arguments.budget
    rows = on_ranks(_race, 2, *settings, _UNTIMED_STEPS + arguments.steps)
    if not arguments.no_peaks:
        for row, name in zip(rows, _CONTENDERS, strict=True):
            row["peak of a rank, MiB"] = on_ranks(_peak, 2, *settings, name) / 2**20
    return list(rows)


def _build(
    name: str,
    device: torch.device,
    passages: pretrained.Passages,
    rows: int,
    budget: str,
    steps: int,
) -> tuple[nn.Module, Callable[[int], None]]:
    model = caller = pretrained.load(device)
    optimizer: torch.optim.Optimizer
    if name == "scrimp":
        optimizer = scrimp.distributed.ShardedOptimizer(
            model.parameters(),
            scrimp.optim.AdamW,
            lr=_LR,
            state_bits=8,
            max_grad_norm=_CLIP,
            overlap=True,  # As DDP does.
            free_gradients=True,
        )
        scrimp.memory.fit(model, budget)
    else:
        model.activation_checkpointing_enable()
        caller = DistributedDataParallel(model, gradient_as_bucket_view=True)
        caller.register_comm_hook(None, fp16_compress_hook)
        optimizer = torch.optim.AdamW(model.parameters(), lr=_LR, fused=True)
    schedule = warm_up_and_decay(optimizer, steps)

    def step(number: int) -> None:
        torch.manual_seed(2 * number + dist.get_rank())  # Both get the same dropout.
        passages.loss(caller, number, rows).backward()
        if name == "torch":
            nn.utils.clip_grad_norm_(model.parameters(), _CLIP, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        dist.barrier()

    return model, step


def _race(device: torch.device, rows: int, budget: str, steps: int) -> list[dict[str, str | float]]:
    """The two take turns, step by step."""
    passages = pretrained.Passages(device, seed=0)
    runs = {name: _build(name, device, passages, rows, budget, steps) for name in _CONTENDERS}
    times: dict[str, list[float]] = {name: [] for name in runs}
    carried = {}
    for number in range(steps):
        for name, (_, step) in runs.items():
            before = slow_link.bytes_carried()
            times[name].append(seconds(partial(step, number), device))
            carried[name] = slow_link.bytes_carried() - before
    time = {name: statistics.median(values[_UNTIMED_STEPS:]) for name, values in times.items()}
    require_identical_replicas(runs["scrimp"][0])
    return [
        {
            "contender": name,
            **spread_columns("ms a step", times[name][_UNTIMED_STEPS:], 1e3),
            "tokens/s": 2 * rows * pretrained.TOKENS / time[name],
            "x torch": time["torch"] / time[name],
            "MB a step": carried[name] / 1e6,
            "validation loss": passages.validation_loss(model),
        }
        for name, (model, _) in runs.items()
    ]


def _peak(device: torch.device, rows: int, budget: str, name: str) -> int:
    steps = _UNTIMED_STEPS + 1
    _, step = _build(name, device, pretrained.Passages(device, seed=0), rows, budget, steps)
    for number in range(steps):
        step(number)
    peak = torch.tensor(process_peak(device), device=device)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak)
