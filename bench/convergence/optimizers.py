"""The small transformer under AdamW in one process, with small state and with bf16 weights."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import scrimp
from bench.convergence.runs import Result, Results, Settings, result
from bench.convergence.words import ADAMW, ROWS, STEPS
from bench.data import load_text
from bench.models import Transformer, warm_up_and_decay

Build = Callable[[nn.Module], list[Optimizer]]
"""Makes the optimizers that share a model's parameters."""


def _adamw(kind: Any, dtype: torch.dtype, model: nn.Module, **extras: Any) -> list[Optimizer]:
    return [kind(model.to(dtype).parameters(), **ADAMW, **extras)]


_OPTIMIZERS: dict[str, Build] = {
    "torch fp32": partial(_adamw, torch.optim.AdamW, torch.float32),
    "16-bit state": partial(_adamw, scrimp.optim.AdamW, torch.float32, state_bits=16),
    "8-bit state": partial(_adamw, scrimp.optim.AdamW, torch.float32, state_bits=8),
    "4-bit state": partial(_adamw, scrimp.optim.AdamW, torch.float32, state_bits=4),
    "bf16 weights": partial(_adamw, scrimp.optim.AdamW, torch.bfloat16),
}


def _train(settings: Settings, build: Build, seed: int) -> Result:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    text, model, steps = load_text(), Transformer().to(settings.device), settings.steps or STEPS
    optimizers, generator = build(model), torch.Generator().manual_seed(seed)
    schedules = [warm_up_and_decay(optimizer, steps) for optimizer in optimizers]
    for _ in range(steps):
        model.zero_grad()
        model(text.batch(ROWS, generator).to(settings.device)).backward()
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
    return result(model.mean_loss(text.validation), 0, [])


@dataclass(frozen=True)
class InOneProcess:
    """A suite whose runs each take one core, and send nothing."""

    runs: Mapping[str, Build]

    def measure(self, settings: Settings, names: list[str]) -> Results:
        seeds = range(settings.seeds)
        workers = min(len(os.sched_getaffinity(0)), len(seeds) * len(names))
        with ProcessPoolExecutor(workers, torch.multiprocessing.get_context("spawn")) as pool:
            runs = {
                n: [pool.submit(_train, settings, self.runs[n], s) for s in seeds] for n in names
            }
            return {name: [run.result() for run in futures] for name, futures in runs.items()}


SUITES = {"optimizers": InOneProcess(_OPTIMIZERS)}
