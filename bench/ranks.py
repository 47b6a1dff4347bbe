"""Runs a function on several ranks of this machine."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.spawn import start_processes

Result = TypeVar("Result")


def share_cores() -> None:
    """Stops gloo's threads from preempting a thread that holds their lock, and then spinning."""
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def join_group(kind: str, rank: int, ranks: int, init_method: str = "env://") -> torch.device:
    """Starts torch.distributed, and returns this rank's device."""
    cores = len(os.sched_getaffinity(0))
    torch.set_num_threads(max(1, cores // ranks))
    if ranks > cores:
        share_cores()
    device, backend = torch.device(kind), "gloo"
    if kind == "cuda":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        # NCCL refuses two ranks on one card.
        backend = "nccl" if ranks <= torch.cuda.device_count() else "gloo"
    dist.init_process_group(backend, init_method, rank=rank, world_size=ranks)
    return device


def _rank_main(
    rank: int, ranks: int, kind: str, folder: str, work: Callable[..., Any], arguments: tuple[Any]
) -> None:
    result = work(join_group(kind, rank, ranks, f"file://{folder}/store"), *arguments)
    if rank == 0:
        torch.save(result, Path(folder, "result"))
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(
    work: Callable[..., Result], ranks: int, device: torch.device, *arguments: Any
) -> Result:
    """What `work(its device, *arguments)` returns on rank 0."""
    with tempfile.TemporaryDirectory() as folder:
        start_processes(_rank_main, (ranks, device.type, folder, work, arguments), ranks)
        result: Result = torch.load(Path(folder, "result"))
    return result


def require_identical_replicas(model: nn.Module) -> None:
    for name, param in model.named_parameters():
        first = param.detach().clone()
        dist.broadcast(first, 0)
        if not torch.equal(first, param):
            raise AssertionError(f"{name} on rank {dist.get_rank()} is not what rank 0 holds")
