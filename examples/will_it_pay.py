"""Says whether compression would speed up a model on these ranks' link, and on more ranks.

torchrun --nproc-per-node 2 examples/will_it_pay.py
"""

import torch
import torch.distributed as dist
import toy_task
from torch import Tensor
from torch.nn.functional import mse_loss
from torch.utils.data import TensorDataset

import scrimp


def forecast(device: torch.device) -> scrimp.distributed.Forecast:
    model = toy_task.network(device)

    def backward(batch: tuple[Tensor, Tensor]) -> None:
        mse_loss(model(batch[0]), batch[1]).backward()

    batch = TensorDataset(*toy_task.batch(0, dist.get_rank(), device, rows=512))
    return scrimp.distributed.will_it_pay(model, backward, batch, scrimp.optim.AdamW)


if __name__ == "__main__":
    with toy_task.launched() as device:
        result = forecast(device)
        if dist.get_rank() == 0:
            print(result)
