"""Tokens a second of a 3.7M-parameter transformer at two sites, over a slow link with delay."""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer

import scrimp
from bench import cluster, slow_link
from bench.data import CONTEXT, VOCABULARY
from bench.local_steps import sites
from bench.models import Transformer
from scrimp.bench.report import Row, positive
from scrimp.distributed import LocalSteps, ShardedOptimizer

_ALONE, _SITES = "no-traffic", 2
_EVERY_STEP = ("ddp", "ddp-fp16", "sharded")
_ELASTIC = ("torchft-diloco", "local-overlap-elastic")
_CONTENDERS = ("local", "local-overlap", *_ELASTIC, "post-local-sgd", *_EVERY_STEP)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rate", default="50mbit", help="as tc writes it; default: %(default)s")
    parser.add_argument("--delay", type=positive, default=100, help="in milliseconds, each way")
    parser.add_argument("--every", type=positive, default=30)
    parser.add_argument("--rows", type=positive, default=32, help=f"of {CONTEXT} tokens, at a site")
    parser.add_argument("--rounds", type=positive, default=3, help="timed, after one that is not")
    parser.add_argument("--contenders", nargs="+", choices=_CONTENDERS, default=list(_CONTENDERS))


def run(arguments: argparse.Namespace) -> list[Row]:
    """The machine's speed drifts, so the run with no traffic comes first and last."""
    found: dict[str, list[tuple[float, float]]] = {}
    with cluster.machines(_SITES, arguments.rate, arguments.delay) as machines:
        for number, name in enumerate([_ALONE, *arguments.contenders, _ALONE]):
            sizes = arguments.every, arguments.rows, arguments.rounds
            with contextlib.ExitStack() as stack:
                if name in _ELASTIC:
                    stack.enter_context(sites.lighthouse(machines[0], min_replicas=_SITES))
                running = []
                for node, machine in enumerate(machines):
                    running.append(sites.Site(machine, _train, name, node, 29600 + number, *sizes))
                    stack.callback(running[-1].kill)
                reports = [site.next_report() for site in running]
            found.setdefault(name, []).extend(map(max, zip(*reports, strict=True)))
    alone = statistics.median(seconds for seconds, _ in found[_ALONE])
    return [
        {
            "op": f"{arguments.rate}, {arguments.delay} ms",
            "contender": name,
            "ms a step": 1e3 * statistics.median(seconds for seconds, _ in rounds),
            "% of no traffic": 100 * alone / statistics.median(seconds for seconds, _ in rounds),
            "in each round": " ".join(f"{100 * alone / seconds:.0f}" for seconds, _ in rounds),
            "kB a step": statistics.median(received for _, received in rounds) / 1e3,
        }
        for name, rounds in found.items()
    ]


def _build(
    name: str, node: int, every: int, stack: contextlib.ExitStack
) -> tuple[nn.Module, torch.optim.Optimizer]:
    """Every contender has the same fused AdamW."""
    torch.manual_seed(0)
    model: nn.Module = Transformer(width=256, layers=4)
    if name == "sharded":
        return model, ShardedOptimizer(model.parameters(), scrimp.optim.AdamW)
    optimizer = scrimp.optim.AdamW(model.parameters())
    manager = sites.manager_for(node, timeout=120) if name in _ELASTIC else None
    if name.startswith("local"):
        return model, LocalSteps(optimizer, every, overlap="overlap" in name, manager=manager)
    if name == "post-local-sgd":
        return model, PostLocalSGDOptimizer(optimizer, PeriodicModelAverager(every))
    if name == "torchft-diloco":
        from torchft.local_sgd import DiLoCo

        outer = torch.optim.SGD(model.parameters(), 1.0, momentum=0.5, nesterov=True)
        options = {"pin_memory": False, "use_bucketization": True}
        stack.enter_context(DiLoCo(manager, [model], optimizer, outer, every, **options))
    if name.startswith("ddp"):
        model = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, init_sync=False
        )
        if name == "ddp-fp16":
            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return model, optimizer


def _train(
    report: Callable[[Any], None],
    name: str,
    node: int,
    port: int,
    every: int,
    rows: int,
    rounds: int,
) -> None:
    """Reports each round's seconds and bytes a step. Without rounds, a step stands for one."""
    if name not in _ELASTIC:
        address = f"tcp://{cluster.address(0)}:{port}"
        dist.init_process_group("gloo", address, rank=node, world_size=_SITES)
    steps, found, losses = 1 if name in _EVERY_STEP else every, [], []
    # Received bytes are counted, since sent ones may still be queued when an exchange returns.
    carried = partial(slow_link.bytes_carried, cluster.DEVICE, inbound=True)
    with contextlib.ExitStack() as stack:
        model, optimizer = _build(name, node, every, stack)
        tokens = torch.randint(
            VOCABULARY // 4, (rows, CONTEXT + 1), generator=torch.manual_seed(node)
        )
        # DDP regroups its buckets in its second step.
        for _ in range(1 + (steps == 1) + rounds):
            began, before = time.perf_counter(), carried()
            for _ in range(steps):
                optimizer.zero_grad()
                losses.append(model(tokens))
                losses[-1].backward()
                optimizer.step()
            received = carried() - before
            found.append(((time.perf_counter() - began) / steps, received / steps))
    if isinstance(optimizer, LocalSteps):
        optimizer.flush()
        assert optimizer.stats()["sites"] == _SITES and optimizer.rounds > rounds
    assert losses[-1] < losses[0], f"{name} is not learning"
    report(found[-rounds:])
