"""How far memory rises during an optimizer's step, by Linux's count or the CUDA allocator's."""

import argparse
import gc
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from bench.ranks import on_ranks
from scrimp.bench.report import Row, positive
from scrimp.bench.workload import DEFAULT_SIZE, gpt2_tensors
from scrimp.distributed import ShardedOptimizer
from scrimp.optim import AdamW

_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "torch AdamW, foreach": partial(torch.optim.AdamW, foreach=True),
    "AdamW": AdamW,
    "AdamW, clipping": partial(AdamW, max_grad_norm=1.0),
    "AdamW, 8 bits": partial(AdamW, state_bits=8),
    "AdamW, 4 bits": partial(AdamW, state_bits=4),
    "ShardedOptimizer, 2 ranks": partial(ShardedOptimizer, optimizer_class=AdamW),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--size", type=positive, default=DEFAULT_SIZE, help="parameters")


def run(arguments: argparse.Namespace) -> list[Row]:
    # Makes the ranks' malloc hand freed tensors back to Linux, so that reuse cannot hide a peak.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    return on_ranks(_measure, 2, arguments.device, arguments.size)


def _status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def peak_rise(work: Callable[[], object], device: torch.device) -> int:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _status_bytes("VmRSS")
    work()
    return _status_bytes("VmHWM") - before


def _measure(device: torch.device, size: int) -> list[Row]:
    params = [tensor.requires_grad_() for tensor in gpt2_tensors(size, device)]
    for param in params:
        param.grad = torch.randn_like(param)
    rows: list[Row] = []
    for name, build in _OPTIMIZERS.items():
        optimizer = build(params)
        first, *later = (peak_rise(optimizer.step, device) for _ in range(4))
        rows.append(
            {
                "optimizer": name,
                "first step, B/param": first / size,
                "later steps, MB": max(later) / 1e6,
                "% of the weights": 100 * max(later) / (4 * size),
            }
        )
    return rows
