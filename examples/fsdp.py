"""FSDP2 with compressed gradients: sharded inside nodes of two ranks, or over all ranks.

torchrun --nproc-per-node 4 examples/fsdp.py --shard node
"""

import torch
import torch.distributed as dist
import toy_task
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import mse_loss

import scrimp


def sharded_network(device: torch.device, mesh: DeviceMesh) -> torch.nn.Module:
    model = toy_task.network(device)
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    return model


def train(device: torch.device, steps: int, shard: str = "node") -> list[float]:
    ranks = dist.get_world_size()
    if shard == "node":
        # Exact inside a node. Between nodes, only the optimizer's packets travel.
        mesh = init_device_mesh(device.type, (ranks // 2, 2), mesh_dim_names=("nodes", "shard"))
        model = sharded_network(device, mesh["shard"])
        optimizer = exchange = scrimp.distributed.ShardedOptimizer(
            model.parameters(), scrimp.optim.AdamW, mesh=mesh, data_dim="nodes", lr=3e-3
        )
    else:
        model = sharded_network(device, init_device_mesh(device.type, (ranks,)))
        exchange = scrimp.distributed.compress_fsdp(model)
        optimizer = scrimp.optim.AdamW(model.parameters(), lr=3e-3)
    losses = []
    for step in range(steps):
        x, y = toy_task.batch(step, dist.get_rank(), device)
        optimizer.zero_grad()
        loss = mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    toy_task.report(losses, exchange.stats())
    return losses


if __name__ == "__main__":
    options = toy_task.arguments(__doc__, shard=("node", "all"))
    with toy_task.launched() as device:
        train(device, options.steps, options.shard)
