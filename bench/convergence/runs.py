"""What the suites share."""

import statistics
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import torch
import torch.distributed as dist

from bench.ranks import on_ranks

_POINTS = 24


@dataclass(frozen=True)
class Settings:
    device: torch.device
    seeds: int
    steps: int | None
    fashion_mnist: Path


class Result(TypedDict):
    score: float
    bytes: float
    curve: list[float]
    exchanges: int | None


Results = dict[str, list[Result]]
"""Each run's result on each seed."""

Train = Callable[[torch.device, Settings, str, int], Result]
"""Takes a rank's device, the settings, the run's name and the seed."""


def result(score: float, sent: float, losses: list[float], exchanges: int | None = None) -> Result:
    span = max(1, len(losses) // _POINTS)
    curve = [statistics.mean(losses[i : i + span]) for i in range(0, len(losses), span)]
    return {"score": score, "bytes": sent, "curve": curve, "exchanges": exchanges}


def _each(
    device: torch.device, train: Train, settings: Settings, names: list[str], seeds: int
) -> Results:
    results: Results = {name: [] for name in names}
    for seed in range(seeds):
        for name in names:
            results[name].append(train(device, settings, name, seed))
            if dist.get_rank() == 0:
                print(f"{name}, seed {seed}: {results[name][-1]['score']:.4f}", file=sys.stderr)
    return results


@dataclass(frozen=True)
class OnRanks:
    """A suite whose runs take turns on one group of ranks."""

    train: Train
    runs: Collection[str]
    ranks: int = 4
    has_one_seed: bool = False

    def measure(self, settings: Settings, names: list[str]) -> Results:
        seeds = 1 if self.has_one_seed else settings.seeds
        return on_ranks(_each, self.ranks, settings.device, self.train, settings, names, seeds)
