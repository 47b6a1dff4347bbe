"""Each layer is split over two ranks, and the pairs exchange one bit an element.

torchrun --nproc-per-node 4 examples/tensor_parallel.py
"""

import torch
import torch.distributed as dist
import toy_task
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss

import scrimp


def train(device: torch.device, steps: int) -> list[float]:
    shape = dist.get_world_size() // 2, 2
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("data", "tensor"))
    model = toy_task.network(device)
    for block in model:
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(block, mesh["tensor"], plan)
    optimizer = scrimp.distributed.ShardedOptimizer(
        model.parameters(), scrimp.optim.AdamW, mesh=mesh, data_dim="data", lr=3e-3
    )
    losses = []
    for step in range(steps):
        x, y = toy_task.batch(step, mesh["data"].get_local_rank(), device)
        optimizer.zero_grad()
        loss = mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    toy_task.report(losses, optimizer.stats())
    return losses


if __name__ == "__main__":
    options = toy_task.arguments(__doc__)
    with toy_task.launched() as device:
        train(device, options.steps)
