"""Data parallelism with double buffering, on any number of ranks or machines.

torchrun --nproc-per-node 2 examples/data_parallel.py
"""

import torch
import torch.distributed as dist
import toy_task
from torch.nn.functional import mse_loss

import scrimp


def train(device: torch.device, steps: int) -> list[float]:
    model = toy_task.network(device)
    optimizer = scrimp.distributed.ShardedOptimizer(
        model.parameters(), scrimp.optim.AdamW, lr=3e-3, double_buffer=True
    )
    losses = []
    for step in range(steps):
        x, y = toy_task.batch(step, dist.get_rank(), device)
        optimizer.zero_grad()
        loss = mse_loss(model(x), y)
        loss.backward()
        optimizer.step()  # Applies the last batch's update, and sends this one's gradients.
        losses.append(loss.item())
    optimizer.flush()
    toy_task.report(losses, optimizer.stats())
    return losses


if __name__ == "__main__":
    options = toy_task.arguments(__doc__)
    with toy_task.launched() as device:
        train(device, options.steps)
