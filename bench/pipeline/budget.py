"""A budget for each stage, beside checkpointing in every stage, at the same peak.

Each contender has processes of its own, which give both its time and its peak. The budget is the
highest peak among the rival's stages. Where stages share cores, the wall time follows the sum of
their work, so each stage's CPU time is given too. On cores of their own, the highest sets the pace.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import Schedule1F1B
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint

import scrimp
from bench.figures import spread_columns
from bench.memory.peak import Baseline
from bench.models import Block
from bench.pipeline.steps import feed, race
from bench.ranks import on_ranks
from scrimp.bench.report import Row
from scrimp.codecs import Exact

_STAGES, _BLOCKS, _WIDTH, _TOKENS, _MICROBATCHES, _ROUNDS = 4, 4, 256, (4, 128), 8, 4
_RIVALS = ("each stage checkpointed", "each block checkpointed")


class _Checkpointed(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = checkpoint(self.module, x, use_reentrant=False)
        return output


def run(arguments: argparse.Namespace) -> list[Row]:
    rows: list[Row] = []

    def measure(name: str, budget: int = 0) -> int:
        settings = name, budget, arguments.steps or _ROUNDS
        times, stages = on_ranks(_measure, _STAGES, arguments.device, *settings)
        each = {
            "stages' CPU ms": ", ".join(f"{1e3 * seconds:.0f}" for seconds, _ in stages),
            "stages' peaks, MiB": ", ".join(f"{peak / 2**20:.0f}" for _, peak in stages),
        }
        rows.append({"suite": "budget", "run": name, **spread_columns("ms", times, 1e3), **each})
        return int(max(peak for _, peak in stages))

    measure("no checkpoints")
    for rival in _RIVALS:
        measure("fit, at that peak", measure(rival))
    return rows


def _measure(
    device: torch.device, name: str, budget: int, rounds: int
) -> tuple[list[float], list[Any]]:
    """The steps' seconds, and for each stage its CPU seconds in a step and its peak."""
    wrap: Callable[[nn.Module], nn.Module] = _Checkpointed if name == _RIVALS[1] else nn.Sequential
    module: nn.Module = nn.Sequential(*(wrap(Block(_WIDTH, 4)) for _ in range(_BLOCKS))).to(device)
    module = _Checkpointed(module) if name == _RIVALS[0] else module
    stage = scrimp.pipeline.Stage(module, dist.get_rank(), _STAGES, device, codec=Exact())
    schedule = Schedule1F1B(stage, _MICROBATCHES, mse_loss)
    if budget:
        scrimp.pipeline.fit(schedule, budget)
    x = torch.randn(_MICROBATCHES * _TOKENS[0], _TOKENS[1], _WIDTH, device=device)

    busy = []

    def step() -> None:
        start = time.process_time()
        feed(schedule, [stage], x, x)
        module.zero_grad()
        busy.append(time.process_time() - start)

    step()  # This loads the libraries, and makes the trace.
    baseline = Baseline(device)
    times = race({name: step}, device, rounds)[name]
    stages = [None] * _STAGES
    dist.all_gather_object(stages, (statistics.median(busy[2:]), baseline.rise()))
    return times, stages
