"""The small transformer under AdamW in one process, with small state and with bf16 weights."""

import os
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import scrimp
from bench.convergence.runs import Result, Settings, result
from bench.convergence.words import ADAMW, ROWS, STEPS
from bench.data import load_text
from bench.models import Transformer, warm_up_and_decay

_OPTIMIZERS: dict[str, tuple[Any, torch.dtype, dict[str, Any]]] = {
    "torch fp32": (torch.optim.AdamW, torch.float32, {}),
    "16-bit state": (scrimp.optim.AdamW, torch.float32, {"state_bits": 16}),
    "8-bit state": (scrimp.optim.AdamW, torch.float32, {"state_bits": 8}),
    "4-bit state": (scrimp.optim.AdamW, torch.float32, {"state_bits": 4}),
    "bf16 weights": (scrimp.optim.AdamW, torch.bfloat16, {}),
}


def _train(settings: Settings, name: str, seed: int) -> Result:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    optimizer_class, dtype, extras = _OPTIMIZERS[name]
    text, model, steps = (
        load_text(),
        Transformer().to(settings.device, dtype),
        settings.steps or STEPS,
    )
    optimizer = optimizer_class(model.parameters(), **ADAMW, **extras)
    schedule, generator = warm_up_and_decay(optimizer, steps), torch.Generator().manual_seed(seed)
    for _ in range(steps):
        optimizer.zero_grad()
        model(text.batch(ROWS, generator).to(settings.device)).backward()
        optimizer.step()
        schedule.step()
    return result(model.mean_loss(text.validation), 0, [])


def compare(settings: Settings) -> dict[str, list[Result]]:
    workers = min(len(os.sched_getaffinity(0)), settings.seeds * len(_OPTIMIZERS))
    with ProcessPoolExecutor(workers, torch.multiprocessing.get_context("spawn")) as pool:
        seeds = range(settings.seeds)
        runs = {
            name: [pool.submit(_train, settings, name, s) for s in seeds] for name in _OPTIMIZERS
        }
        return {name: [run.result() for run in futures] for name, futures in runs.items()}
