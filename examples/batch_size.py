"""Starts with a small batch, and searches for a larger one every hundred steps.

torchrun --nproc-per-node 2 examples/batch_size.py --steps 300
"""

import torch
import torch.distributed as dist
import toy_task
from torch import Tensor
from torch.nn.functional import mse_loss
from torch.utils.data import TensorDataset

import scrimp


def train(device: torch.device, steps: int) -> list[float]:
    model, rank = toy_task.network(device), dist.get_rank()
    optimizer = scrimp.distributed.ShardedOptimizer(
        model.parameters(), scrimp.optim.SGD, lr=0.1, momentum=0.9
    )
    auto = scrimp.distributed.AutoBatchSize(model, optimizer, 4, largest=256, warmup_steps=5)

    def backward(batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = mse_loss(model(batch[0]), batch[1])
        loss.backward()
        return loss

    losses = []
    for step in range(steps):
        if step % 100 == 20:
            stretch = toy_task.batch(steps + step, rank, device, rows=2 * auto.rows_needed)
            auto.search(backward, TensorDataset(*stretch))
            if rank == 0:
                tried = ", ".join(f"{trial.size}: {trial.loss:.4f}" for trial in auto.trials)
                print(f"step {step}: {auto.size} rows a rank, after losses of {tried}")
        optimizer.zero_grad()
        losses.append(backward(toy_task.batch(step, rank, device, rows=auto.size)).item())
        optimizer.step()
    toy_task.report(losses, optimizer.stats())
    return losses


if __name__ == "__main__":
    options = toy_task.arguments(__doc__)
    with toy_task.launched() as device:
        train(device, options.steps)
