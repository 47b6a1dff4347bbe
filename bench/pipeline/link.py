"""`Stage` beside torch's `PipelineStage`, on two machines with a real link between them."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.functional import mse_loss

from bench import cluster, slow_link
from bench.figures import spread_columns
from bench.models import Block
from bench.pipeline.steps import feed, race
from scrimp.bench.report import Row
from scrimp.codecs import Exact
from scrimp.pipeline import Stage

_CONTENDERS: dict[str, Callable[..., Any]] = {
    "torch's PipelineStage": PipelineStage,
    "Stage, Exact": partial(Stage, codec=Exact()),
    "Stage, default": Stage,
}
_WIDTH, _BLOCKS, _TOKENS, _MICROBATCHES, _ROUNDS = 256, 2, (4, 128), 8, 5


def run(arguments: argparse.Namespace) -> list[Row]:
    rounds = arguments.steps or _ROUNDS
    return cluster.on_nodes(_race, (2, 1), arguments.rate, arguments.device, rounds)


def _race(device: torch.device, rounds: int) -> list[Row]:
    module = nn.Sequential(*(Block(_WIDTH, 4) for _ in range(_BLOCKS))).to(device)
    x = torch.randn(_MICROBATCHES * _TOKENS[0], _TOKENS[1], _WIDTH, device=device)
    steps, carried = {}, {}

    def step(name: str, schedule: Any, stage: Any) -> None:
        before = slow_link.bytes_carried(cluster.DEVICE)
        feed(schedule, [stage], x, x)
        carried[name] = slow_link.bytes_carried(cluster.DEVICE) - before

    for name, kind in _CONTENDERS.items():
        stage = kind(module, dist.get_rank(), 2, device)
        steps[name] = partial(step, name, Schedule1F1B(stage, _MICROBATCHES, mse_loss), stage)
    times = race(steps, device, rounds)
    stock = statistics.median(next(iter(times.values())))
    return [
        {
            "suite": "link",
            "run": name,
            **spread_columns("ms", own, 1e3),
            "x torch": stock / statistics.median(own),
            "MB a step, one way": carried[name] / 1e6,
        }
        for name, own in times.items()
    ]
