"""`Interlocked` at each depth: accuracy, peak memory and time, and a step over two ranks."""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from bench.figures import spread
from bench.memory.peak import Baseline
from bench.methods.blocks import accuracy, fashion, learner
from bench.ranks import on_ranks
from scrimp.bench.report import Row
from scrimp.bench.timing import interleaved_times, seconds
from scrimp.methods import Interlocked, InterlockedStage

_MODULES, _CHANNELS, _STEPS, _BATCH, _LR = 4, 16, 400, 64, 0.01
# glibc's heap keeps freed tensors of under 32 MiB, which hides much of the saving. The first of
# these batches has such activations, and the second has larger ones.
_LARGE_BATCHES = (1024, 3072)
# None stands for the plain network, under backpropagation.
_DEPTHS = (*range(1, _MODULES + 1), None)


def _convolution(inputs: int = _CHANNELS, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, _CHANNELS, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(_CHANNELS), nn.ReLU(inplace=True))


def _head() -> nn.Module:
    return nn.Sequential(nn.AvgPool2d(7), nn.Flatten(), nn.Linear(4 * _CHANNELS, 10))


def _network(depth: int | None) -> nn.Module:
    """Eight convolutions on 14 x 14 pixels. A seed gives the same ones at every depth."""
    modules = [nn.Sequential(nn.Unflatten(1, (1, 28, 28)), _convolution(1, 2), _convolution())]
    modules += [nn.Sequential(_convolution(), _convolution()) for _ in range(_MODULES - 1)]
    modules[-1].append(_head())
    if depth is None:
        return nn.Sequential(*modules)
    heads = [_head() if number >= depth - 1 else None for number in range(_MODULES - 1)]
    return Interlocked(modules, heads, cross_entropy, depth)


def trained(depth: int | None, seed: int, quick: bool) -> float:
    """The test accuracy of the chained network."""
    torch.manual_seed(seed)
    model, steps, (images, labels) = _network(depth), 1 if quick else _STEPS, fashion(quick)[0]
    step, generator = learner(model, _LR), torch.Generator().manual_seed(seed)
    for number in range(steps):
        rows = torch.randint(len(images), (_BATCH,), generator=generator)
        step(images[rows], labels[rows], number / steps)
    return accuracy(model, *fashion(quick)[1])


def _batch(rows: int) -> tuple[Tensor, Tensor]:
    return torch.randn(rows, 28 * 28), torch.randint(10, (rows,))


def cost(device: torch.device, depth: int | None, rows: int) -> Row:
    """The time of large steps, and how far they raise the peak of a process that did no other."""
    step = learner(_network(depth), _LR)
    step(*_batch(2), 0)
    large = partial(step, *_batch(rows), 0)
    baseline = Baseline(device)
    times = [1e3 * seconds(large, device) for _ in range(4)]
    return {f"peak MB at {rows}": baseline.rise() / 1e6, f"ms at {rows}": spread(times[1:], 0)}


def over_ranks(_: torch.device, quick: bool) -> list[Row]:
    """Each of two ranks holds half of the network. At a depth of 2 they take turns."""
    rank, steps, batch = dist.get_rank(), 1 if quick else 20, _batch(_BATCH)

    def contender(depth: int) -> partial[None]:
        half = nn.Sequential(*list(_network(None).children())[2 * rank : 2 * rank + 2])
        head = _head() if rank == 0 and depth == 1 else None
        return partial(learner(InterlockedStage(half, head, cross_entropy, depth), _LR), *batch, 0)

    def milliseconds(step: Callable[[], object]) -> float:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        dist.barrier()
        return 1e3 * (time.perf_counter() - start) / steps

    contenders = {f"two ranks, depth {depth}": contender(depth) for depth in (1, 2)}
    times = interleaved_times(contenders, 5, milliseconds)
    return [{"task": task, "ms": spread(each, 1)} for task, each in times.items()]


def run(arguments: argparse.Namespace) -> list[Row]:
    rows, device, quick = list[Row](), arguments.device, arguments.quick
    for depth in _DEPTHS:
        scores = [trained(depth, seed, quick) for seed in range(arguments.seeds)]
        costs = dict(cost(device, depth, 2) if quick else {})
        for size in () if quick else _LARGE_BATCHES:
            costs |= on_ranks(cost, 1, device, depth, size)
        task = f"Interlocked, depth {depth}" if depth else "the same, by backpropagation"
        rows.append({"task": task, "accuracy": spread(scores), **costs})
    return rows + on_ranks(over_ranks, 2, device, quick)
