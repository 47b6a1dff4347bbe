"""The schedules on four stages that sleep, so that few cores can stand in for four devices."""

import argparse
import itertools
import time
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import Schedule1F1B
from torch.nn.functional import mse_loss

from bench.figures import spread_columns
from bench.pipeline.steps import feed, race
from bench.ranks import on_ranks
from scrimp.bench.report import Row
from scrimp.pipeline import Chimera, PipeDream2BW, PipeMare, Stage

_STAGES = _MICROBATCHES = 4
_UNIT, _ROUNDS = 0.05, 3


class _Sleeper(nn.Linear):
    """Its forward takes one unit of time, and its backward two."""

    def forward(self, input: Tensor) -> Tensor:
        time.sleep(_UNIT)
        output = super().forward(input)
        output.register_hook(lambda _: time.sleep(2 * _UNIT))
        return output


def run(arguments: argparse.Namespace) -> list[Row]:
    return on_ranks(_race, _STAGES, arguments.device, arguments.steps or _ROUNDS)


def _race(device: torch.device, rounds: int) -> list[Row]:
    rank, x = dist.get_rank(), torch.randn(_MICROBATCHES, 8, device=device)

    def stage(index: int) -> Stage:
        return Stage(_Sleeper(8, 8).to(device), index, _STAGES, device)

    def timed(schedule: Any, stages: list[Stage]) -> list[float]:
        step = partial(feed, schedule, stages, x, x)
        if not hasattr(schedule, "drain"):
            return race({"": step}, device, rounds)[""]
        # A barrier would flush these. The first stage's calls show their steady pace.
        ends = []
        for _ in range(rounds + 2):
            step()
            ends.append(time.perf_counter())
        schedule.drain()
        return [after - before for before, after in itertools.pairwise(ends[1:])]

    own, mirrored = stage(rank), [stage(rank), stage(_STAGES - 1 - rank)]
    times = {"1F1B": timed(Schedule1F1B(own, _MICROBATCHES, mse_loss), [own])}
    times["Chimera"] = timed(Chimera(mirrored, _MICROBATCHES, mse_loss), mirrored)
    for kind in (PipeDream2BW, PipeMare):
        own = stage(rank)
        optimizer = torch.optim.SGD(own.submod.parameters(), lr=0.01)
        times[kind.__name__] = timed(kind(own, _MICROBATCHES, optimizer, mse_loss), [own])
    return [
        {"suite": "sleeping", "run": n, **spread_columns("units", t, 1 / _UNIT)}
        for n, t in times.items()
    ]
