"""What the suites share."""

import statistics
import sys
from collections.abc import Callable, Iterable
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
    runs: tuple[str, ...] = ()
    """If any, only these."""


class Result(TypedDict):
    score: float
    bytes: float
    curve: list[float]
    exchanges: int | None


Train = Callable[[torch.device, Settings, str, int], Result]
"""Takes a rank's device, the settings, the run's name and the seed."""


def result(score: float, sent: float, losses: list[float], exchanges: int | None = None) -> Result:
    span = max(1, len(losses) // _POINTS)
    curve = [statistics.mean(losses[i : i + span]) for i in range(0, len(losses), span)]
    return {"score": score, "bytes": sent, "curve": curve, "exchanges": exchanges}


def _each(
    device: torch.device, train: Train, settings: Settings, names: list[str]
) -> dict[str, list[Result]]:
    results: dict[str, list[Result]] = {name: [] for name in names}
    for seed in range(settings.seeds):
        for name in names:
            results[name].append(train(device, settings, name, seed))
            if dist.get_rank() == 0:
                print(f"{name}, seed {seed}: {results[name][-1]['score']:.4f}", file=sys.stderr)
    return results


def chosen_runs(settings: Settings, names: Iterable[str]) -> list[str]:
    names = list(names)
    chosen = [name for name in names if name in settings.runs or not settings.runs]
    if not chosen:
        raise SystemExit(f"a suite has none of the runs {list(settings.runs)}; choose from {names}")
    return chosen


def on_each_seed(
    train: Train, settings: Settings, names: Iterable[str], ranks: int = 4
) -> dict[str, list[Result]]:
    return on_ranks(_each, ranks, settings.device, train, settings, chosen_runs(settings, names))
