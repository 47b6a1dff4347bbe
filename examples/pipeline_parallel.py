"""A pipeline of two stages. Each stage exchanges one bit an element with its replicas.

torchrun --nproc-per-node 4 examples/pipeline_parallel.py --schedule 1f1b
"""

import torch
import torch.distributed as dist
import toy_task
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.nn.functional import mse_loss

import scrimp

SCHEDULES = {"1f1b": Schedule1F1B, "gpipe": ScheduleGPipe}


def train(device: torch.device, steps: int, schedule_name: str = "1f1b") -> list[float]:
    shape = dist.get_world_size() // 2, 2
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("data", "stage"))
    index = mesh["stage"].get_local_rank()
    layers = toy_task.network(device)[2 * index : 2 * index + 2]
    stage = PipelineStage(layers, index, 2, device, group=mesh["stage"].get_group())
    schedule = SCHEDULES[schedule_name](stage, n_microbatches=4, loss_fn=mse_loss)
    optimizer = scrimp.distributed.ShardedOptimizer(
        layers.parameters(), scrimp.optim.AdamW, mesh=mesh, data_dim="data", lr=3e-3
    )
    losses = []
    for step in range(steps):
        x, y = toy_task.batch(step, mesh["data"].get_local_rank(), device)
        optimizer.zero_grad()
        if stage.is_first:
            schedule.step(x)
        else:
            parts: list[torch.Tensor] = []
            schedule.step(target=y, losses=parts)
            losses.append(torch.stack(parts).mean().item())
        optimizer.step()
    toy_task.report(losses, optimizer.stats())
    return losses


if __name__ == "__main__":
    options = toy_task.arguments(__doc__, schedule=tuple(SCHEDULES))
    with toy_task.launched() as device:
        train(device, options.steps, options.schedule)
