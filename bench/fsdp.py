"""The bytes of an FSDP2 step on two nodes of two ranks, as Linux counts them."""

import argparse
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import scrimp
from bench import cluster, slow_link
from bench.data import CONTEXT, VOCABULARY
from bench.models import Transformer
from scrimp.bench.report import Row, positive
from scrimp.codecs import Exact
from scrimp.distributed import ShardedOptimizer, compress_fsdp

# The first moves only the weights' shards, which every way of sharding over all ranks does too.
OVER_ALL = ("weights alone", "FSDP2", "compress_fsdp, Exact", "compress_fsdp")
IN_NODES = ("hybrid FSDP2", "hybrid ShardedOptimizer, Exact", "hybrid ShardedOptimizer")
_STEPS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--width", type=positive, default=256, help="of the transformer")
    parser.add_argument("--layers", type=positive, default=4)


def run(arguments: argparse.Namespace) -> list[Row]:
    sizes = arguments.width, arguments.layers
    return cluster.on_nodes(_measure, (2, 2), "10gbit", arguments.device, *sizes)


def _sharded_training(
    name: str, model: Transformer, device: torch.device, **options: Any
) -> torch.optim.Optimizer:
    """Shards the model over four ranks as `name` says, and returns its AdamW."""
    grid = init_device_mesh(device.type, (2, 2), mesh_dim_names=("nodes", "shard"))
    mesh = grid["shard"] if "ShardedOptimizer" in name else grid
    if name in OVER_ALL:
        mesh = init_device_mesh(device.type, (4,))
    modules: Iterable[nn.Module] = [*model.blocks, model]
    for module in modules:
        fully_shard(module, mesh=mesh)
    codec: dict[str, Any] = {"codec": Exact()} if "Exact" in name else {}
    if "ShardedOptimizer" in name:
        return ShardedOptimizer(
            model.parameters(), scrimp.optim.AdamW, mesh=grid, data_dim="nodes", **codec, **options
        )
    if "compress_fsdp" in name:
        compress_fsdp(model, **codec)
    return scrimp.optim.AdamW(model.parameters(), **options)


def _carried(device: torch.device) -> torch.Tensor:
    """By both nodes so far: between them, and inside them."""
    dist.barrier()
    counts = [slow_link.bytes_carried(name) for name in (cluster.DEVICE, "lo")]
    total = torch.tensor(counts, dtype=torch.float64, device=device) / 2
    dist.all_reduce(total)
    return total


def _measure(device: torch.device, width: int, layers: int) -> list[Row]:
    rows: list[Row] = []
    for name in (*OVER_ALL, *IN_NODES):
        torch.manual_seed(0)
        model: Any = Transformer(width, layers).to(device)
        model_bytes = sum(param.nbytes for param in model.parameters())
        optimizer = _sharded_training(name, model, device, lr=1e-3)
        model.set_requires_gradient_sync(name != OVER_ALL[0])
        torch.manual_seed(dist.get_rank())
        tokens, losses = torch.randint(VOCABULARY, (2, CONTEXT + 1), device=device), []
        before = _carried(device)
        for _ in range(_STEPS):
            optimizer.zero_grad()
            losses.append(model(tokens))
            losses[-1].backward()
            optimizer.step()
        between, inside = ((_carried(device) - before) / _STEPS).tolist()
        if name != OVER_ALL[0] and not losses[-1] < losses[0]:
            raise AssertionError(f"{name} is not learning: its losses are {losses}")
        rows.append(
            {
                "contender": name,
                "MB a step": (between + inside) / 1e6,
                "x the model": (between + inside) / model_bytes,
                "MB between nodes": between / 1e6,
            }
        )
    return rows
